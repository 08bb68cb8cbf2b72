# SPDX-License-Identifier: Apache-2.0
"""Tests which loaders keep their persistent workers between epochs."""

import loading
import pytest
import support
import torch
from loading import Counting, Mapped, descriptor_count, worker_count
from torch.utils import data

import tensorlease.torch
from tensorlease.torch import DataLoader, set_max_idle_pools
from tensorlease.torch._loader import pool as loader_pool

pytestmark = loading.more_workers_than_cores

RETIRED = "workers were stopped while it was idle"


@pytest.fixture(autouse=True)
def limit_is_restored():
    previous = set_max_idle_pools(4)
    set_max_idle_pools(previous)
    yield
    set_max_idle_pools(previous)


@pytest.fixture(params=["our class", "installed"])
def loader_class(request):
    if request.param == "installed":
        tensorlease.torch.install()
    yield data.DataLoader if request.param == "installed" else DataLoader
    tensorlease.torch.uninstall()


def persistent(dataset, batch_size=None, make=DataLoader, **options):
    return make(dataset, batch_size, num_workers=1, persistent_workers=True, **options)


def use_in_turn(loaders):
    return [int(count) for loader in loaders for count in loader]


def build_and_use(kept, dataset, **options):
    kept.append(persistent(dataset, **options))
    list(kept[-1])


def test_loaders_that_were_built_together_keep_their_workers(loader_class):
    dataset = Counting()
    loaders = [persistent(dataset, make=loader_class) for _ in range(18)]
    assert [use_in_turn(loaders) for _ in range(2)] == [[1] * 18, [2] * 18]


@pytest.mark.parametrize("difference", ["dataset", "batch size", "fold"])
def test_a_dozen_different_loaders_keep_their_workers_if_each_is_built_when_needed(difference):
    loaders, dataset = [], Counting()
    for number in range(12):
        if difference == "dataset":
            build_and_use(loaders, Counting())
        elif difference == "fold":
            build_and_use(loaders, dataset, sampler=data.SubsetRandomSampler([0]))
        else:
            build_and_use(loaders, dataset, batch_size=number + 1)
    assert use_in_turn(loaders) == [2] * 12


@pytest.mark.parametrize("consume", [list, lambda loader: next(iter(loader))])
def test_a_loop_that_keeps_a_new_loader_for_each_evaluation_stays_flat(loader_class, consume):
    kept, used, dataset = [], [], range(16)
    for _ in range(10):
        kept.append(loader_class(dataset, 2, num_workers=2, persistent_workers=True))
        consume(kept[-1])
        used.append((worker_count(), descriptor_count()))
    assert [workers for workers, _ in used] == [2, 4] + [6] * 8
    assert used[-1] <= used[4]
    with pytest.warns(RuntimeWarning, match=RETIRED):
        assert torch.cat(list(kept[0])).tolist() == list(range(16))
    kept.clear()
    assert worker_count() == 0


def test_a_loop_that_also_builds_a_new_dataset_stays_flat_and_spares_the_training_loader():
    training, kept, used = persistent(Counting()), [], []
    for epoch in range(1, 21):
        assert list(training) == [epoch]
        build_and_use(kept, Counting())
        used.append((worker_count(), descriptor_count()))
    assert used[-1][0] == 17 and used[-1] <= used[15]


def test_loaders_that_are_gone_have_replaced_nothing():
    dataset = Counting()
    training = persistent(dataset)
    assert list(training) == [1]
    for _ in range(5):
        build_and_use([], dataset)
    assert list(training) == [2]


def test_a_loader_that_has_served_two_epochs_outlasts_new_loaders_of_its_kind():
    dataset, kept = Counting(), []
    training = persistent(dataset)
    assert use_in_turn([training] * 2) == [1, 2]
    for _ in range(5):
        build_and_use(kept, dataset)
    assert list(training) == [3]


def test_a_retired_loader_warns_when_it_is_used_and_then_keeps_its_workers():
    dataset, kept = Counting(), []
    for _ in range(5):
        build_and_use(kept, dataset)
    with pytest.warns(RuntimeWarning, match=RETIRED) as caught:
        assert list(kept[0]) == [1]
    assert [each.filename for each in caught if each.category is RuntimeWarning] == [__file__]
    for _ in range(17):
        build_and_use(kept, dataset)
    assert list(kept[0]) == [2]


def test_a_limit_replaces_the_default_rule_until_the_previous_value_is_restored():
    dataset, kept = Counting(), []
    previous = set_max_idle_pools(6)
    for _ in range(7):
        build_and_use(kept, dataset)
    assert worker_count() == 6
    assert (set_max_idle_pools(4), worker_count()) == (6, 4)
    kept.clear()
    set_max_idle_pools(previous)
    loaders = [persistent(dataset) for _ in range(5)]
    assert use_in_turn(loaders * 2) == [1] * 5 + [2] * 5


@pytest.mark.parametrize("kind", [Mapped, loading.Streamed])
def test_retirement_changes_no_global_random_number(monkeypatch, kind):
    monkeypatch.setattr(loader_pool, "_SECONDS_TO_SAVE_RANDOM_STATE", support.WAIT_LIMIT)

    def epochs(make_loader):
        torch.manual_seed(3)
        options = {"num_workers": 2, "persistent_workers": True, "shuffle": kind is Mapped}
        loader = make_loader(kind(loading.draws, 20), 2, **options)
        return [list(loader), next(iter(loader)), list(loader), torch.rand(1)], worker_count()

    set_max_idle_pools(0)
    with pytest.warns(RuntimeWarning, match=RETIRED) as caught:
        ours, workers = epochs(DataLoader)
    assert (workers, [each.category for each in caught].count(RuntimeWarning)) == (0, 1)
    loading.assert_same(ours, epochs(data.DataLoader)[0])


def test_a_loader_in_the_middle_of_an_epoch_is_never_retired():
    paused, idle = persistent(range(9)), persistent(range(9))
    batches = iter(paused)
    assert (next(batches), list(idle), worker_count()) == (0, list(range(9)), 2)
    assert set_max_idle_pools(0) == 4
    assert worker_count() == 1
    assert list(batches) == list(range(1, 9))
