# SPDX-License-Identifier: Apache-2.0
"""Tests `pin_memory=True`, on a real or simulated driver. Run this file through `with-gpu`."""

import pytest
from driver import hold_up
from on_torch import alone, stays_busy, torch, values
from support import wait_until

import tensorlease
from tensorlease.torch import DataLoader
from tensorlease.torch._loader import pinning

pytestmark = [pytest.mark.filterwarnings("default"), pytest.mark.usefixtures("default_domain")]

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


def no_batch_is_held():
    return tensorlease.Domain().stats().held.bytes < SIZE


def test_a_batch_is_pinned_where_it_lies_also_by_its_own_method():
    def consume():
        loader = DataLoader(Blocks(), num_workers=1, pin_memory=True, collate_fn=Custom)
        for index, batch in enumerate(loader):
            assert batch["block"].is_pinned() and values(batch["block"]) == {index}
            batch["block"][0, -1] = 255
            assert batch["unpinned"][0, -1] == 255
        assert index == COUNT - 1

    alone(consume)


@pytest.mark.parametrize("dtype", [torch.bits8, torch.int4], ids=str)
def test_a_dtype_that_dlpack_lacks_is_left_to_torch(dtype):
    def outcome(pin, tensor):
        try:
            copy = pin(tensor.fill_(7).view(dtype))
        except RuntimeError as error:
            return str(error)
        return copy.dtype, copy.is_pinned(), values(copy.view(torch.uint8))

    def consume():
        shared = tensorlease.Domain().zeros(SIZE, torch.uint8)
        assert outcome(pinning.pin, shared) == outcome(torch.Tensor.pin_memory, shared.clone())

    alone(consume)


def test_an_upload_that_is_held_up_keeps_its_batch_from_being_recycled():
    def consume():
        loader = DataLoader(Blocks(), num_workers=1, pin_memory=True, persistent_workers=True)
        # Keeping a whole epoch registers as much memory as the held-up uploads will need.
        assert all(batch.is_pinned() for batch in list(loader))
        wait_until(no_batch_is_held)
        stream, target = torch.cuda.Stream(), torch.zeros(COUNT, 1, SIZE, dtype=torch.uint8).cuda()
        gate = hold_up(stream.cuda_stream)
        with torch.cuda.stream(stream):
            for row, batch in zip(target, loader, strict=True):
                row.copy_(batch, non_blocking=True)
        del batch
        assert stays_busy(stream) and tensorlease.Domain().stats().held.bytes >= COUNT * SIZE
        gate.set()
        stream.synchronize()
        assert [values(row) for row in target] == [{index} for index in range(COUNT)]
        wait_until(no_batch_is_held)

    alone(consume)


@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader], ids=["ours", "stock"])
def test_pinned_batches_are_uploaded_without_blocking_epoch_after_epoch(make):
    def consume():
        torch.cuda.set_stream(torch.cuda.Stream())
        loader = make(Blocks(), batch_size=2, num_workers=2, pin_memory=True)
        for _ in range(2):
            uploads = []
            torch.cuda._sleep(300_000_000)
            for batch in loader:
                assert batch.is_pinned()
                uploads.extend(batch.to("cuda", non_blocking=True))
            assert [values(row) for row in uploads] == [{index} for index in range(COUNT)]

    alone(consume)
