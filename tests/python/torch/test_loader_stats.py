# SPDX-License-Identifier: Apache-2.0
"""`loader.stats()` says where the time goes, and the timing changes nothing that a program sees.

The times are checked only against sleeps, which are lower bounds and far longer than the rest.
"""

import copy
import gc
import pickle
import time
import traceback
import weakref

import loading
import numpy as np
import pytest
import support
import torch
from loading import Mapped, MappedInBulk
from torch.utils import data

import tensorlease.torch
from tensorlease.torch import DataLoader

pytestmark = loading.more_workers_than_cores
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])

PAUSE = 0.1


def slow_at(slow_index):
    return lambda index: time.sleep(PAUSE) or 0 if index == slow_index else 0


def slow_collate(samples):
    time.sleep(PAUSE / 2)
    return samples


class Stream(data.IterableDataset):
    def __init__(self, sample):
        self.sample = sample

    def __iter__(self):
        for position in range(8):
            yield self.sample(position)


def stats_after_an_epoch(dataset, **options):
    loader = DataLoader(dataset, **options)
    count = len(list(loader))
    assert loader.stats().batches == count
    return loader.stats()


def test_nothing_is_known_before_the_first_batch():
    loader = DataLoader(range(8), num_workers=1)
    stats = loader.stats()
    assert (stats.dataset, stats.batches, stats.wait_seconds) == ("range", 0, 0)
    assert stats.slowest_index is stats.slowest_seconds is stats.bottleneck is None
    assert "not known yet" in str(stats)
    batches = iter(loader)
    assert (loader.stats().batches, loader.stats().bottleneck) == (0, None)
    assert next(batches) == 0 and loader.stats().batches == 1


@with_and_without_workers
@pytest.mark.parametrize("batch_size", [3, None])
@pytest.mark.parametrize("dataset", [Mapped(slow_at(4), 8), Stream(slow_at(4))])
def test_a_slow_sample_is_found(dataset, batch_size, workers):
    stats = stats_after_an_epoch(dataset, batch_size=batch_size, num_workers=workers)
    assert (stats.slowest_index, stats.bottleneck) == (4, "dataset")
    assert stats.dataset_seconds >= stats.slowest_seconds >= 0.999 * PAUSE
    assert "slowest sample: 4, " in str(stats)


@with_and_without_workers
def test_slow_collation_is_found(workers):
    stats = stats_after_an_epoch(range(4), collate_fn=slow_collate, num_workers=workers)
    assert stats.bottleneck == "collation" and stats.collation_seconds >= 2 * PAUSE


@with_and_without_workers
def test_a_slow_trainer_is_found_and_its_time_ends_with_the_loop(workers):
    loader = DataLoader(range(100), num_workers=workers, persistent_workers=workers > 0)
    for index in loader:
        time.sleep(PAUSE)
        if index == 2:
            break
    stats = loader.stats()
    assert stats.bottleneck == "trainer" and stats.trainer_seconds >= 3 * PAUSE
    assert loader.stats().trainer_seconds == stats.trainer_seconds


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
def test_a_pause_after_a_loop_is_not_the_trainers_if_the_iterator_is_kept(workers, persistent):
    """Torchdata's loader keeps its iterator in this way."""
    loader = DataLoader(range(100), num_workers=workers, persistent_workers=persistent)
    for _ in range(2):
        iterator = iter(loader)
        next(iterator)
        time.sleep(PAUSE)
        assert loader.stats().trainer_seconds == 0
    next(iterator)
    assert loader.stats().trainer_seconds >= PAUSE


@with_and_without_workers
def test_a_second_iterator_takes_no_time_from_a_loop_that_goes_on(workers):
    loader = DataLoader(range(3), num_workers=workers)
    for _ in loader:
        next(iter(loader))
        time.sleep(PAUSE)
    assert loader.stats().trainer_seconds >= 2 * PAUSE


def test_the_start_of_workers_is_not_held_against_the_dataset():
    dataset = Mapped(lambda _: time.sleep(PAUSE / 2) or 0, 6)
    loader = DataLoader(dataset, num_workers=2, worker_init_fn=lambda _: time.sleep(5 * PAUSE))
    for _ in loader:
        time.sleep(PAUSE * 0.75)
    assert loader.stats().bottleneck == "trainer"


def test_a_slow_sampler_is_not_held_against_the_workers():
    sampler = (time.sleep(index // 2 * 3 * PAUSE) or index for index in range(4))
    assert stats_after_an_epoch(range(4), sampler=sampler, num_workers=1).bottleneck == "other"


@pytest.mark.parametrize("make", [torch.tensor, np.array, set, iter])
def test_a_batch_of_indices_can_be_any_iterable(make):
    stats = stats_after_an_epoch(Mapped(slow_at(5), 8), batch_sampler=[make([2, 5, 7])])
    assert stats.slowest_index == 5


@pytest.mark.parametrize(("depth", "workers"), [(1, 0), (2, 1), (3, 0)])
def test_the_index_in_a_subset_is_the_loaders_own(depth, workers):
    dataset, name = Mapped(slow_at(5), 12), "Mapped"
    for _ in range(depth):
        dataset, name = data.Subset(dataset, range(1, len(dataset))), f"Subset({name})"
    stats = stats_after_an_epoch(dataset, batch_size=4, shuffle=True, num_workers=workers)
    assert (stats.dataset, stats.slowest_index) == (name, 5 - depth)


@pytest.mark.parametrize(
    ("key", "shown"),
    [
        (np.int64(7), 7),
        (-1, "-1"),
        (1 << 50, str(1 << 50)),
        ((1, "a"), "(1, 'a')"),
        ("a\x1b\udc80", "a\x1b\\udc80"),
        ("é" * 99, "é" * 52 + "..."),
    ],
)
def test_any_key_can_be_the_slowest(key, shown):
    stats = stats_after_an_epoch(Mapped(lambda _: 0, 1), sampler=[key])
    assert stats.slowest_index == shown and "\x1b" not in str(stats)


def test_a_key_that_cannot_be_shown_costs_no_batch():
    key = type("Key", (), {"__repr__": lambda _: 1 / 0})()
    assert stats_after_an_epoch(Mapped(lambda _: 0, 1), sampler=[key]).slowest_index is None


class Bulk(MappedInBulk):
    def __getitems__(self, indices):
        assert type(indices) is list
        return super().__getitems__(indices)


@with_and_without_workers
@pytest.mark.parametrize(
    "wrap", [lambda dataset: dataset, lambda inner: data.Subset(inner, [0, 1])]
)
def test_a_dataset_that_fetches_whole_batches_gets_its_list(wrap, workers):
    stats = stats_after_an_epoch(wrap(Bulk(slow_at(1), 2)), batch_size=2, num_workers=workers)
    assert stats.dataset_seconds >= PAUSE and stats.slowest_index is None


@pytest.mark.parametrize("persistent", [False, True])
def test_each_loader_sums_its_own_epochs_and_copies(persistent):
    # Each worker makes and keeps the block. A dataset's own would be shared unless it is forked.
    kept = {}
    dataset = Mapped(lambda _: kept.setdefault(0, torch.zeros(1 << 16, dtype=torch.uint8)), 3)
    options = {"num_workers": 2, "persistent_workers": persistent}
    stacked, copied = DataLoader(dataset, **options), DataLoader(dataset, None, **options)
    for loader in stacked, copied, copied:
        list(loader)
    assert (stacked.stats().batches, stacked.stats().bytes_copied) == (3, 0)
    assert (copied.stats().batches, copied.stats().bytes_copied) == (6, 6 << 16)


def test_a_small_numpy_array_is_copied_in_and_out():
    block = np.zeros(512, np.uint8)
    stats = stats_after_an_epoch(range(1), collate_fn=lambda _: block, num_workers=1)
    assert stats.bytes_copied == 2 * 512


def test_the_totals_outlast_other_loaders_and_a_change_of_workers():
    loader = DataLoader(range(2), num_workers=1)
    list(loader)
    others = [DataLoader(range(1)) for _ in range(40)]
    assert all(list(other) == [0] for other in others)
    loader.num_workers = 0
    list(loader)
    assert [each.stats().batches for each in (loader, *others)] == [4, *[1] * 40]


def test_a_copy_and_a_forked_child_count_for_themselves():
    loader = DataLoader(range(4), num_workers=1)
    in_process = DataLoader(range(4))
    list(loader)
    batches = iter(in_process)
    for clone in copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        assert clone.stats().batches == 0

    def child():
        assert len(list(loader)) == len(list(batches)) == loader.stats().batches == 4

    support.run(child)
    assert (loader.stats().batches, in_process.stats().batches) == (4, 0)


def fail(_argument):
    raise KeyError("bad sample")


class FailsToStart(data.IterableDataset):
    __iter__ = fail


@with_and_without_workers
@pytest.mark.parametrize(
    "dataset",
    [
        Mapped(fail, 1),
        data.Subset(data.Subset(Mapped(fail, 1), [0]), [0]),
        Stream(fail),
        FailsToStart(),
    ],
)
def test_a_traceback_is_the_same_as_with_torch(dataset, workers):
    def text_of(make):
        with pytest.raises(KeyError) as caught:
            next(batches := iter(make(dataset, num_workers=min(workers, 1))))
        if workers:
            # Torch's iterator would wait 5 s for its worker if the collector freed it.
            batches._shutdown_workers()
        frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
        # The frames of `__iter__` differ, down to the iterator's constructor.
        first = "__init__" if "__init__" in frames else "__next__"
        return str(caught.value) if workers else frames[frames.index(first) :]

    assert text_of(DataLoader) == text_of(data.DataLoader)


def test_a_worker_sees_its_own_dataset_and_a_loader_inside_it_is_apart():
    def sample(_index):
        assert data.get_worker_info().dataset is dataset
        return len(list(data.DataLoader(Mapped(slow_at(7), 9), batch_size=9)))

    dataset = Mapped(sample, 1)
    assert stats_after_an_epoch(dataset, num_workers=1).slowest_index == 0


def test_a_dropped_iterator_and_loader_are_freed_without_a_collection():
    closed = []

    class Closing(data.IterableDataset):
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                closed.append(True)

    gc.disable()
    try:
        loader = DataLoader(Closing())
        next(iter(loader))
        dataset = weakref.ref(loader.dataset)
        del loader
        assert closed and dataset() is None
    finally:
        gc.enable()


@with_and_without_workers
@pytest.mark.parametrize("is_stateful", [False, pytest.param(True, marks=pytest.mark.frameworks)])
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_install_gives_other_loaders_their_stats(is_stateful, workers):
    make = data.DataLoader
    if is_stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as make  # noqa: N813
    tensorlease.torch.install()
    try:
        loader = make(Mapped(slow_at(3), 6), 2, num_workers=workers)
        list(loader)
        stats = loader.stats()
    finally:
        tensorlease.torch.uninstall()
    assert (stats.batches, stats.slowest_index, stats.bottleneck) == (3, 3, "dataset")
    assert not hasattr(loader, "stats")


def test_a_loader_that_gave_way_says_that_it_measures_nothing():
    script = """
        import warnings
        from tensorlease.torch import DataLoader

        loader = DataLoader(range(2))
        list(loader)
        with warnings.catch_warnings(record=True) as caught:
            print(loader.stats().bottleneck, caught[0].message)
    """
    output = support.run_script(script, TENSORLEASE_DISABLE="1")
    assert output == "None this loader measures nothing, since TENSORLEASE_DISABLE is 1\n"
