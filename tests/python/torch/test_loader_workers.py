# SPDX-License-Identifier: Apache-2.0
"""Tests how a loader's workers end: when a loop is left early, when they die, or at exit."""

import ctypes
import fcntl
import gc
import math
import multiprocessing.forkserver
import multiprocessing.util
import os
import signal
import time

import loading
import pytest
import support
import torch
from loading import Mapped, held_bytes, is_alive, wait_for_workers
from support import wait_until
from torch.utils import data

import tensorlease
from tensorlease.torch import DataLoader
from tensorlease.torch._loader import processes

pytestmark = loading.more_workers_than_cores

BLOCK = loading.block(0).nbytes


both_loaders = pytest.mark.parametrize("make", [DataLoader, data.DataLoader], ids=["ours", "torch"])


@both_loaders
@pytest.mark.parametrize("persistent", [False, True])
def test_after_a_break_busy_workers_have_cleaned_up_and_closed_their_files(
    make, persistent, tmp_path
):
    is_busy, has_finished, has_cleaned = tensorlease.Domain().zeros(3, torch.bool)
    path = tmp_path / "data"

    def sample(index):
        if index == 1:
            is_busy.fill_(True)
            time.sleep(0.3)
            has_finished.fill_(True)
        return index

    def set_up(_worker):
        fcntl.flock(os.open(path, os.O_CREAT), fcntl.LOCK_SH)
        multiprocessing.util.Finalize(None, has_cleaned.fill_, [True], exitpriority=0)

    options = {"num_workers": 1, "worker_init_fn": set_up, "persistent_workers": persistent}
    for _ in make(Mapped(sample, 9), None, **options):
        wait_until(is_busy.item)
        break
    assert has_finished and has_cleaned
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize(
    ("action", "code"), [(signal.SIG_DFL, -signal.SIGTERM), (signal.SIG_IGN, -signal.SIGKILL)]
)
def test_a_worker_that_does_not_leave_is_terminated_and_then_killed(monkeypatch, action, code):
    monkeypatch.setattr(processes, "_SECONDS_TO_EXIT", 0.5)
    is_stuck = tensorlease.Domain().zeros(1, torch.bool)

    def sample(_index):
        signal.signal(signal.SIGTERM, action)
        is_stuck.fill_(True)
        time.sleep(600)

    batches = iter(DataLoader(Mapped(sample, 9), None, num_workers=1))
    (worker,) = batches._workers
    wait_until(is_stuck.item)
    del batches
    wait_until(lambda: worker.exitcode is not None)
    assert worker.exitcode == code


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_process_exits_although_its_workers_ignore_sigterm(monkeypatch, is_stuck):
    # An idle worker must leave by itself, long before it would be killed.
    monkeypatch.setattr(processes, "_SECONDS_TO_EXIT", 0.1 if is_stuck else 600)
    kept = []

    def ignore_sigterm(_worker):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def program():
        dataset = Mapped(loading.stuck_after_the_first, 2 if is_stuck else 1)
        options = {"persistent_workers": True, "worker_init_fn": ignore_sigterm}
        kept.append(iter(DataLoader(dataset, None, num_workers=1, **options)))
        next(kept[0])

    support.run(program)


def test_a_spawned_worker_ends_with_no_object_frozen(tmp_path):
    (tmp_path / "program.py").write_text(
        "import atexit, gc\n"
        "from tensorlease.torch import DataLoader\n"
        "if __name__ == '__main__':\n"
        "    list(DataLoader([0], num_workers=1, multiprocessing_context='spawn'))\n"
        "else:\n"
        "    atexit.register(lambda: print(gc.get_freeze_count()))\n"
    )
    source = "import os, sys; os.execv(sys.executable, [sys.executable, sys.argv[1]])"
    assert support.run_script(source, tmp_path / "program.py") == "0\n"


@both_loaders
@pytest.mark.parametrize("persistent", [False, True])
def test_the_iterator_has_the_private_members_that_programs_use(make, persistent):
    loader = make(range(4), None, num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    assert isinstance(batches, data.dataloader._MultiProcessingDataLoaderIter)
    assert set(batches._workers) == set(multiprocessing.active_children())
    wait_until(lambda: batches._data_queue.qsize() == 4)
    batches._timeout = support.WAIT_LIMIT
    assert (loader._iterator or batches)._timeout == support.WAIT_LIMIT
    assert (len(batches), batches._next_data(), batches._shutdown) == (4, 0, False)
    assert list(batches) == [1, 2, 3]
    assert batches._shutdown != persistent
    batches._shutdown_workers()
    assert batches._shutdown
    for worker in batches._workers:
        worker.terminate()
        worker.join(support.WAIT_LIMIT)
        assert worker.pid and worker.exitcode == 0
        worker.close()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_break_frees_what_was_prefetched(persistent):
    before = held_bytes()
    loader = DataLoader(Mapped(loading.block, 99), num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    first = next(batches)
    # Each of the four prefetched batches is then in the queue, or has arrived before its turn.
    wait_until(lambda each=batches: each._data_queue.qsize() == each._tasks_outstanding)
    prefetched = held_bytes()
    del batches
    wait_until(lambda: held_bytes() <= prefetched - 4 * BLOCK)
    wait_until(lambda: held_bytes() < before + first.nbytes + BLOCK)
    wait_for_workers(2 if persistent else 0)
    assert [batch[0, 0].item() for batch in loader] == list(range(99))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_die_with_their_parent_whatever_they_are_doing(method):
    reports = tensorlease.Domain().queue(f"pids-{method}", temporary=True)

    def hang_with_the_gil(index):
        if index:
            reports.put(os.getpid())
            ctypes.PyDLL(None).sleep(600)
        return os.getpid()

    def parent():
        # This process cannot use the fork server that it inherited from pytest's process.
        multiprocessing.forkserver._forkserver.__init__()
        sample = hang_with_the_gil if method == "fork" else loading.stuck_after_the_first
        batches = iter(
            DataLoader(Mapped(sample, 9), None, num_workers=1, multiprocessing_context=method)
        )
        worker = next(batches)
        if method != "fork":
            reports.put(worker)
        # This unrelated child must not keep the worker alive.
        if os.fork() == 0:
            wait_until(lambda: not is_alive(worker) or reports.ended())
            os._exit(0)
        reports.put(worker)
        time.sleep(600)

    child = support.start(parent)
    (worker,) = {reports.get(timeout=3 * support.WAIT_LIMIT) for _ in range(2)}
    child.kill()
    try:
        wait_until(lambda: not is_alive(worker))
    finally:
        reports.close()


@pytest.mark.parametrize(
    ("end", "text"),
    [
        (support.die, "is killed by signal: Killed. Worker 1 was killed by SIGKILL"),
        (
            lambda: signal.raise_signal(signal.SIGUSR1),
            "is killed by signal: User defined signal 1. Worker 1 was killed by SIGUSR1",
        ),
        (lambda: os._exit(3), "exited unexpectedly with exit code 3. It was worker 1"),
    ],
)
def test_a_dead_worker_is_an_error_that_says_how_it_died_in_torchs_words(end, text):
    batches = iter(DataLoader(Mapped(lambda index: index == 3 and end(), 9), num_workers=2))
    pid = batches._workers[1].pid
    for _ in range(2):
        with pytest.raises(RuntimeError) as caught:
            list(batches)
        assert f"DataLoader worker (pid(s) {pid}) exited unexpectedly" in str(caught.value)
        assert f"DataLoader worker (pid {pid}) {text}" in str(caught.value)
    wait_for_workers(0)


def test_a_death_is_noticed_while_other_workers_deliver():
    dataset = Mapped(lambda index: index == 1 and support.die(), 10**9)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        for _ in DataLoader(dataset, num_workers=2, in_order=False):
            pass


def test_a_persistent_loader_starts_afresh_after_a_death():
    loader = DataLoader(Mapped(loading.pid, 2), None, num_workers=1, persistent_workers=True)
    worker, _ = loader
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(loader)
    first, second = loader
    assert first == second != worker


@pytest.mark.parametrize("persistent", [False, True])
def test_restarts_deliver_every_batch_once_in_order_with_new_random_numbers(persistent):
    dataset = Mapped(lambda index: (index, os.getpid(), torch.rand(1).double().item()), 40)
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent, restart_workers=3)
    for _ in range(2):
        seen, draws = [], set()
        with pytest.warns(RuntimeWarning, match=r"SIGKILL.*taken its place") as caught:
            for number, (indices, workers, randoms) in enumerate(loader):
                seen += indices.tolist()
                draws.update(randoms.tolist())
                if number in (0, 3, 8):
                    os.kill(workers[0], signal.SIGKILL)
        assert seen == list(range(40))
        assert len(draws) == 40
        assert sum(warning.category is RuntimeWarning for warning in caught) == 3


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("is_seen_first", [False, True])
def test_a_batch_that_needs_its_dead_worker_counts_as_that_death(restarts, is_seen_first):
    # The receiver asks the sender for the descriptor of a storage that torch has shared.
    shared = torch.empty(0).set_(torch.UntypedStorage._new_using_fd_cpu(8)).fill_(3)
    dataset = Mapped(lambda index: (index, shared), 5)

    def share_by_descriptor(_worker):
        torch.multiprocessing.set_sharing_strategy("file_descriptor")

    options = {"restart_workers": restarts, "worker_init_fn": share_by_descriptor}
    batches = iter(DataLoader(dataset, None, num_workers=1, **options))
    wait_until(lambda: batches._data_queue.qsize() == 2)
    support.kill(batches._workers[0])
    batches._next_check = 0 if is_seen_first else math.inf
    if restarts:
        with pytest.warns(RuntimeWarning, match=r"SIGKILL.*taken its place"):
            got = [(index, tensor.tolist()) for index, tensor in batches]
        assert got == [(index, [3, 3]) for index in range(5)]
    else:
        with pytest.raises(RuntimeError, match=r"exited unexpectedly.*SIGKILL"):
            next(batches)


def test_a_worker_killed_between_epochs_is_replaced():
    options = {"num_workers": 1, "persistent_workers": True, "restart_workers": 1}
    loader = DataLoader(Mapped(loading.pid, 2), None, **options)
    worker, _ = loader
    os.kill(worker, signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        first, second = loader
    assert first == second != worker
    assert [process.pid for process in loader._iterator._workers] == [first]


def test_a_batch_that_always_kills_uses_up_the_restarts():
    loader = DataLoader(Mapped(lambda _: support.die(), 1), num_workers=1, restart_workers=2)
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(RuntimeError, match=r"SIGKILL.*All 2 restarts"),
    ):
        list(loader)


def test_a_loader_in_a_cycle_lets_its_workers_exit_when_it_is_collected():
    loader = DataLoader(range(4), num_workers=2, persistent_workers=True)
    list(loader)
    workers = list(loader._iterator._workers)
    # The collector finalizes in the order in which it last reached objects, so sockets come first.
    sockets = [worker.parent_socket for worker in loader._iterator._pool.workers]
    cycle = [loader]
    cycle.append(cycle)
    del loader
    gc.collect()
    del sockets, cycle
    gc.collect()
    assert [worker.exitcode for worker in workers] == [0, 0]
