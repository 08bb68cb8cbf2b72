# SPDX-License-Identifier: Apache-2.0
"""Tests `tensorlease.wait` and `get_many`."""

import gc
import math
import os
import signal
import socket
import time
import uuid
from queue import Empty

import numpy as np
import pytest
from interrupting import Sweep
from support import WAIT_LIMIT, die, finish, kill, run, start

import tensorlease
from tensorlease import wait
from tensorlease._native import _Bell


def test_wait_returns_the_ready_objects_in_order_and_takes_nothing(domain, queue):
    idle, closed, topic = domain.queue("idle"), domain.queue("closed"), domain.topic("topic")
    near, far = socket.socketpair()
    with near, far, topic.subscribe() as subscription:
        objects = [subscription, idle, near, closed, far.fileno(), queue]
        began = time.monotonic()
        assert wait(objects, 0.02) == wait(objects, -1) == wait([], 0) == []
        assert time.monotonic() - began >= 0.02
        queue.put(1)
        topic.put(2)
        closed.close()
        far.send(b"3")
        assert wait(iter(objects)) == [subscription, near, closed, queue]
        assert (queue.get_nowait(), subscription.get_nowait(), near.recv(1)) == (1, 2, b"3")


def test_wait_is_woken_from_several_domains_and_by_the_end_of_a_process(domain, monkeypatch):
    monkeypatch.setattr(_Bell, "CHECK_SECONDS", WAIT_LIMIT)
    queues = [domain.queue("near"), tensorlease.Domain(f"test-{uuid.uuid4().hex}").queue("far")]
    turns = domain.queue("turns")

    def answer():
        for index in turns:
            queues[index].put(index)

    child = start(answer)
    gc.collect()  # Earlier tests may have left domains to the collector.
    descriptors, began = os.listdir("/proc/self/fd"), time.monotonic()
    for index in [0, 1] * 200:
        turns.put(index)
        assert wait([child, *queues], WAIT_LIMIT) == [queues[index]]
        assert queues[index].get_nowait() == index
        assert time.monotonic() - began < WAIT_LIMIT
    assert os.listdir("/proc/self/fd") == descriptors
    turns.close()
    assert wait([child, *queues], WAIT_LIMIT) == [child]
    finish(child)


def test_a_process_is_not_ready_while_it_lives_without_its_sentinel():
    child = start(os.execvp, "sleep", ["sleep", str(WAIT_LIMIT)])
    assert wait([child.sentinel], WAIT_LIMIT)
    assert wait([child], 0.02) == []
    child.kill()
    assert (wait([child], WAIT_LIMIT), child.exitcode) == ([child], -signal.SIGKILL)


def test_a_dead_process_is_ready_although_its_own_child_lives(queue):
    def fork_and_die():
        if os.fork() == 0:
            wait([queue], 2 * WAIT_LIMIT)
            os._exit(0)
        die()

    child = start(fork_and_die)
    try:
        assert (wait([child], WAIT_LIMIT), child.exitcode) == ([child], -signal.SIGKILL)
        assert wait([child, child.sentinel], 0) == [child]
    finally:
        queue.close()


def test_wait_notices_the_death_of_the_declared_senders(domain):
    queue = domain.queue("queue", senders=1)
    child = start(lambda: (queue.put(1), time.sleep(WAIT_LIMIT)))
    assert queue.get(timeout=WAIT_LIMIT) == 1
    assert wait([queue], 0) == []
    kill(child)
    assert wait([queue], WAIT_LIMIT) == [queue]
    assert queue.ended()


def test_wait_refuses_bad_arguments_and_takes_nothing(domain, queue):
    queue.put("kept")
    closed = os.dup(0)
    os.close(closed)
    for arguments, error, text in [
        ((queue,), TypeError, "not a single one"),
        (([queue, domain.topic("topic")],), TypeError, "got a tensorlease.Topic"),
        (([],), tensorlease.InvalidArgumentError, "would never return"),
        (([queue], math.nan), ValueError, "not a number"),
        (([closed],), OSError, f"descriptor {closed}, which is closed"),
    ]:
        with pytest.raises(error, match=text):
            wait(*arguments)
    assert queue.get_nowait() == "kept"


@pytest.fixture(params=["queue", "topic"])
def ends(request, domain):
    sink = getattr(domain, request.param)("channel")
    return sink, sink.subscribe() if request.param == "topic" else sink


def test_get_many_waits_only_for_the_first(ends):
    sink, source = ends
    for options in {"block": False}, {"timeout": 0.01}:
        with pytest.raises(Empty):
            source.get_many(3, **options)
    child = start(sink.put, np.ones(2))
    (array,) = source.get_many(3, timeout=WAIT_LIMIT)
    assert array.flags.writeable == (sink is source)
    finish(child)

    for number in range(5):
        sink.put(number)
    sink.close()
    for limit in 0, -1:
        with pytest.raises(tensorlease.InvalidArgumentError, match=f"the limit is {limit}"):
            source.get_many(limit)
    assert [source.get_many(3), source.get_many(10**30)] == [[0, 1, 2], [3, 4]]
    with pytest.raises(tensorlease.ClosedError):
        source.get_many(3)


class Undecodable:
    def __reduce__(self):
        return int, ("no number",)


def test_get_many_ends_before_a_message_that_cannot_be_unpickled(ends):
    sink, source = ends
    for item in 0, 1, Undecodable(), 3:
        sink.put(item)
    assert source.get_many(9) == [0, 1]
    with pytest.raises(ValueError, match="no number"):
        source.get_many(9)
    assert source.get_many(9) == [3]


class Rebuilt:
    """Unpickling this runs Python code, in which a signal handler can run."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return rebuild, (self.number,)


def rebuild(number):
    return int(number)


def test_get_many_loses_nothing_to_a_signal_handler(queue):
    def sweep_batches():
        for sweep in Sweep():
            for number in range(3):
                queue.put(Rebuilt(number))
            assert sweep.retry(lambda: queue.get_many(9, block=False)) == [0, 1, 2]

    run(sweep_batches)
