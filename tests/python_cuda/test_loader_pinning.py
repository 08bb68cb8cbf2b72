# SPDX-License-Identifier: Apache-2.0
"""Tests `pin_memory=True`, on a real or simulated driver. Run this file through `with-gpu`.

CUDA does not survive a fork, so the tests use CUDA only in children.
"""

import ctypes
import os
from unittest import mock

import pytest
from driver import Array, call, hold_up
from support import run, wait_until

try:
    IS_SIMULATED = hasattr(ctypes.CDLL("libcuda.so.1"), "cuda_sim_set")
except OSError:
    pytest.skip("there is no CUDA driver", allow_module_level=True)

torch = pytest.importorskip("torch")
import tensorlease  # noqa: E402
from tensorlease.torch import DataLoader  # noqa: E402
from tensorlease.torch._loader import pinning  # noqa: E402

# With this setting, `torch.cuda.is_available()` leaves CUDA uninitialised.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
pytestmark = pytest.mark.filterwarnings("default")

SIZE, COUNT = 1 << 16, 40


class Blocks:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return torch.full((SIZE,), index, dtype=torch.uint8)


class Custom:
    def __init__(self, samples):
        self.block = torch.utils.data.default_collate(samples)

    def pin_memory(self):
        return {"block": self.block.pin_memory(), "unpinned": self.block}


class TorchPinning(torch.overrides.TorchFunctionMode):
    """Takes the place of torch's own pinning, which needs a real GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_pinning = func is torch.Tensor.pin_memory
        return "pinned by torch" if is_pinning else func(*args, **(kwargs or {}))


def pinning_loader(**options):
    """Returns an iterator that pins its batches, even on a driver that torch cannot run on."""
    loader = DataLoader(Blocks(), num_workers=1, pin_memory=True, **options)
    mock.patch.object(pinning, "_devices_in_use", return_value=[0]).start()
    with mock.patch.object(torch.accelerator, "is_available", return_value=True):
        return iter(loader)


def is_page_locked(tensor):
    memory_type, on_host, answer = 2, 1, ctypes.c_uint()
    call("cuPointerGetAttribute", ctypes.byref(answer), memory_type, tensor.data_ptr())
    return answer.value == on_host


def test_a_batch_is_pinned_where_it_lies_also_by_its_own_method():
    def consume():
        for index, batch in enumerate(pinning_loader(collate_fn=Custom)):
            assert is_page_locked(batch["block"])
            assert batch["block"].unique().tolist() == [index]
            batch["block"][0, -1] = 255
            assert batch["unpinned"][0, -1] == 255
        assert index == COUNT - 1

    run(consume)


@pytest.mark.parametrize("dtype", [torch.bits8, torch.int4, torch.uint4], ids=str)
def test_a_dtype_that_dlpack_lacks_is_left_to_torch(dtype):
    def consume():
        shared = tensorlease.Domain().zeros(SIZE, torch.uint8).view(dtype)
        assert tensorlease.is_shared(shared)
        with mock.patch.object(pinning, "_devices_in_use", return_value=[0]), TorchPinning():
            assert pinning.pin([shared]) == ["pinned by torch"]

    run(consume)


def test_an_upload_that_is_held_up_keeps_its_batch_from_being_recycled():
    def consume():
        batches = pinning_loader()
        target = Array.allocate(COUNT * SIZE)
        gate = hold_up(target.stream)
        for index, batch in enumerate(batches):
            address = target.address + index * SIZE
            call("cuMemcpyHtoDAsync_v2", address, batch.data_ptr(), SIZE, target.stream)
        del batch
        assert not target.is_idle()
        gate.set()
        for index in range(COUNT):
            assert Array(target.address + index * SIZE, SIZE, target.stream).values() == {index}
        wait_until(lambda: tensorlease.Domain().stats().held.bytes < SIZE)

    run(consume)


@pytest.mark.skipif(IS_SIMULATED or not torch.cuda.is_available(), reason="torch needs a real GPU")
def test_torch_uploads_pinned_batches_without_blocking_epoch_after_epoch():
    def consume():
        stream = torch.cuda.Stream()
        loader = DataLoader(Blocks(), num_workers=2, pin_memory=True, collate_fn=Custom)
        for _ in range(2):
            uploads = []
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000_000)
                for batch in loader:
                    assert batch["block"].is_pinned()
                    batch["unpinned"] += 1
                    uploads.append(batch["block"].to("cuda", non_blocking=True))
            stream.synchronize()
            assert [u.unique().item() for u in uploads] == list(range(1, COUNT + 1))

    run(consume)
