# SPDX-License-Identifier: Apache-2.0
"""A pool raises for a lost task and goes on, and its workers leave with their parent."""

import ctypes
import itertools
import multiprocessing.pool
import os
import queue
import random
import select
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import WAIT_LIMIT, die, run, wait_until

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease.multiprocessing import _worker

mp.set_forkserver_preload(["tensorlease.multiprocessing", "pytest"])
fork = mp.get_context("fork")


class TwoPartError(Exception):
    """Pickle calls this class with one argument, so it cannot rebuild the exception."""

    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")


class Calls:
    """Unpickling this object calls a function."""

    def __init__(self, function, *args):
        self.reduction = function, args

    def __reduce__(self):
        return self.reduction


def throw(kind, *args):
    raise kind(*args)


def perform(action):
    """Returns 1 for None, and otherwise calls the first item with the others."""
    return 1 if action is None else action[0](*action[1:])


FAILURES = {
    "killed": ((die,), r"pool worker \d+ was killed by SIGKILL"),
    "exit": ((sys.exit, 0), "exited with code 0"),
    "killed in unpickling": (Calls(die), "killed by SIGKILL"),
    "exception": ((throw, TwoPartError, "a.jpg", "small"), "TwoPartError: a.jpg: small"),
    "result": ((Calls, int, "x"), "result cannot be unpickled: ValueError"),
    "task": (Calls(int, "x"), "task cannot be unpickled in its worker: ValueError"),
    # The standard loops take these errors for the end of a queue, and ours could for a timeout.
    "result, OSError": ((Calls, throw, OSError), "result cannot be unpickled: OSError"),
    "result, Empty": ((Calls, throw, queue.Empty), "result cannot be unpickled: _queue.Empty"),
    "task, EOFError": (Calls(throw, EOFError), "in its worker: EOFError"),
    "task, Empty": (Calls(throw, queue.Empty), "in its worker: _queue.Empty"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_every_kind_of_job_raises_and_the_pool_goes_on(failure):
    action, text = FAILURES[failure]
    actions, errors = [None, action, None], []

    def check():
        pool = fork.Pool(2)
        for job in (
            lambda: pool.apply(perform, (action,)),
            lambda: pool.map(perform, actions),
            lambda: pool.starmap(perform, [(each,) for each in actions]),
            lambda: pool.apply_async(perform, (action,), error_callback=errors.append).get(),
            lambda: pool.map_async(perform, actions, 2, error_callback=errors.append).get(),
            lambda: list(pool.imap(perform, actions, 2)),
            lambda: list(pool.imap_unordered(perform, actions)),
        ):
            with pytest.raises(mp.ProcessError, match=text):
                job()
        assert list(map(type, errors)) == [mp.ProcessError] * 2
        results = pool.imap(perform, actions)
        pool.close()
        assert next(results) == 1
        with pytest.raises(mp.ProcessError, match=text):
            next(results)
        assert list(results) == [1]
        pool.join()

    run(check)


def test_a_killed_worker_of_a_fork_server_fails_its_task():
    with mp.get_context("forkserver").Pool(1) as pool:
        with pytest.raises(mp.ProcessError, match="SIGKILL"):
            pool.apply_async(signal.raise_signal, (signal.SIGKILL,)).get(WAIT_LIMIT)
        assert pool.apply_async(abs, (-1,)).get(WAIT_LIMIT) == 1


def test_a_function_that_the_workers_lack_fails_its_task(monkeypatch):
    def late(number):
        return number

    with fork.Pool(1) as pool:
        late.__qualname__ = "late"
        monkeypatch.setitem(globals(), "late", late)
        with pytest.raises(mp.ProcessError, match=r"AttributeError: .* attribute 'late'"):
            pool.apply_async(late, (1,)).get(WAIT_LIMIT)
        assert pool.apply_async(abs, (-1,)).get(WAIT_LIMIT) == 1


def test_a_callable_with_state_is_pickled_for_each_task():
    items = []
    with fork.Pool(1) as pool:
        count = items.count
        for length in range(3):
            assert pool.apply_async(count, (0,)).get(WAIT_LIMIT) == length
            items.append(0)


def test_an_exception_that_cannot_be_rebuilt_keeps_its_traceback():
    with fork.Pool(1) as pool, pytest.raises(mp.ProcessError) as caught:
        pool.apply_async(throw, (TwoPartError, "a.jpg", "small")).get(WAIT_LIMIT)
    assert "in throw" in str(caught.value.__cause__)


def test_a_callbacks_exception_is_reported_and_the_pool_goes_on(monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda report: reported.append(report.exc_type))
    with fork.Pool(1) as pool:
        assert pool.map_async(abs, [-1], callback=int).get(WAIT_LIMIT) == [1]
        with pytest.raises(ValueError, match="'x'"):
            pool.apply_async(int, "x", error_callback=len).get(WAIT_LIMIT)
    assert reported == [TypeError, TypeError]


def wait_for(gate):
    wait_until(lambda: memoryview(gate)[0])
    return "opened"


@pytest.mark.parametrize(
    ("receiver", "mishap", "text"),
    [
        ("worker", die, "killed by SIGKILL while it was taking a task"),
        ("worker", lambda: throw(MemoryError), "cannot receive a task: MemoryError"),
        ("pool", lambda: throw(MemoryError), "result cannot be received: MemoryError"),
    ],
)
def test_a_message_lost_before_its_label_fails_only_its_own_task(
    monkeypatch, receiver, mishap, text
):
    parent, read_label = os.getpid(), _worker._read_label

    def misread(number, *details):
        if number == 2 and (os.getpid() == parent) == (receiver == "pool"):
            mishap()
        return read_label(number, *details)

    misread.__module__, misread.__qualname__ = read_label.__module__, read_label.__qualname__
    monkeypatch.setattr(_worker, "_read_label", misread)
    gate = tensorlease.Domain().zeros(1, "int64")
    with fork.Pool(2) as pool:
        slow, lost = pool.apply_async(wait_for, (gate,)), pool.apply_async(dict, ([],))
        waiting = pool.map_async(wait_for, [gate] * 3, 1)
        with pytest.raises(mp.ProcessError, match=text):
            lost.get(WAIT_LIMIT)
        memoryview(gate)[0] = 1
        assert [slow.get(WAIT_LIMIT), *waiting.get(WAIT_LIMIT)] == ["opened"] * 4


def test_an_endless_series_of_lost_results_still_fails_its_first_task(monkeypatch):
    with fork.Pool(1) as pool:
        pool.apply(list)
        monkeypatch.setattr(_worker, "_read_label", lambda *_: throw(MemoryError))
        with pytest.raises(mp.ProcessError, match="cannot be received"):
            pool.imap(divmod_by_two, itertools.count()).next(WAIT_LIMIT)


def divmod_by_two(number):
    return divmod(number, 2)


def test_kills_at_random_moments_fail_at_most_one_task_each():
    rng, kills, failures = random.Random(7), 60, 0
    with fork.Pool(2) as pool:
        for _ in range(kills):
            jobs = [pool.apply_async(abs, (-number,)) for number in range(200)]
            jobs[rng.randrange(20)].wait(WAIT_LIMIT)
            wait_until(lambda: len(pool._pool) == 2)
            rng.choice(list(pool._pool)).kill()
            for number, job in enumerate(jobs):
                try:
                    assert job.get(WAIT_LIMIT) == number
                except mp.ProcessError:
                    failures += 1
    assert failures <= kills


def test_a_pool_terminates_although_a_job_arrived_as_it_closed():
    pool = fork.Pool(1)
    pool.close()
    pool.join()
    # A thread that found the pool running may add its job this late.
    multiprocessing.pool.ApplyResult(pool, None, None)
    pool.terminate()


def open_pidfd(pid):
    """Conda's builds of Python lack `os.pidfd_open`, which is system call 434."""
    descriptor = ctypes.CDLL(None).syscall(434, pid, 0)
    assert descriptor >= 0
    return descriptor


OWNER = """
import multiprocessing.pool, os, sys, time, tensorlease.multiprocessing as mp

def work(_):
    os.write(1, b"task\\n")
    time.sleep(0.2)

if __name__ == "__main__":
    make = mp.Pool if sys.argv[1] == "ours" else multiprocessing.pool.Pool
    pool = make(2, context=mp.get_context(sys.argv[2]))
    pool.map(abs, range(9))
    print(*(worker.pid for worker in pool._pool), flush=True)
    pool.map(work, range(int(sys.argv[3])), 1)
    time.sleep(600)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("kind", ["ours", "standard"])
@pytest.mark.parametrize("tasks", [0, 60])
def test_workers_leave_with_their_parent(tmp_path, kind, method, tasks):
    (tmp_path / "owner.py").write_text(OWNER)
    # The processes start sooner without torch.
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    command = [sys.executable, tmp_path / "owner.py", kind, method, str(tasks)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as parent:
        try:
            assert select.select([parent.stdout], [], [], WAIT_LIMIT)[0]
            workers = [open_pidfd(int(pid)) for pid in parent.stdout.readline().split()]
            assert len(workers) == 2
            assert not tasks or select.select([parent.stdout], [], [], WAIT_LIMIT)[0]
        finally:
            parent.kill()
        for worker in workers:
            assert select.select([worker], [], [], WAIT_LIMIT)[0]
            os.close(worker)
        # The workers do not go through the tasks that are still queued.
        assert len(parent.stdout.read().split()) <= tasks / 2


def test_workers_stay_when_the_thread_that_made_the_pool_ends():
    def check():
        pools = []
        maker = threading.Thread(target=lambda: pools.append(fork.Pool(1)))
        maker.start()
        maker.join()
        worker = pools[0].apply(os.getpid)
        time.sleep(0.5)
        assert pools[0].apply(os.getpid) == worker

    run(check)
