# SPDX-License-Identifier: Apache-2.0
"""The standard library's pools, executors and idioms work on our contexts and queues."""

import concurrent.futures
import functools
import importlib
import itertools
import multiprocessing.pool
import multiprocessing.queues
import os
import pickle
import select
import threading
import time
from multiprocessing import connection
from queue import Empty, Full

import numpy as np
import pytest
import torch
from interrupting import Sweep
from support import WAIT_LIMIT, die, finish, run, start, wait_until

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease.multiprocessing import _watcher

mp.set_forkserver_preload(["tensorlease.multiprocessing", "pytest"])
fork = mp.get_context("fork")

both_modules = pytest.mark.parametrize("module", [multiprocessing, mp], ids=["standard", "ours"])
every_queue = pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue"])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_standard_pool_runs_on_our_contexts(method):
    tensor = torch.zeros(2)
    with multiprocessing.pool.Pool(1, context=mp.get_context(method)) as pool:
        assert pool.map_async(abs, range(-200, 0), 1).get(WAIT_LIMIT) == list(range(200, 0, -1))
        pool.apply_async(torch.Tensor.add_, (tensor, 1)).get(WAIT_LIMIT)
        assert tensor.tolist() == [1, 1] and tensorlease.is_shared(tensor)
        pool.close()
        pool.join()


@pytest.mark.parametrize("make", [mp.Pool, multiprocessing.pool.Pool])
def test_a_pool_terminates_while_its_workers_take_endless_work(make):
    def check():
        for _ in range(10):
            with make(2, maxtasksperchild=50, context=fork) as pool:
                results = pool.imap(time.sleep, itertools.repeat(0.001))
                assert [next(results) for _ in range(5)] == [None] * 5

    run(check)


def block(_):
    time.sleep(WAIT_LIMIT)


@pytest.mark.parametrize("make", [mp.Pool, multiprocessing.pool.Pool])
@pytest.mark.parametrize(("size", "least", "most"), [(1, 1000, 1030), (9 << 20, 2, 3)])
def test_imap_draws_many_small_tasks_ahead_but_few_large_ones(make, size, least, most):
    def check():
        drawn = []
        with make(1, context=fork) as pool:
            pool.imap(block, (drawn.append(n) or np.ones(size, "u1") for n in itertools.count()))
            wait_until(lambda: len(drawn) >= least)
            time.sleep(0.3)
            assert len(drawn) <= most

    run(check)


class Parental(fork.Process):
    """A process of this class is never a daemon, so it may have children."""

    daemon = property(lambda _: False, lambda *_: None)


class ParentalContext(type(fork)):
    Process = Parental


def have_a_child():
    run(int)
    return type(mp.current_process())


@pytest.mark.parametrize("make", [mp.Pool, multiprocessing.pool.Pool, None])
def test_a_contexts_own_process_class_is_used(make):
    context = ParentalContext()
    with context.Pool(1) if make is None else make(1, context=context) as pool:
        assert pool.apply_async(have_a_child).get(WAIT_LIMIT) is Parental


def test_a_start_method_of_another_library():
    class Foreign(multiprocessing.context.BaseContext):
        _name, Process = "foreign", Parental

    def check():
        multiprocessing.context._concrete_contexts["foreign"] = Foreign()
        mp.set_start_method("foreign", force=True)
        context = mp.get_context()
        assert context is mp.get_context("foreign") is pickle.loads(pickle.dumps(context))
        assert isinstance(context, Foreign) and context.get_start_method() == "foreign"
        assert type(context.Queue()) is mp.Queue
        with context.Pool(1) as pool:
            assert pool.apply(have_a_child) is Parental

    run(check)


@both_modules
def test_contexts_and_queues_have_the_standard_types(module):
    for method in "fork", "spawn", "forkserver":
        assert type(module.get_context(method)).__name__.lower() == f"{method}context"
    for kind in "Queue", "JoinableQueue", "SimpleQueue":
        assert isinstance(getattr(module, kind)(), getattr(multiprocessing.queues, kind))
    assert (module.Queue(3)._maxsize, module.Queue()._maxsize) == (3, 2**31 - 1)


@both_modules
@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue"])
def test_arguments_are_taken_loosely(module, kind):
    queue = getattr(module, kind)(np.int64(1))
    impatient = [(0,), (0, 9), (np.int8(0),), (2, -1), (5, np.float32(0.01)), (1, np.int64(0))]
    for arguments in impatient:
        with pytest.raises(Empty):
            queue.get(*arguments)
    for flag in 1, 5, np.int8(1):
        queue.put("item", flag)
        for arguments in impatient:
            with pytest.raises(Full):
                queue.put("more", *arguments)
        assert queue.get(flag, np.int64(WAIT_LIMIT)) == "item"
    queue.put("item")
    assert queue.get(0.5) == "item"
    for maxsize in None, "1", 1.5:
        with pytest.raises(TypeError):
            getattr(module, kind)(maxsize)


@both_modules
def test_a_closed_queue_still_tells_its_size(module):
    queue, done = module.Queue(1), multiprocessing.Event()
    child = start(lambda: (queue.put(1), done.wait(WAIT_LIMIT)))
    wait_until(lambda: not queue.empty())
    queue.close()
    assert (queue.qsize(), queue.full(), queue.empty(), queue._closed) == (1, True, False, True)
    done.set()
    finish(child)
    used = module.Queue()
    used.put(1)
    used.close()
    used.join_thread()
    with pytest.raises(OSError, match="is closed"):
        used.empty()


@both_modules
@every_queue
def test_waiting_on_a_queues_reader_takes_no_message(module, kind):
    queue = getattr(module, kind)()
    assert connection.wait([queue._reader], 0.01) == [] and not queue._reader.poll()
    sender = start(lambda: (time.sleep(0.05), queue.put(1), queue.put(2), queue.put(3)))
    assert connection.wait([queue._reader], WAIT_LIMIT) == [queue._reader]
    finish(sender)
    run(lambda: queue._reader.poll(WAIT_LIMIT) and queue.get())
    descriptor = queue._reader.fileno()
    for number in 2, 3:
        assert select.select([descriptor], [], [], WAIT_LIMIT)[0]
        assert queue.get() == number
    assert select.select([descriptor], [], [], 0.1)[0] == []


@pytest.mark.parametrize("closes", [False, True])
def test_a_message_is_seen_before_its_senders_exit(monkeypatch, closes):
    queue, fileno = mp.SimpleQueue(), _watcher.Watcher.fileno
    monkeypatch.setattr(_watcher.Watcher, "fileno", lambda self: time.sleep(0.1) or fileno(self))
    descriptor = queue._reader.fileno()
    for number in range(3):
        sender = start(lambda n=number: (queue.put(n), closes and queue.close()))
        assert descriptor in connection.wait([descriptor, sender.sentinel], WAIT_LIMIT)
        assert queue.get() == number
        finish(sender)


def test_a_watched_queue_sends_and_takes_once_under_signal_handlers():
    def check():
        queue = mp.Queue()
        for number, sweep in enumerate(Sweep()):
            sweep.retry(lambda number=number: queue.put(number))
            sweep.retry(lambda: queue.put(None))
            assert queue._reader.poll(WAIT_LIMIT)
            assert [sweep.retry(queue.get), sweep.retry(queue.get)] == [number, None]
            assert not queue._reader.poll(0.001)

    run(check)


@both_modules
def test_a_simple_queue_notices_that_an_end_is_closed_everywhere(module):
    queue = module.SimpleQueue()
    sender = start(lambda: (time.sleep(0.3), queue.put(1)))
    queue._writer.close()
    assert queue._writer.closed and not queue._reader.closed
    assert queue.get() == 1
    with pytest.raises(EOFError):
        queue.get()
    finish(sender)
    queue = module.SimpleQueue()
    queue._reader.close()
    with pytest.raises(BrokenPipeError):
        queue.put(1)


def test_an_executor_replaces_its_workers_and_notices_a_killed_one():
    context = mp.get_context("forkserver")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        assert len({executor.submit(os.getpid).result(WAIT_LIMIT) for _ in range(10)}) == 10
    with concurrent.futures.ProcessPoolExecutor(2, fork) as executor:
        assert list(executor.map(abs, range(-500, 0), timeout=WAIT_LIMIT))[-1] == 1
        with pytest.raises(concurrent.futures.BrokenExecutor):
            executor.submit(die).result(WAIT_LIMIT)


@pytest.mark.parametrize("name", ["pool", "queue", "reductions", "spawn"])
def test_torchs_submodules_can_be_imported_under_our_name(name):
    ours = importlib.import_module(f"tensorlease.multiprocessing.{name}")
    assert ours is importlib.import_module(f"torch.multiprocessing.{name}")
    assert callable(mp.spawn)


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue"])
def test_a_large_maxsize_bounds_a_queue_but_takes_no_memory_in_advance(kind):
    domain = tensorlease.Domain()
    before = domain.stats().committed_bytes
    huge, large = getattr(mp, kind)(1_000_000), getattr(mp, kind)(20_000)
    assert domain.stats().committed_bytes < before + (16 << 20) and not huge.full()
    for number in range(20_000):
        large.put_nowait(number)
    assert large.full()
    for put in large.put_nowait, functools.partial(large.put, timeout=0.01):
        with pytest.raises(Full):
            put(None)
    threading.Timer(0.05, large.get).start()
    large.put(None, timeout=WAIT_LIMIT)
    assert large.qsize() == 20_000
