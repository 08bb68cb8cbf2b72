# SPDX-License-Identifier: Apache-2.0
"""Tests when and how a relay calls NCCL. A stand-in takes the place of torch's NCCL backend."""

import ctypes
import multiprocessing
import threading
import uuid
from types import SimpleNamespace

import pytest
from driver import Array, call, capturing, hold_up, new_event
from support import WAIT_LIMIT, wait_until

import tensorlease

pytest.importorskip("torch")
import torch
import torch.distributed as dist
from ranks import run_ranks

from tensorlease import _native
from tensorlease.distributed import RelayError, relay

SIZE = 100_000
NOT_INITIALIZED = 3
needs_torch_cuda = pytest.mark.skipif(torch.version.cuda is None, reason="torch has no CUDA")


@pytest.fixture
def domains():
    both = [tensorlease.Domain(f"test-{uuid.uuid4().hex}") for _ in range(2)]
    yield both
    for domain in both:
        domain.check_no_leaks(timeout=5)


@pytest.fixture
def both_here():
    barrier = multiprocessing.get_context("fork").Barrier(2)
    return lambda: barrier.wait(WAIT_LIMIT)


@pytest.fixture
def backend(monkeypatch):
    """The stand-in moves rows of equal bytes on torch's current stream, and adds 100 to them."""
    wire = multiprocessing.get_context("fork").Queue()

    class Work:
        def __init__(self, stream):
            self.event = new_event()
            call("cuEventRecord", self.event, stream)
            call("cuEventSynchronize", self.event)

        def is_completed(self):
            call("cuEventQuery", self.event)
            return True

        def wait(self):
            pass

    class StandIn:
        Options = SimpleNamespace
        made, aborted = threading.Event(), threading.Event()

        def __init__(self, store, rank, size, options):
            self.made.set()

        def array_of(self, rows):
            return Array(
                rows[0].data_ptr(), rows[0].nbytes, torch.cuda.current_stream().cuda_stream
            )

        def send(self, rows, peer, tag):
            array = self.array_of(rows)
            wire.put((array.size, *array.values()))
            return Work(array.stream)

        def recv(self, rows, peer, tag):
            array = self.array_of(rows)
            size, value = wire.get(timeout=WAIT_LIMIT)
            assert array.size == size
            return Work(array.fill((value + 100) % 256).stream)

        def abort(self):
            self.aborted.set()

    monkeypatch.setattr(dist, "ProcessGroupNCCL", StandIn, raising=False)
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cpu:gloo,cuda:nccl")
    return StandIn


@pytest.fixture
def two_gpus(monkeypatch):
    """Makes the ranks believe that their GPUs differ."""
    monkeypatch.setattr(_native._RelayGpu, "uuid", lambda _: f"GPU-{dist.get_rank()}")


def queue_with_a_message(domain, name="queue", device="cuda"):
    rows = [domain.copy(bytes([n]) * n * SIZE) for n in (1, 2, 3)]
    message = [domain.copy(rows[0], device=device), rows[1], domain.copy(rows[2], device=device)]
    queue = domain.queue(name)
    queue.put(message)
    queue.close()
    assert all(tensor.wait(WAIT_LIMIT) for tensor in message)
    return queue


def cross(queue, **options):
    with relay(queue, src=0, **options) as running:
        running.wait(WAIT_LIMIT)


def contents(queue):
    return [
        (row.device, *(set(bytes(row)) if row.device == "cpu" else Array.from_dlpack(row).values()))
        for row in queue.get_nowait()
    ]


BY_NCCL = [("cuda:0", 101), ("cpu", 2), ("cuda:0", 103)]


def test_host_traffic_does_not_start_cuda(tmp_path, domains, backend):
    def rank(queue):
        cross(queue)
        count = ctypes.byref(ctypes.c_int())
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) == NOT_INITIALIZED

    near, far = queue_with_a_message(domains[0], device="cpu"), domains[1].queue("queue")
    run_ranks(tmp_path, lambda: rank(near), lambda: rank(far))
    assert contents(far) == [("cpu", 1), ("cpu", 2), ("cpu", 3)]


def test_ranks_on_one_gpu_go_through_the_host(tmp_path, domains, backend, both_here):
    def send():
        cross(queue_with_a_message(domains[0]))
        assert not backend.made.is_set()
        both_here()

    def receive():
        cross(queue := domains[1].queue("queue"))
        assert contents(queue) == [("cuda:0", 1), ("cpu", 2), ("cuda:0", 3)]
        both_here()

    run_ranks(tmp_path, send, receive)


@needs_torch_cuda
@pytest.mark.skipif(_native._device_count() < 2, reason="it needs two GPUs")
def test_local_rank_picks_the_gpu_and_only_its_tensors_use_nccl(
    tmp_path, monkeypatch, domains, backend, both_here
):
    near, far = domains

    def send():
        monkeypatch.setenv("LOCAL_RANK", "0")
        with relay(queue := near.queue("queue"), src=0):
            queue.put([near.copy(bytes([1]) * SIZE, device=f"cuda:{index}") for index in (0, 1)])
            queue.close()
        both_here()

    def receive():
        monkeypatch.setenv("LOCAL_RANK", "1")
        cross(queue := far.queue("queue"))
        got = [(row.device, *set(bytes(far.copy(row, device="cpu")))) for row in queue.get_nowait()]
        assert got == [("cuda:1", 101), ("cuda:1", 1)]
        both_here()

    run_ranks(tmp_path, send, receive)


@needs_torch_cuda
@pytest.mark.usefixtures("two_gpus")
def test_nccl_needs_no_default_stream_and_breaks_no_capture(tmp_path, domains, backend, both_here):
    near, far = domains

    def send():
        first, second = (queue_with_a_message(near, name) for name in ("first", "second"))
        with capturing():
            cross(first)
        assert backend.aborted.is_set()
        gate = hold_up(0)
        cross(second)
        assert not gate.is_set()
        gate.set()
        both_here()

    def receive():
        with capturing():
            cross(queue := far.queue("first"))
        assert contents(queue) == BY_NCCL
        gate = hold_up(0)
        cross(queue := far.queue("second"))
        assert contents(queue) == BY_NCCL and not gate.is_set()
        gate.set()
        both_here()

    run_ranks(tmp_path, send, receive)


@needs_torch_cuda
@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("stuck_in", ["the constructor", "the first call", "a later kernel"])
def test_the_timeout_covers_nccl(tmp_path, domains, backend, both_here, stuck_in):
    may_return = threading.Event()

    def block(*_):
        assert may_return.wait(WAIT_LIMIT)

    def operation(_backend, rows, *_):
        if stuck_in == "the first call":
            block()
        return SimpleNamespace(is_completed=lambda: rows[0].nbytes < SIZE, wait=lambda: None)

    backend.send = backend.recv = operation
    if stuck_in == "the constructor":
        backend.__init__ = block

    def rank(domain, make_queue):
        # Starting CUDA can take longer than the timeout.
        torch.empty(1, device="cuda")
        domain.copy(bytes(SIZE), device="cuda")
        queue = make_queue(domain, "queue")
        both_here()
        with pytest.raises(RelayError, match=r"gave no answer for 1\.5 s|was lost"):
            cross(queue, timeout=1.5)
        wait_until(lambda: domain.stats().device_held.bytes == 0)
        assert backend.aborted.is_set() == (stuck_in == "a later kernel")
        may_return.set()
        assert backend.aborted.wait(WAIT_LIMIT)
        domain.remove_queue("queue")
        both_here()

    run_ranks(
        tmp_path,
        lambda: rank(domains[0], queue_with_a_message),
        lambda: rank(domains[1], tensorlease.Domain.queue),
    )
