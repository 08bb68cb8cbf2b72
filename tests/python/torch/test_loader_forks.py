# SPDX-License-Identifier: Apache-2.0
"""A forked child can use a loader that it has inherited, and never disturbs its parent's."""

import multiprocessing

import loading
import pytest
import support
import torch
from loading import Counting, Mapped, Streamed, assert_same

import tensorlease
from tensorlease.torch import DataLoader

pytestmark = loading.more_workers_than_cores

INHERITED = "belong to the process that forked this one"


def test_a_forked_child_that_drops_an_iterator_leaves_the_workers_alone():
    iterators = [
        iter(DataLoader(range(9), None, num_workers=1, persistent_workers=persistent))
        for persistent in (False, True)
    ]
    support.run(iterators.clear)
    assert [list(batches) for batches in iterators] == [list(range(9))] * 2


@pytest.mark.parametrize("daemon", [False, True])
def test_a_child_runs_epochs_on_workers_of_its_own(daemon):
    loader = DataLoader(Counting(), None, num_workers=1, persistent_workers=True)

    def child():
        with pytest.warns(RuntimeWarning, match=INHERITED):
            assert list(loader) == [1]
        assert list(loader) == [2]
        assert loader._iterator._workers == multiprocessing.active_children()
        assert multiprocessing.current_process().daemon == daemon

    assert list(loader) == [1]
    process = multiprocessing.get_context("fork").Process(target=child, daemon=daemon)
    process.start()
    support.finish(process)
    assert list(loader) == [2]


@pytest.mark.filterwarnings(f"ignore:.*{INHERITED}")
def test_each_child_draws_random_numbers_of_its_own():
    dataset = Mapped(lambda _: torch.rand(1, dtype=torch.float64).item(), 1)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    draws = tensorlease.Domain().zeros(4, torch.float64)

    def draw(index):
        (draws[index],) = loader

    draw(0)
    support.run(draw, 1)
    support.run(draw, 2)
    draw(3)
    assert len(draws.unique()) == 4


@pytest.mark.parametrize("persistent", [False, True])
def test_parent_and_child_both_get_the_rest_of_an_epoch(persistent):
    batches = iter(DataLoader(range(12), None, num_workers=2, persistent_workers=persistent))
    assert next(batches) == 0

    def child():
        with pytest.warns(RuntimeWarning, match=INHERITED):
            assert list(batches) == list(range(1, 12))

    support.run(child)
    assert list(batches) == list(range(1, 12))


@pytest.mark.parametrize("kind", [Mapped, Streamed])
def test_an_iterator_that_the_parent_has_not_used_gives_a_child_torchs_batches(kind):
    def start(make):
        torch.manual_seed(4)
        return iter(make(kind(loading.draws, 12), 2, num_workers=2))

    wanted, batches = list(start(torch.utils.data.DataLoader)), start(DataLoader)
    support.run(lambda: assert_same(list(batches), wanted))
    assert_same(list(batches), wanted)


def test_a_child_cannot_continue_an_iterable_dataset_but_can_start_it_again():
    loader = DataLoader(Streamed(int, 5), None, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    assert next(batches) == 0

    def child():
        with pytest.raises(RuntimeError, match=r"must call iter\(loader\)"):
            next(batches)
        with pytest.warns(RuntimeWarning, match=INHERITED):
            assert list(loader) == [0, 1, 2, 3, 4]

    support.run(child)
    assert list(batches) == [1, 2, 3, 4]


def test_a_child_of_os_fork_runs_its_exit_handlers_and_leaves_the_workers_alone():
    support.run_script("""
        import os, sys
        from tensorlease.torch import DataLoader
        loader = DataLoader(range(3), None, num_workers=1, persistent_workers=True)
        assert list(loader) == [0, 1, 2]
        if (child := os.fork()) == 0:
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert list(loader) == [0, 1, 2]
    """)


def test_a_child_of_os_fork_starts_workers_although_the_fork_server_is_its_parents():
    support.run_script(f"""
        import os, sys, warnings
        from tensorlease.torch import DataLoader
        options = dict(persistent_workers=True, multiprocessing_context="forkserver")
        loader = DataLoader(range(3), None, num_workers=1, **options)
        assert list(loader) == [0, 1, 2]
        if (child := os.fork()) == 0:
            warnings.filterwarnings("ignore", ".*{INHERITED}")
            assert list(loader) == [0, 1, 2]
            if sys.version_info[:2] == (3, 12):
                # At exit, that version's own finalizer would wait for the parent's tracker.
                from multiprocessing import resource_tracker
                resource_tracker.ResourceTracker.__del__ = lambda self: None
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert list(loader) == [0, 1, 2]
    """)
