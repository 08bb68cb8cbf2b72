# SPDX-License-Identifier: Apache-2.0
"""Every wait lets other threads run, ends for a signal, and keeps its timeout."""

import asyncio
import contextlib
import os
import signal
import threading
import time
import uuid
from queue import Empty, Full

import numpy as np
import pytest
from support import WAIT_LIMIT, finish, kill, start, wait_until

import tensorlease
import tensorlease.multiprocessing as mp


class InterruptionError(Exception):
    pass


@contextlib.contextmanager
def signalled_after(seconds, handler):
    """Signals another thread after `seconds`, so that none of this thread's sleeps gets EINTR."""

    def send():
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    # On a busy machine the handler can raise while the timer starts or ends.
    with contextlib.ExitStack() as undo:
        previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
        undo.callback(signal.signal, signal.SIGUSR1, previous)
        timer = threading.Timer(seconds, send)
        timer.start()
        undo.callback(timer.join, WAIT_LIMIT)
        undo.callback(timer.cancel)
        yield


def interrupt():
    raise InterruptionError


def stop(child):
    os.kill(child.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)


def look_up_names(domain):
    scopes = [domain.scope(f"{index:0200}") for index in range(300)]
    while scopes:
        domain.find_queue("none")
        domain.scope(scopes[-1].name)


def stop_in_the_heap(domain, queue):
    """Starts a member, and stops it while it has the heap's lock."""
    child = start(look_up_names, domain)

    def is_caught():
        os.kill(child.pid, signal.SIGCONT)
        time.sleep(0.003)
        stop(child)
        try:
            # A message that stays in the queue is never recycled, so each put needs the lock.
            queue.put_nowait(bytes(300_000))
        except Full:
            return True
        return False

    wait_until(is_caught)
    return child


@pytest.fixture
def blocked():
    """Gives handles in a domain that has no timeout, and whose heap a stopped member has locked."""
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}", timeout=None)
    handles = {
        "domain": domain,
        "queue": domain.queue("queue"),
        "topic": domain.topic("topic"),
        "catalog": domain.catalog(),
        "crowded": domain.zeros(1, "int8"),
        "asyncio": asyncio,
        "np": np,
        "tensorlease": tensorlease,
    }
    handles["queue"].put(handles["topic"])
    for _ in range(4):
        domain.ticket(handles["crowded"])
    child = stop_in_the_heap(domain, domain.queue("probe", capacity=float("inf")))
    yield handles
    kill(child)


NEED_THE_HEAP = [
    "domain.empty(5000, 'uint8')",
    "domain.zeros(4 << 20, 'uint8')",
    "domain.copy(np.zeros(100))",
    "domain.queue('x')",
    "domain.find_queue('x')",
    "domain.remove_queue('x')",
    "domain.topic('x')",
    "domain.find_topic('x')",
    "domain.remove_topic('x')",
    "domain.scope('x')",
    "domain.ticket(crowded)",
    "domain.reserve(4 << 20)",
    "domain.trim()",
    "domain.check_no_leaks(600)",
    "crowded.__dlpack__(copy=True)",
    "queue.put(bytes(5000))",
    "queue.put(np.zeros(100))",
    "queue.get()",
    "topic.put(np.zeros(100))",
    "topic.subscribe().get()",
    "topic.wait_for_subscribers(2)",
    "catalog.publish('x', 1)",
    "catalog.get('x')",
    "catalog.wait('x')",
    "catalog.version('x')",
    "catalog.names()",
    "catalog.remove('x')",
    "tensorlease.SharedList([1], domain=domain)",
]


def test_behind_a_stopped_member_another_thread_runs_and_its_signal_ends_the_call(blocked):
    for call in NEED_THE_HEAP:
        with pytest.raises(InterruptionError), signalled_after(0.02, interrupt):
            eval(call, blocked)
            pytest.fail(f"{call} did not wait")
    assert blocked["queue"].qsize() == 1


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("queue.put(np.zeros(100), timeout=0.1)", Full),
        ("queue.put_nowait([np.zeros(1 << 20), object])", Full),
        ("topic.put(bytes(5000), timeout=0.1)", Full),
        ("queue.get(timeout=0.1)", Empty),
        ("catalog.wait('x', timeout=0.1)", TimeoutError),
        ("asyncio.run(queue.put_async(np.zeros(100), timeout=0.3))", Full),
        ("asyncio.run(queue.get_async(timeout=0.1))", Empty),
        ("asyncio.run(catalog.wait_async('x', timeout=0.3))", TimeoutError),
    ],
)
def test_the_callers_timeout_covers_the_heaps_lock(blocked, call, error):
    with pytest.raises(error):
        eval(call, blocked)
    assert blocked["queue"].qsize() == 1


def test_a_message_whose_unpickling_timed_out_comes_later():
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}", timeout=0.3)
    queue = domain.queue("queue")
    queue.put(domain.topic("topic"))
    child = stop_in_the_heap(domain, domain.queue("probe", capacity=float("inf")))
    with pytest.raises(tensorlease.DeadlineError, match=f"pid {child.pid} "):
        queue.get()
    kill(child)
    assert queue.get_nowait().name == "topic"


def test_closing_a_queue_or_a_pipe_of_the_drop_in_does_not_wait_for_the_heap():
    channels = [mp.Queue(), *mp.Pipe()]
    domain = tensorlease.Domain()
    child = stop_in_the_heap(domain, domain.queue("probe", capacity=float("inf"), temporary=True))
    try:
        # If `close` waited, the handler would raise, as the domain's timeout is over 5 s.
        with signalled_after(5, interrupt):
            for channel in channels:
                channel.close()
    finally:
        kill(child)


def test_a_signal_ends_the_wait_for_a_stopped_domain(domain, queue):
    name = f"test-{uuid.uuid4().hex}"

    def keep_open():
        far = tensorlease.Domain(name)
        queue.put(far.ticket(far.zeros(1, "int8")))
        time.sleep(WAIT_LIMIT)

    child = start(keep_open)
    ticket = queue.get(timeout=WAIT_LIMIT)
    stop(child)
    for call in (
        lambda: tensorlease.Domain(name, timeout=None),
        lambda: tensorlease.Domain.join(name, None),
        lambda: tensorlease.redeem(ticket, None),
    ):
        with pytest.raises(InterruptionError), signalled_after(0.02, interrupt):
            call()
    os.kill(child.pid, signal.SIGCONT)
    assert tensorlease.redeem(ticket).shape == (1,)


def test_a_blocked_put_encodes_once_and_copies_once(domain):
    class Counted:
        reductions = 0

        def __reduce__(self):
            Counted.reductions += 1
            return bytes, (bytes(100_000),)

    queue = domain.queue("full", capacity=1, temporary=True)
    queue.put(None)
    sender = threading.Thread(target=queue.put, args=(Counted(),), kwargs={"timeout": WAIT_LIMIT})
    sender.start()
    wait_until(lambda: domain.stats().held.storages == 1)
    # A send that restarted would release its copy between its attempts.
    until = time.monotonic() + 0.3
    while time.monotonic() < until:
        assert domain.stats().held.storages == 1
    assert queue.get_nowait() is None
    sender.join(WAIT_LIMIT)
    assert (queue.get_nowait(), Counted.reductions) == (bytes(100_000), 1)


def test_a_handler_may_use_the_queue_on_which_its_thread_waits(domain):
    queue = domain.queue("full", capacity=1)
    other = domain.queue("other")
    queue.put("first")
    seen = []

    def make_room():
        other.put({"inner": np.full(9, 2), "text": "b" * 1000})
        seen.extend((other.get_nowait()["inner"].sum(), queue.get_nowait()))

    with signalled_after(0.02, make_room):
        queue.put({"outer": np.full(3, 1), "text": "a" * 1000}, timeout=WAIT_LIMIT)
    sent = queue.get_nowait()
    assert (seen, sent["outer"].tolist(), sent["text"]) == ([18, "first"], [1, 1, 1], "a" * 1000)


def test_a_put_goes_on_only_in_the_parent_if_a_handler_forks(domain):
    queue = domain.queue("full", capacity=1)
    queue.put(None)
    parent, statuses = os.getpid(), []

    def fork():
        if pid := os.fork():
            statuses.append(os.waitpid(pid, 0)[1])
            queue.get_nowait()

    try:
        with signalled_after(0.02, fork):
            queue.put(np.full(1 << 16, 7), timeout=WAIT_LIMIT)
    except tensorlease.DomainError as error:
        if os.getpid() != parent:
            os._exit("forked during this call" not in str(error))
        raise
    if os.getpid() != parent:
        os._exit(2)
    assert domain.stats().queues[0].held.storages == 1
    assert (statuses, set(queue.get_nowait())) == ([0], {7})


def test_a_suspension_of_the_whole_job_blames_nobody():
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}", timeout=1)
    done = domain.queue("done")
    holder = stop_in_the_heap(domain, domain.queue("probe", capacity=float("inf")))

    def wait_for_the_heap():
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        domain.queue("new")
        done.put(True)

    waiter = start(wait_for_the_heap)
    os.waitid(os.P_PID, waiter.pid, os.WSTOPPED)
    time.sleep(1.2)
    os.kill(waiter.pid, signal.SIGCONT)
    time.sleep(0.05)
    kill(holder)
    finish(waiter)
    assert done.get_nowait()
