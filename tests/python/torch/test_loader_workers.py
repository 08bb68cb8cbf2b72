# SPDX-License-Identifier: Apache-2.0
"""Tests how a loader's workers end: when a loop is left early, when they die, or when idle."""

import ctypes
import multiprocessing.forkserver
import multiprocessing.util
import os
import signal
import time

import loading
import pytest
import support
import torch
from loading import Mapped, held_bytes, is_alive, queued_bytes, wait_for_workers, worker_count
from support import wait_until
from torch.utils import data

import tensorlease
from tensorlease.torch import DataLoader, set_max_idle_pools
from tensorlease.torch._loader import pool as loader_pool

pytestmark = loading.more_workers_than_cores

BLOCK = loading.block(0).nbytes


@pytest.fixture
def idle_limit():
    previous = set_max_idle_pools(4)
    yield set_max_idle_pools
    set_max_idle_pools(previous)


def test_a_break_does_not_wait_for_a_busy_worker_which_still_cleans_up():
    gate, cleaned = tensorlease.Domain().zeros(2, torch.bool)

    def sample(index):
        wait_until(lambda: index == 0 or gate.item())
        return os.getpid()

    def clean_up_at_exit(_worker):
        multiprocessing.util.Finalize(None, cleaned.fill_, [True], exitpriority=0)

    loader = DataLoader(Mapped(sample, 9), None, num_workers=1, worker_init_fn=clean_up_at_exit)
    batches = iter(loader)
    worker = next(batches)
    time.sleep(0.1)
    del batches
    assert is_alive(worker)
    gate.fill_(True)
    wait_until(lambda: not is_alive(worker))
    assert cleaned


def test_a_worker_that_does_not_leave_is_killed(monkeypatch):
    monkeypatch.setattr(loader_pool, "_SECONDS_TO_EXIT", 0.1)
    worker = next(iter(DataLoader(Mapped(loading.stuck_after_the_first, 9), None, num_workers=1)))
    wait_until(lambda: not is_alive(worker))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_break_frees_what_was_prefetched(persistent):
    before = held_bytes()
    loader = DataLoader(Mapped(loading.block, 99), num_workers=2, persistent_workers=persistent)
    for _ in loader:
        wait_until(lambda: held_bytes() >= before + 5 * BLOCK and queued_bytes() >= 3 * BLOCK)
        break
    wait_until(lambda: held_bytes() < before + 2 * BLOCK)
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
        (support.die, "was killed by SIGKILL"),
        (lambda: signal.raise_signal(signal.SIGUSR1), "was killed by SIGUSR1"),
        (lambda: os._exit(3), "exited unexpectedly with status 3"),
    ],
)
def test_a_dead_worker_is_an_error_that_says_how_it_died(end, text):
    batches = iter(DataLoader(Mapped(lambda index: index == 3 and end(), 9), num_workers=2))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"worker 1 \(pid \d+\) {text}"):
            list(batches)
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
        with pytest.warns(RuntimeWarning, match="SIGKILL.*taken its place") as caught:
            for number, (indices, workers, randoms) in enumerate(loader):
                seen += indices.tolist()
                draws.update(randoms.tolist())
                if number in (0, 3, 8):
                    os.kill(workers[0], signal.SIGKILL)
        assert seen == list(range(40))
        assert len(draws) == 40
        assert sum(warning.category is RuntimeWarning for warning in caught) == 3


def test_a_worker_killed_between_epochs_is_replaced():
    options = {"num_workers": 1, "persistent_workers": True, "restart_workers": 1}
    loader = DataLoader(Mapped(loading.pid, 2), None, **options)
    worker, _ = loader
    os.kill(worker, signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        first, second = loader
    assert first == second != worker


def test_a_batch_that_always_kills_uses_up_the_restarts():
    loader = DataLoader(Mapped(lambda _: support.die(), 1), num_workers=1, restart_workers=2)
    with (
        pytest.warns(RuntimeWarning),
        pytest.raises(RuntimeError, match=r"SIGKILL.*All 2 restarts"),
    ):
        list(loader)


@pytest.mark.parametrize("consume", [list, lambda loader: next(iter(loader))])
def test_loaders_that_are_kept_do_not_multiply_anything(consume):
    kept, used = [], []
    for _ in range(10):
        kept.append(DataLoader(range(16), 2, num_workers=2, persistent_workers=True))
        consume(kept[-1])
        used.append((worker_count(), len(os.listdir("/proc/self/fd"))))
    assert [workers for workers, _ in used] == [2, 4, 6] + [8] * 7
    assert used[-1] <= used[4]
    assert torch.cat(list(kept[0])).tolist() == list(range(16))
    assert worker_count() == 8
    kept.clear()
    assert worker_count() == 0


@pytest.mark.parametrize("kind", [Mapped, loading.Streamed])
def test_retirement_changes_no_random_number(idle_limit, monkeypatch, kind):
    monkeypatch.setattr(loader_pool, "_SECONDS_TO_SAVE_RANDOM_STATE", support.WAIT_LIMIT)

    def epochs(make_loader):
        torch.manual_seed(3)
        options = {"num_workers": 2, "persistent_workers": True, "shuffle": kind is Mapped}
        loader = make_loader(kind(loading.draws, 20), 2, **options)
        return [list(loader), next(iter(loader)), list(loader), torch.rand(1)], worker_count()

    idle_limit(0)
    ours, workers = epochs(DataLoader)
    assert workers == 0
    loading.assert_same(ours, epochs(data.DataLoader)[0])


def test_a_loader_in_the_middle_of_an_epoch_is_never_retired(idle_limit):
    paused, idle = (
        DataLoader(range(9), None, num_workers=1, persistent_workers=True) for _ in "ab"
    )
    batches = iter(paused)
    assert (next(batches), list(idle), worker_count()) == (0, list(range(9)), 2)
    assert idle_limit(0) == 4
    assert worker_count() == 1
    assert list(batches) == list(range(1, 9))


def test_a_forked_child_that_drops_an_iterator_leaves_the_workers_alone():
    iterators = [
        iter(DataLoader(range(9), None, num_workers=1, persistent_workers=persistent))
        for persistent in (False, True)
    ]
    support.run(iterators.clear)
    assert [list(batches) for batches in iterators] == [list(range(9))] * 2
