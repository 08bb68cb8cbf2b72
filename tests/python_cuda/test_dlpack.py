# SPDX-License-Identifier: Apache-2.0
"""Tests GPU tensors through DLPack, on a real or simulated driver. Run it through `with-gpu`.

CUDA does not survive a fork, so the tests use CUDA only in children.
"""

import asyncio
import signal
import threading
import time
import uuid

import pytest
from driver import Array, hold_up, warm_up
from support import WAIT_LIMIT, die, finish, kill, run, start, wait_until

import tensorlease

SIZE = 4096


@pytest.fixture
def domain():
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}")
    yield domain
    domain.check_no_leaks(timeout=5)


@pytest.fixture
def queue(domain):
    return domain.queue("tensors")


@pytest.fixture
def cue(domain):
    return domain.queue("cues")


def send_filled(queue, value, wrap=lambda tensor: tensor):
    tensor = queue.domain.empty(SIZE, "uint8", device="cuda")
    Array.from_dlpack(tensor).fill(value)
    queue.put(wrap(tensor))
    assert tensor.wait(WAIT_LIMIT)


def expect(queue, value):
    assert Array.from_dlpack(queue.get(timeout=WAIT_LIMIT)).values() == {value}


def test_put_async_sends_a_gpu_tensor_from_the_thread_of_the_loop(queue):
    class ThreadName:
        def __reduce__(self):
            return str, (threading.current_thread().name,)

    def send():
        tensor = queue.domain.empty(SIZE, "uint8", device="cuda")
        Array.from_dlpack(tensor).fill(7)
        for rest in None, tensor:
            asyncio.run(queue.put_async((bytes(9 << 20), ThreadName(), rest)))
        assert queue.get()[1] != "MainThread"
        _, thread, received = queue.get()
        assert (thread, Array.from_dlpack(received).values()) == ("MainThread", {7})

    run(send)


def test_a_pool_tensor_outlives_its_producer_and_a_forwarder_needs_no_gpu(domain, queue):
    run(send_filled, queue, 7, lambda tensor: {"needs pickle": {1}, "tensor": tensor})
    assert domain.stats().device_held == tensorlease.Usage(1, SIZE)
    queue.put(queue.get(timeout=WAIT_LIMIT)["tensor"])
    run(expect, queue, 7)


def test_a_task_outlives_its_producer_and_a_killed_taker(domain, queue):
    def work(attempt):
        taken = queue.take(WAIT_LIMIT)
        with taken as tensor:
            assert (taken.attempt, tensor.device) == (attempt, "cuda:0")
            # The task is read-only, which the old DLPack of `Array` cannot express.
            assert Array.from_dlpack(domain.copy(tensor)).values() == {7}
            if attempt == 1:
                die()

    run(send_filled, queue, 7)
    finish(start(work, 1), -signal.SIGKILL)
    run(work, 2)
    assert queue.empty()


def test_a_cached_tensor_outlives_the_process_that_computed_it(domain):
    cache = domain.cache("c", 2 * SIZE, temporary=True)

    def ask(own, expected):
        def compute():
            tensor = domain.empty(SIZE, "uint8", device="cuda")
            Array.from_dlpack(tensor).fill(own)
            return {"tensor": tensor}

        # The value is read-only, which the old DLPack of `Array` cannot express.
        writable = domain.copy(cache.get_or_compute(1, compute)["tensor"])
        assert Array.from_dlpack(writable).values() == {expected}

    run(ask, 7, 7)
    run(ask, 8, 7)
    assert cache.stats().device_held == tensorlease.Usage(1, SIZE)
    cache.clear()


def test_a_consumers_stream_waits_for_the_producers(domain, queue, cue):
    def produce():
        tensor = domain.empty(SIZE, "uint8", device="cuda:0")
        array = Array.from_dlpack(tensor)
        warm_up(tensor)
        gate = hold_up(array.stream)
        queue.put(tensorlease.from_dlpack(array.fill(3)))
        cue.get(timeout=WAIT_LIMIT)
        gate.set()
        assert tensor.wait(WAIT_LIMIT)

    def consume():
        tensor = queue.get(timeout=WAIT_LIMIT)
        array = Array.from_dlpack(tensor)
        assert tensor.device == "cuda:0" and not tensor.wait(0.05) and not array.is_idle()
        cue.put("go")
        assert array.values() == {3}

    for child in [start(produce), start(consume)]:
        finish(child)


def test_anothers_memory_is_shared_in_place_and_kept_alive(domain, queue, cue):
    def produce():
        array = Array.allocate(SIZE).fill(1)
        tensor = domain.share(array)
        assert tensor.data_ptr() == array.address
        queue.put(tensor)
        del tensor
        cue.get(timeout=WAIT_LIMIT)
        domain.collect(0.1)
        assert array.values() == {2} and not array.deleted.is_set()
        queue.put("drop it")
        assert array.deleted.wait(WAIT_LIMIT)

    def consume():
        array = Array.from_dlpack(queue.get(timeout=WAIT_LIMIT))
        assert array.values() == {1} and array.fill(2).values() == {2}
        cue.put("written")
        queue.get(timeout=WAIT_LIMIT)

    for child in [start(produce), start(consume)]:
        finish(child)


def test_shared_memory_ends_with_its_producer(domain, queue):
    def produce():
        queue.put(domain.share(Array.allocate(SIZE)))
        time.sleep(WAIT_LIMIT)

    def consume():
        with pytest.raises(tensorlease.ProducerGoneError):
            Array.from_dlpack(queue.get(timeout=WAIT_LIMIT))

    producer = start(produce)
    wait_until(queue.qsize)
    kill(producer)
    run(consume)


def test_copies_in_every_direction(domain):
    def copy():
        uploaded = domain.copy(bytes([5]) * SIZE, device="cuda")
        assert Array.from_dlpack(uploaded).values() == {5}
        assert set(bytes(domain.copy(uploaded, device="cpu"))) == {5}
        assert domain.copy(uploaded).data_ptr() != uploaded.data_ptr()

        managed = Array.allocate(SIZE, managed=True).fill(6)
        with pytest.raises(tensorlease.NotExportableError):
            domain.share(managed)
        assert managed.deleted.is_set()
        assert Array.from_dlpack(domain.copy(managed)).values() == {6}
        assert set(bytes(domain.copy(managed, device="cpu"))) == {6}

    run(copy)


def test_a_ticket_and_a_tensor_of_another_domain(domain, queue):
    def produce():
        other = tensorlease.Domain(domain.name + "-other")
        tensor = tensorlease.redeem(other.ticket(other.copy(bytes([9]) * SIZE, device="cuda")))
        queue.put(tensor)
        copy = queue.get()
        assert copy.domain == domain and Array.from_dlpack(copy).values() == {9}

    run(produce)


def test_bad_input_is_named(domain):
    def misuse():
        tensor = domain.empty(4, "float32", device="cuda")
        for call, error, text in [
            (tensor.numpy, BufferError, "on a GPU"),
            (lambda: tensor.__dlpack__(stream=0), BufferError, "stream"),
            (lambda: tensor.__dlpack__(dl_device=(1, 0)), BufferError, "another device"),
            (lambda: domain.empty(1, "int8", device="tpu"), ValueError, "tpu"),
            (lambda: domain.empty(1, "int8", device="cuda:99"), tensorlease.Error, "99"),
            (lambda: domain.share(b"host"), ValueError, "Domain.copy"),
            (lambda: tensorlease.from_dlpack(Array.allocate(8)), ValueError, "not in shared"),
        ]:
            with pytest.raises(error, match=text):
                call()

        def forked():
            with pytest.raises(tensorlease.DeviceError, match="spawn"):
                domain.empty(1, "int8", device="cuda")

        run(forked)

    run(misuse)


def test_served_batches_reach_every_trainer(domain):
    def batches():
        for value in range(8):
            tensor = domain.empty(SIZE, "uint8", device="cuda")
            Array.from_dlpack(tensor).fill(value)
            yield tensor
            assert tensor.wait(WAIT_LIMIT)

    def train():
        loader = tensorlease.ServedLoader(domain, "data", timeout=WAIT_LIMIT)
        values = [set(memoryview(domain.copy(batch, device="cpu"))) for batch in loader]
        assert values == [{value} for value in range(8)]

    trainers = [start(train) for _ in range(2)]
    run(lambda: tensorlease.serve(domain, "data", batches(), trainers=2, timeout=WAIT_LIMIT))
    for trainer in trainers:
        finish(trainer)
