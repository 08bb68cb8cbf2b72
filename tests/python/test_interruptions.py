# SPDX-License-Identifier: Apache-2.0
"""A signal handler raises at each moment of a call in turn, and nothing is lost or repeated."""

import functools
import gc
import itertools
import operator
import os
import signal
import threading
import time
import warnings
import weakref

import loading
import pytest
import torch
from interrupting import Interrupted, Sweep, interrupt, one_step
from loading import Mapped, Streamed, assert_same, is_alive
from support import WAIT_LIMIT, die, finish, kill, start, wait_until
from torch.utils import data

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease import ServedLoader, ServerError, serve
from tensorlease._signals import signal_safe
from tensorlease._threads import Latch
from tensorlease.torch import DataLoader
from tensorlease.torch._loader import idle_pools

pytestmark = loading.more_workers_than_cores

both_errors = pytest.mark.parametrize("error", [Interrupted, KeyboardInterrupt])


def in_a_child(test):
    """Runs a test in a child, so that its handlers stay out of pytest and a hang fails it."""

    @functools.wraps(test)
    def run(**arguments):
        def body():
            # An interrupted start of a worker leaves its sockets for the garbage collector to
            # close.
            warnings.simplefilter("ignore", ResourceWarning)
            test(**arguments)

        child = start(body)
        child.join(WAIT_LIMIT)
        finish(child)

    return run


class Boxed:
    """This object is sent by pickle, and runs Python code as it is unpickled."""

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return Boxed, (self.value,)

    def __eq__(self, other):
        return self.value == other.value


@in_a_child
def test_a_sweep_reaches_each_moment_of_a_call():
    def three_calls():
        reached[0] = 1
        os.getpid()
        reached[0] = 2
        os.getpid()
        reached[0] = 3

    seen = []
    for sweep in Sweep():
        reached = [0]
        sweep.attempt(three_calls)
        seen += reached
    assert seen == [0, 1, 2, 3, 3, 3]


LOADERS = {
    "batches": (Mapped(int, 7), {"batch_size": 2}),
    "shuffled": (Mapped(int, 12), {"batch_size": 2, "shuffle": True}),
    "dropping the last": (Mapped(int, 13), {"batch_size": 2, "shuffle": True, "drop_last": True}),
    "pickled": (Mapped(Boxed, 6), {"batch_size": None}),
    "iterable": (Streamed(int, 7), {"batch_size": 2}),
    "out of order": (Mapped(int, 7), {"batch_size": None, "in_order": False}),
}


@pytest.mark.parametrize("kind", LOADERS)
@in_a_child
def test_a_loader_gives_torchs_batches(kind):
    dataset, options = LOADERS[kind]
    options = options | {"num_workers": 2, "persistent_workers": True}
    ours, stock = (
        make(dataset, generator=torch.Generator(), **options)
        for make in (DataLoader, data.DataLoader)
    )
    for number, sweep in enumerate(Sweep(KeyboardInterrupt if kind == "batches" else Interrupted)):
        for loader in ours, stock:
            loader.generator.manual_seed(number)
        got, wanted = sweep.exhaust(iter(ours)), list(stock)
        if kind == "out of order":
            got, wanted = sorted(got), sorted(wanted)
        assert_same(got, wanted)


@in_a_child
def test_a_next_that_is_interrupted_again_and_again_gives_its_batch():
    batches = iter(DataLoader(Mapped(Boxed, 9), None, num_workers=2))
    got = []
    while len(got) < 9:
        attempts = (interrupt(moment, one_step(batches))[0] for moment in itertools.count(1))
        got += next(filter(None, attempts))[0]
    assert (got, list(batches)) == ([Boxed(index) for index in range(9)], [])


@in_a_child
def test_a_batchs_own_error_comes_once():
    dataset = Mapped(lambda index: 2 // (1 - index), 3)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    for sweep in Sweep(KeyboardInterrupt):
        batches = iter(loader)
        assert next(batches) == 2
        with pytest.raises(ZeroDivisionError):
            sweep.retry(one_step(batches))
        assert list(batches) == [-2]


@in_a_child
def test_the_end_of_an_epoch_still_ends_its_workers():
    for sweep in Sweep(step=7):
        batches = iter(DataLoader(Mapped(loading.pid, 1), None, num_workers=1))
        worker = next(batches)
        assert sweep.exhaust(batches) == []
        wait_until(lambda worker=worker: not is_alive(worker))


@in_a_child
def test_an_interruption_does_not_keep_the_iterator_alive():
    gc.disable()
    loader = DataLoader(Mapped(Boxed, 999), None, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    iterator = weakref.ref(batches._iterator)
    for sweep in Sweep():
        sweep.retry(one_step(batches))
    del batches, loader
    assert iterator() is None


@in_a_child
def test_a_dead_worker_is_still_replaced():
    warnings.filterwarnings("ignore", "DataLoader worker", RuntimeWarning)
    options = {"num_workers": 1, "prefetch_factor": 1, "restart_workers": 1}
    fatal = tensorlease.Domain().zeros(1, torch.bool)

    def sample(index):
        if index == 1 and fatal.item():
            fatal[0] = False
            die()
        return index, os.getpid()

    loader = DataLoader(Mapped(sample, 3), None, persistent_workers=True, **options)
    for sweep in Sweep(step=11):
        fatal[0] = True
        batches = iter(loader)
        _, worker = next(batches)
        wait_until(lambda worker=worker: not is_alive(worker))
        batches._iterator._next_check = 0
        assert [index for index, _ in sweep.exhaust(batches)] == [1, 2]


@in_a_child
def test_a_sampler_that_was_cut_short_is_an_error():
    class Sampler:
        def __iter__(self):
            for index in range(6):
                yield int(index)

    loader = DataLoader(range(6), None, sampler=Sampler(), num_workers=1, persistent_workers=True)
    failures = []
    for sweep in Sweep():
        try:
            assert sweep.exhaust(iter(loader)) == list(range(6))
        except RuntimeError as error:
            failures.append(str(error))
    assert failures
    assert all("inside this DataLoader's sampler, a Sampler" in text for text in failures)


@in_a_child
def test_an_interrupted_iter_leaves_a_loader_that_works():
    loader = DataLoader(range(5), None, num_workers=1, persistent_workers=True)
    list(loader)
    for sweep in Sweep(step=3):
        assert list(sweep.retry(lambda: iter(loader))) == list(range(5))


@both_errors
@in_a_child
def test_a_served_loader_gives_whole_epochs(error, domain):
    batches = [Boxed(0), 1, Boxed(2)]
    server = start(serve, domain, "data", batches)
    with ServedLoader(domain, "data", timeout=WAIT_LIMIT) as loader:
        for sweep in Sweep(error):
            assert sweep.exhaust(sweep.retry(lambda: iter(loader))) == batches
    kill(server)


@in_a_child
def test_a_served_loader_still_tells_of_its_servers_failure(domain):
    def fail():
        yield 0
        raise ValueError("no more")

    def run_server():
        with pytest.raises(ValueError, match="no more"):
            serve(domain, "data", fail())

    for sweep in Sweep():
        server = threading.Thread(target=run_server)
        server.start()
        batches = iter(ServedLoader(domain, "data", timeout=WAIT_LIMIT))
        assert next(batches) == 0
        server.join(WAIT_LIMIT)
        with pytest.raises(ServerError, match="no more"):
            sweep.exhaust(batches)


@in_a_child
def test_an_interrupted_server_leaves_no_trainer_waiting_and_frees_its_name(domain):
    def train(outcomes, is_over):
        while not outcomes and not is_over.is_set():
            try:
                loader = ServedLoader(domain, "data", timeout=0.002)
                batches = iter(loader)
            except (TimeoutError, ServerError):
                continue
            loader._timeout = WAIT_LIMIT
            try:
                outcomes.append(list(batches))
            except (TimeoutError, ServerError) as error:
                outcomes.append(type(error))

    def run_server():
        try:
            serve(domain, "data", range(3), epochs=1, timeout=WAIT_LIMIT)
        except Interrupted as error:
            # Keeping the exception keeps the server's frames alive, through its traceback.
            kept[:] = [error]
            raise

    kept = []
    for sweep in Sweep():
        outcomes, is_over = [], Latch()
        trainer = threading.Thread(target=train, args=(outcomes, is_over))
        trainer.start()
        sweep.attempt(run_server)
        is_over.set()
        trainer.join(WAIT_LIMIT)
        assert not trainer.is_alive()
        assert outcomes in ([], [[0, 1, 2]], [ServerError])


@both_errors
@pytest.mark.parametrize("make", [mp.Queue, mp.SimpleQueue, mp.JoinableQueue])
@in_a_child
def test_a_drop_in_queue_sends_and_takes_once(make, error):
    queue = make()
    for number, sweep in enumerate(Sweep(error)):
        for message in number, Boxed(number):
            sweep.retry(lambda message=message: queue.put(message))
            assert sweep.retry(queue.get) == message
            assert queue.empty()
            if make is mp.JoinableQueue:
                sweep.retry(queue.task_done)
                with pytest.raises(ValueError, match="too many"):
                    sweep.retry(queue.task_done)
                sweep.retry(queue.join)


class Tagged(torch.Tensor):
    pass


@in_a_child
def test_an_interrupted_send_leaves_other_threads_and_subclasses_working():
    queue, taken = mp.Queue(), []

    def pass_a_tensor():
        queue.put(torch.ones(2))
        taken.append(queue._reader.poll(WAIT_LIMIT) and queue.get())

    for sweep in Sweep():
        sweep.retry(lambda: queue.put(torch.nn.Parameter(torch.ones(2))))
        sweep.retry(queue._reader.fileno)
        assert queue.get(timeout=WAIT_LIMIT).requires_grad
        assert type(torch.ones(2).as_subclass(Tagged) + 1) is Tagged
        thread = threading.Thread(target=pass_a_tensor, daemon=True)
        thread.start()
        thread.join(WAIT_LIMIT / 2)
        assert taken.pop().tolist() == [1, 1]


@in_a_child
def test_an_interrupted_new_loader_leaves_the_idle_pools_to_other_threads():
    *idle, new = (DataLoader([0], num_workers=1, persistent_workers=True) for _ in range(3))
    assert [len(list(loader)) for loader in idle] == [1, 1]
    for sweep in Sweep():
        sweep.attempt(lambda: idle_pools.register(new, new))
        thread = threading.Thread(target=idle_pools.discard, args=(new,), daemon=True)
        thread.start()
        thread.join(WAIT_LIMIT / 4)
        assert not thread.is_alive()


@in_a_child
def test_a_with_statement_releases_a_wrapped_lock():
    lock = threading.Lock()

    def hold():
        with signal_safe(lock):
            assert lock.locked()

    for sweep in Sweep():
        sweep.attempt(hold)
        assert not lock.locked()


@in_a_child
def test_a_simple_queues_reader_takes_once():
    queue = mp.SimpleQueue()
    for number, sweep in enumerate(Sweep()):
        queue.put(number)
        assert sweep.retry(queue._reader.recv) == number


def test_join_waits_for_a_task_whose_unpickling_was_interrupted():
    queue, (interrupted, go_on) = mp.JoinableQueue(), tensorlease.Domain().zeros(2, torch.bool)

    def handle(*_):
        raise Interrupted

    def work():
        signal.signal(signal.SIGUSR1, handle)
        with pytest.raises(Interrupted):
            queue.get()
        interrupted.fill_(True)
        wait_until(go_on.item)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        queue.get(timeout=WAIT_LIMIT)
        queue.task_done()

    class Signalling:
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGUSR1,)

    queue.put(Signalling())
    worker = start(work)
    wait_until(interrupted.item)
    joiner = start(queue.join)
    joiner.join(1.5)
    assert joiner.is_alive()
    go_on.fill_(True)
    for child in worker, joiner:
        finish(child)


def slowly(number):
    time.sleep(0.0005)
    return number


@both_errors
@pytest.mark.parametrize(
    ("method", "chunk"), [*itertools.product(["imap", "imap_unordered"], [1, 2]), ("map_async", 2)]
)
@in_a_child
def test_a_pool_gives_every_result_and_can_still_be_joined(method, chunk, error):
    pool = mp.get_context("fork").Pool(1)
    submit = getattr(pool, method)
    for sweep in Sweep(error):
        job = sweep.retry(lambda: submit(slowly, range(5), chunk))
        results = sweep.retry(job.get) if method == "map_async" else sweep.exhaust(job)
        assert results == list(range(5))
    pool.close()
    pool.join()


@in_a_child
def test_a_pool_runs_a_task_once_or_not_at_all():
    runs = tensorlease.Domain().zeros(1, torch.int64)
    with mp.get_context("fork").Pool(1) as pool:
        for count, sweep in enumerate(Sweep(), 1):
            result = sweep.retry(lambda: pool.apply_async(operator.iadd, (runs, 1)))
            assert sweep.retry(lambda result=result: result.get(WAIT_LIMIT)).item() == count
