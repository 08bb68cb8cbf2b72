# SPDX-License-Identifier: Apache-2.0
"""Tests torch's CUDA tensors and events. The tests are skipped without a real GPU.

CUDA does not survive a fork, so the tests use CUDA only in children.
"""

import ctypes
import os
import uuid

import pytest
from support import WAIT_LIMIT, finish, run, start

import tensorlease

try:
    if hasattr(ctypes.CDLL("libcuda.so.1"), "cuda_sim_set"):
        pytest.skip("torch cannot run on the simulated driver", allow_module_level=True)
except OSError:
    pytest.skip("there is no CUDA driver", allow_module_level=True)

torch = pytest.importorskip("torch")
import tensorlease.multiprocessing as mp  # noqa: E402
import tensorlease.torch  # noqa: E402

# With this setting, `torch.cuda.is_available()` leaves CUDA uninitialised.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
    pytest.mark.filterwarnings("default"),
]

BUSY_CYCLES = 200_000_000


def native_queue():
    return tensorlease.Domain().queue(uuid.uuid4().hex, temporary=True)


def both(producer, consumer):
    """Runs both functions at once, and keeps the producer alive until the consumer has ended."""
    done = mp.Queue()
    producing = start(lambda: (producer(), done.get(timeout=WAIT_LIMIT)))
    run(consumer)
    done.put(None)
    finish(producing)
    tensorlease.Domain().check_no_leaks(timeout=5)


@pytest.mark.parametrize("make", [native_queue, mp.Queue])
def test_tensors_arrive_after_the_work_on_their_stream(make):
    queue = make()

    def produce():
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(4, 6, device="cuda")
            torch.cuda._sleep(BUSY_CYCLES)
            tensor += torch.arange(6, device="cuda")
            empty = torch.empty(0, 3, device="cuda")
            queue.put([tensor.t()[1:], torch.nn.Parameter(tensor), tensor.bfloat16(), empty])

    def consume():
        with torch.cuda.stream(torch.cuda.Stream()):
            view, parameter, halved, empty = queue.get(timeout=WAIT_LIMIT)
            assert view.is_cuda and view.is_shared() and view[:, 0].tolist() == [1, 2, 3, 4, 5]
            assert type(parameter) is torch.nn.Parameter and parameter.sum().item() == 60
            assert halved.dtype == torch.bfloat16 and empty.is_cuda and empty.shape == (0, 3)

    both(produce, consume)


@pytest.mark.parametrize("expandable", [False, True])
def test_the_drop_in_shares_in_place_and_forwards(expandable):
    there, back = mp.Queue(), mp.Queue()

    def produce():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"
        tensor = torch.zeros(8, device="cuda")
        there.put((tensor, tensor[2:4]))
        returned = back.get(timeout=WAIT_LIMIT)
        assert returned.untyped_storage()._cdata == tensor.untyped_storage()._cdata
        assert tensor.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]

    def consume():
        whole, view = there.get(timeout=WAIT_LIMIT)
        assert whole.untyped_storage()._cdata == view.untyped_storage()._cdata
        assert view.storage_offset() == 2
        back.put(view.add_(1))

    both(produce, consume)


def test_a_dropped_tensor_is_not_reused_while_it_is_held():
    queue = mp.Queue()

    def produce():
        for number in range(50):
            queue.put(torch.full((1 << 18,), number, device="cuda"))
        torch.cuda.empty_cache()

    def consume():
        kept = [queue.get(timeout=WAIT_LIMIT) for _ in range(50)]
        assert [tensor.unique().item() for tensor in kept] == list(range(50))

    both(produce, consume)


def test_a_pool_tensor_is_not_copied_and_outlives_its_producer():
    queue = native_queue()

    def produce():
        tensor = queue.domain.empty(1000, torch.int32, device="cuda")
        queue.put(tensor)
        assert queue.get().data_ptr() == tensor.data_ptr()
        torch.cuda._sleep(BUSY_CYCLES)
        queue.put(tensor.fill_(4))

    def consume():
        assert queue.get(timeout=WAIT_LIMIT).sum().item() == 4000

    run(produce)
    run(consume)


@pytest.mark.parametrize("make", [native_queue, mp.Queue])
def test_an_event_crosses(make):
    queue, kept = make(), []

    def produce():
        tensor = tensorlease.Domain().empty(1, torch.int32, device="cuda")
        queue.put(tensor.zero_())
        kept.append(torch.cuda.Event(interprocess=True))
        torch.cuda._sleep(BUSY_CYCLES)
        tensor.fill_(1)
        kept[0].record()
        queue.put(kept[0])

    def consume():
        tensor = queue.get(timeout=WAIT_LIMIT)
        queue.get(timeout=WAIT_LIMIT).synchronize()
        assert tensor.item() == 1

    both(produce, consume)


def test_a_model_on_the_gpu_is_published_once_and_outlives_its_publisher():
    catalog = tensorlease.Domain().catalog()

    def make(device):
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, device=device) for _ in range(2)))
        model[1].weight = model[0].weight
        return model

    def publish():
        model = make("cuda").requires_grad_(False)
        torch.cuda._sleep(BUSY_CYCLES)
        model[0].weight.fill_(2)
        tensorlease.torch.publish_state_dict(catalog, "model", model)
        model[0].weight.fill_(3)

    def load():
        model, copy = make("meta"), make("cpu")
        tensorlease.torch.load_state_dict(catalog, "model", model)
        tensorlease.torch.load_state_dict(catalog, "model", copy, copy=True)
        weight = model[0].weight
        assert weight.is_cuda and model[1].weight is weight and weight.unique().item() == 2
        assert weight.data_ptr() == catalog.get("model").value["0.weight"].data_ptr()
        assert copy[0].weight.is_cpu and copy[0].weight.unique().item() == 2

    run(publish)
    run(load)
    catalog.remove("model")
    catalog.domain.check_no_leaks(timeout=5)
