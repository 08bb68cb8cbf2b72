# SPDX-License-Identifier: Apache-2.0
"""Tests that a relay and a trainer in one process never wait for each other's GPU work."""

import contextlib
import multiprocessing
import time
import uuid

import numpy as np
import pytest
from driver import Array, capturing, hold_up, warm_up
from support import WAIT_LIMIT, finish, start, wait_until

import tensorlease

pytest.importorskip("torch")
import torch
from ranks import run_ranks

from tensorlease.distributed import relay

SIZE = 100_000
DEFAULT_STREAM = 0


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


def queue_with_a_message(domain, name):
    """The message has a dense GPU tensor, and one whose gaps the relay closes. Both are written."""
    sparse = tensorlease.from_dlpack(domain.copy(np.full(SIZE, 8, np.uint8))[::500])
    message = [domain.copy(row, device="cuda") for row in (bytes([7]) * SIZE, sparse)]
    queue = domain.queue(name)
    queue.put(message)
    queue.close()
    assert all(tensor.wait(WAIT_LIMIT) for tensor in message)
    return queue


def cross(queue):
    with relay(queue, src=0) as running:
        running.wait(WAIT_LIMIT)


def expect_the_message(queue):
    message = queue.get_nowait()
    assert [tensor.strides for tensor in message] == [(1,), (1,)]
    assert [Array.from_dlpack(tensor).values() for tensor in message] == [{7}, {8}]


def warm_up_sender(domain):
    """A first message makes the allocations and registrations, which a real driver may delay."""
    cross(queue_with_a_message(domain, "first"))


def warm_up_receiver(domain):
    cross(queue := domain.queue("first"))
    expect_the_message(queue)


def test_a_message_crosses_while_both_default_streams_are_held_up(tmp_path, domains, both_here):
    near, far = domains

    def send():
        warm_up_sender(near)
        queue = queue_with_a_message(near, "queue")
        gate = hold_up(DEFAULT_STREAM)
        cross(queue)
        both_here()
        assert not gate.is_set()
        gate.set()

    def receive():
        warm_up_receiver(far)
        gate = hold_up(DEFAULT_STREAM)
        cross(queue := far.queue("queue"))
        expect_the_message(queue)
        assert not gate.is_set()
        both_here()
        gate.set()

    run_ranks(tmp_path, send, receive)


def test_sending_a_relayed_tensor_again_does_not_hold_up_the_relay(tmp_path, domains, both_here):
    near, far = domains

    def send():
        warm_up_sender(near)
        kept = near.copy(bytes(SIZE), device="cuda")
        written = queue_with_a_message(near, "written")
        with relay(queue := near.queue("kept"), src=0):
            queue.put(kept)
            queue.close()
        gate = hold_up(DEFAULT_STREAM)
        near.queue("local").put(kept)
        cross(written)  # This relay's thread takes over the last one's stream.
        assert not gate.is_set()
        gate.set()
        assert near.queue("local").get_nowait().wait(WAIT_LIMIT)
        both_here()

    def receive():
        warm_up_receiver(far)
        cross(queue := far.queue("kept"))
        queue.get_nowait()
        cross(queue := far.queue("written"))
        expect_the_message(queue)
        both_here()

    run_ranks(tmp_path, send, receive)


@pytest.mark.parametrize("receiver_leaves", [False, True])
def test_a_relay_that_waits_for_a_producer_holds_up_nobody(tmp_path, domains, receiver_leaves):
    near, far = domains
    queue = near.queue("queue")
    checked, may_write, is_over = (multiprocessing.get_context("fork").Event() for _ in range(3))

    def produce():
        tensor = near.empty(SIZE, "uint8", device="cuda")
        array = Array.from_dlpack(tensor)
        warm_up(tensor)
        gate = hold_up(array.stream)
        array.fill(7)
        queue.put(tensor)
        assert may_write.wait(WAIT_LIMIT) and not gate.is_set()
        gate.set()
        assert is_over.wait(WAIT_LIMIT)

    def send():
        own = Array.allocate(SIZE)
        own.stream = DEFAULT_STREAM
        wait_until(queue.qsize)
        with relay(queue, src=0) as running:
            wait_until(queue.empty)
            time.sleep(0.3)  # A relay that used the default stream would block it in this time.
            assert own.fill(1).values() == {1}
            checked.set()
            if receiver_leaves:
                running.wait(WAIT_LIMIT)
            may_write.set()
            queue.close()

    def receive():
        with relay(arrived := far.queue("queue"), src=0) as running:
            assert checked.wait(WAIT_LIMIT)
            if not receiver_leaves:
                running.wait(WAIT_LIMIT)
                assert Array.from_dlpack(arrived.get_nowait()).values() == {7}
        far.remove_queue("queue")  # Leaving early puts an error there.

    producer = start(produce)
    run_ranks(tmp_path, send, receive)
    is_over.set()
    finish(producer)


@contextlib.contextmanager
def capturing_in_torch():
    source, target = (torch.empty(4, device="cuda") for _ in range(2))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        target.copy_(source)
        yield


@pytest.mark.parametrize("capture", [capturing, capturing_in_torch])
def test_a_message_crosses_during_graph_captures(tmp_path, domains, both_here, capture):
    if capture is capturing_in_torch and torch.version.cuda is None:
        pytest.skip("torch has no CUDA")
    near, far = domains

    def send():
        queue = queue_with_a_message(near, "queue")
        with capture():
            cross(queue)
        both_here()

    def receive():
        with capture():
            cross(queue := far.queue("queue"))
        expect_the_message(queue)
        both_here()

    run_ranks(tmp_path, send, receive)
