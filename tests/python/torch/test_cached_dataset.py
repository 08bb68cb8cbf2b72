# SPDX-License-Identifier: Apache-2.0
"""Tests `CachedDataset`: its samples and indices, its loaders, its copies and its names."""

import collections
import copy
import dataclasses
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import uuid

import loading
import numpy as np
import pytest
import torch
from loading import Mapped, assert_same
from support import WAIT_LIMIT, die, finish, kill, run, run_script, start, wait_until
from torch.utils import data

import tensorlease
from tensorlease.torch import CachedDataset, DataLoader
from tensorlease.torch._cache import store

pytestmark = loading.more_workers_than_cores

FORK = multiprocessing.get_context("fork")
Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass
class Record:
    tensor: torch.Tensor
    array: np.ndarray
    tags: list


class Tagged(torch.Tensor):
    pass


class Scan(np.ndarray):
    def __array_finalize__(self, source):
        self.spacing = getattr(source, "spacing", 1.0)


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex}"


def counts(cached):
    stats = cached.cache.stats()
    return stats.hits, stats.misses


def wait_for_stop(child):
    wait_until(lambda: os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG))


def miss_and_hit(sample):
    cached = CachedDataset([sample])
    results = cached[0], cached[0]
    assert counts(cached) == (1, 1)
    return results


SAMPLES = {
    "none": None,
    "scalars": (1, 2**70, 1.5, "é\udc80", b"x" * 100_000, np.float16(2), True),
    "containers": {"a": [Pair(torch.ones(2), 3)], 4: collections.OrderedDict(b=np.arange(3))},
    "dtypes": [torch.ones(3, dtype=kind) for kind in (torch.bfloat16, torch.bool, torch.cfloat)],
    "no dimensions": (torch.tensor(3), np.array(3), torch.empty(0, 2), np.empty((2, 0))),
    "views": (torch.arange(24).view(4, 6)[::2, 1:], torch.ones(1).expand(5), np.arange(9)[::-2]),
    "odd arrays": [
        np.array(["a", "bc"]),
        np.array([(1, 2.0)], "i4,f8"),
        np.array([{}, None]),
        np.arange(3, dtype=">i2"),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.ma.array([1, 2], mask=[0, 1]),
    ],
    "conjugate": torch.tensor([1 + 2j]).conj(),
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_sample_comes_back_equal(kind):
    for result in miss_and_hit(SAMPLES[kind]):
        assert_same(result, SAMPLES[kind])


def test_memory_order_aliases_classes_and_attributes_are_kept():
    channels_last = torch.rand(5, 6, 3).permute(2, 0, 1)
    channels_last.note = "plain"
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.note = "subclass"
    sparse, leaf = torch.eye(3).to_sparse(), torch.ones(2, requires_grad=True)
    sample = channels_last, channels_last, np.ones((3, 4), order="F"), tagged, sparse, leaf
    for first, second, array, subclass, *others in miss_and_hit(sample):
        assert first is second and first.stride() == channels_last.stride()
        assert array.flags.f_contiguous and type(subclass) is Tagged
        assert (first.note, subclass.note) == ("plain", "subclass")
        assert torch.equal(others[0].to_dense(), torch.eye(3))
        assert others[1].requires_grad and others[1].is_leaf


def test_every_kind_of_tensor_keeps_its_attributes():
    tensors = [
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, requires_grad=True),
        torch.tensor([1j]).conj(),
        torch.eye(3).to_sparse(),
        torch.empty(2, device="meta"),
    ]
    for tensor in tensors:
        tensor.note = "kept"
    for result in miss_and_hit(tensors):
        assert [(type(each), each.requires_grad, vars(each)) for each in result] == [
            (type(each), each.requires_grad, {"note": "kept"}) for each in tensors
        ]


@pytest.mark.parametrize("dtype", [float, object])
def test_a_subclass_of_numpys_array_keeps_its_attributes(dtype):
    scan = np.arange(24).astype(dtype).reshape(2, 3, 4).transpose(1, 2, 0).view(Scan)
    scan.spacing = 0.25
    for result in miss_and_hit(scan):
        assert (type(result), result.spacing, result.tolist()) == (Scan, 0.25, scan.tolist())
        assert dtype is object or result.strides == scan.strides
        result[:] = 0


def test_numpys_own_subclasses_come_back_equal(tmp_path):
    mapped = np.memmap(tmp_path / "file", "u1", "w+", shape=8)
    mapped[:] = range(8)
    sample = mapped[2:5], np.rec.array([(1, 2.0)], "i4,f8"), np.eye(2).view(np.matrix)
    for result in miss_and_hit(sample):
        assert [(type(each), each.dtype, each.tolist()) for each in result] == [
            (type(each), each.dtype, each.tolist()) for each in sample
        ]


@pytest.mark.parametrize("capacity", [None, 1000], ids=["kept", "too large"])
def test_a_transform_in_place_changes_neither_the_cache_nor_the_dataset(capacity):
    def change(sample):
        sample["top"].add_(1)
        sample["record"].tensor.add_(1)
        torch.from_numpy(sample["record"].array).add_(1)
        sample["record"].tags.append("changed")
        return sample

    record = Record(torch.zeros(4).as_subclass(Tagged), np.zeros(50_000), [])
    source = [{"top": torch.zeros(4), "record": record}]
    cached = CachedDataset(source, change, capacity)
    for _ in range(3):
        top, result = cached[0].values()
        assert (top.sum(), result.tensor.sum(), result.array.sum()) == (4, 4, 50_000)
        assert result.tags == ["changed"]
        assert not tensorlease.is_shared(top) and not tensorlease.is_shared(result.array)
    assert not source[0]["top"].any() and not record.array.any() and record.tags == []
    assert counts(cached) == ((0, 3) if capacity else (2, 1))


def test_arrays_that_are_shared_already_are_copied():
    domain = tensorlease.Domain()
    tensor, raw = domain.zeros(4, torch.uint8), domain.zeros(4, "uint8")
    cached = CachedDataset([(tensor, raw)])
    cached[0]
    for sample in cached.dataset[0], cached[0]:
        sample[0][0] = memoryview(sample[1])[0] = 1
    assert not cached[0][0].any() and bytes(cached[0][1]) == bytes(4)


def test_the_transform_runs_on_every_read():
    draws = iter(range(10))
    cached = CachedDataset(["sample"], lambda sample: (sample, next(draws)))
    assert [cached[0], cached[0]] == [("sample", 0), ("sample", 1)]
    cached.transform = None
    assert cached[0] == "sample" and counts(cached) == (2, 1)


def test_a_sample_that_cannot_be_pickled_is_named():
    not_a_leaf = torch.ones(1, requires_grad=True) * 2
    cached = CachedDataset([not_a_leaf, (torch.ones(1), threading.Lock())])
    with pytest.raises(TypeError, match=r"sample 0 of list, because it cannot be pickled.*leaf"):
        cached[0]
    with pytest.raises(TypeError, match=r"sample 1 of list, because it cannot be pickled.*lock"):
        cached[1]


@pytest.mark.parametrize(
    "kind", [KeyError, TypeError, NotImplementedError, tensorlease.DeadlineError]
)
def test_the_datasets_own_error_is_raised_and_not_cached(kind):
    errors = [kind("from the dataset")]

    def sample(index):
        if errors:
            raise errors.pop()
        return index

    cached = CachedDataset(Mapped(sample, 1))
    with pytest.raises(kind, match=r"^'?from the dataset"):
        cached[0]
    assert cached[0] == 0


def test_all_spellings_of_an_index_are_one_sample():
    cached = CachedDataset(Mapped(repr, 5))
    indices = np.uint8(4), 4, np.int64(4), np.array(4), torch.tensor(4)
    assert [cached[index] for index in indices] == [repr(np.uint8(4))] * 5


def test_the_dataset_decides_what_an_index_means():
    class Labelled:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {-1: "a", 1: "b", 2: "c"}[index]

    labelled = CachedDataset(Labelled())
    assert [labelled[index] for index in (-1, 1, 2) * 2] == [*"abcabc"]
    growing = CachedDataset([0])
    assert (list(growing), growing[-1]) == ([0], 0)
    growing.dataset.append(1)
    assert (list(growing), growing[-1], len(growing)) == ([0, 1], 1, 2)


def test_other_keys_are_cached_apart():
    keys = ["1", b"1", 1, -1, 99, (1,), ("1",), (1, (2, "3")), "long" * 5000, "\udc80", ""]
    cached = CachedDataset({key: position for position, key in enumerate(keys)})
    assert [cached[key] for key in keys * 2] == [*range(len(keys))] * 2
    assert counts(cached) == (len(keys), len(keys))


@pytest.mark.parametrize("index", [slice(1, 3), [2, 0], True, torch.tensor([1]), np.array([1, 2])])
def test_an_index_of_several_samples_goes_to_the_dataset(index):
    source = data.TensorDataset(torch.arange(4.0))
    cached = CachedDataset(source, lambda batch: batch[0].neg_())
    with pytest.warns(RuntimeWarning, match="does not cache reads with an index of type"):
        assert_same(cached[index], -torch.arange(4.0)[index])
    assert len(cached.cache) == 0 and source.tensors[0].tolist() == [0, 1, 2, 3]


def test_a_method_for_batches_does_not_bypass_the_cache():
    class OnlyBatches(data.Dataset):
        def __len__(self):
            return 4

        def __getitems__(self, indices):
            return list(indices)

    for source in loading.MappedInBulk(int, 4), OnlyBatches(), data.Subset(OnlyBatches(), range(4)):
        cached = CachedDataset(source, str)
        loader = data.DataLoader(cached, batch_size=4)
        assert [*loader, *loader] == [list("0123")] * 2 and counts(cached) == (4, 4)


def test_torchs_wrappers_work_inside_and_outside():
    cached = CachedDataset(data.Subset(range(20), range(10)) + data.Subset(range(20), [19]))
    parts = data.random_split(cached, [5, 6], torch.Generator().manual_seed(0))
    batch, again = (next(iter(DataLoader(parts[0] + parts[1], batch_size=11))) for _ in range(2))
    assert sorted(batch.tolist()) == [*range(10), 19] and torch.equal(batch, again)
    assert counts(cached) == (11, 11)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"dataset": loading.Streamed(int, 1)}, TypeError, "map-style.*Streamed"),
        ({"dataset": iter([])}, TypeError, "map-style.*list_iterator"),
        ({"transform": 1 << 30}, TypeError, "the transform"),
        ({"capacity": "1G"}, TypeError, "the capacity.*'1G'"),
        ({"capacity": -1}, ValueError, "the capacity is -1"),
        ({"name": 3}, TypeError, "the name"),
        ({"name": ""}, ValueError, "the name is empty"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        CachedDataset(**{"dataset": [0]} | arguments)


def test_a_cache_of_half_the_size_serves_half_of_each_shuffled_epoch():
    cached = CachedDataset(
        Mapped(loading.block, 40), capacity=20 * (loading.block(0).nbytes + 4096)
    )
    for _ in range(3):
        firsts = [int(block[0]) for block in DataLoader(cached, batch_size=None, shuffle=True)]
        assert sorted(firsts) == [*range(40)]
    assert counts(cached) == (40, 80) and cached.cache.stats().evictions == 0


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_cache_outlives_the_workers_and_the_trainer_cannot_change_it(loader, workers):
    cached = CachedDataset(Mapped(loading.block, 6))
    for _ in range(3):
        for index, block in enumerate(loader(cached, batch_size=None, num_workers=workers)):
            assert_same(block, loading.block(index))
            block.add_(100)
    assert counts(cached) == (12, 6)


@pytest.mark.parametrize(
    ("loader", "method"), [(data.DataLoader, "spawn"), (DataLoader, "forkserver")]
)
def test_a_worker_that_is_not_forked_reads_and_fills_the_cache(loader, method, name):
    parts = [CachedDataset(Mapped(loading.pid, 2), name=each) for each in (None, name)]
    own = [part[0] for part in parts]
    seen = list(loader(parts[0] + parts[1], None, num_workers=1, multiprocessing_context=method))
    assert seen[::2] == own and os.getpid() not in seen[1::2]
    assert [part[1] for part in parts] == seen[1::2]


def test_the_cache_ends_with_the_dataset():
    cached = CachedDataset(Mapped(loading.block, 2))
    assert len(list(data.DataLoader(cached, num_workers=1))) == 2
    domain, name = cached.cache.domain, cached.cache.name
    assert len(domain.find_cache(name)) == 2
    del cached
    assert domain.find_cache(name) is None


def test_a_copy_shares_the_cache_and_a_deep_copy_does_not(name):
    for cached in CachedDataset([1]), CachedDataset([1], name=name):
        assert cached[0] == 1
        shallow, deep = copy.copy(cached), copy.deepcopy(cached)
        shallow.transform, deep.dataset[0] = str, 2
        assert (shallow[0], deep[0], cached[0]) == ("1", 2, 1) and counts(cached) == (2, 1)
        with pytest.raises(AttributeError):
            shallow.dataset = [3]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_pickle_shares_the_cache_or_starts_anew_if_it_has_ended(is_named, name, tmp_path):
    def save():
        cached = CachedDataset(Mapped(loading.pid, 1), None, 1 << 20, name if is_named else None)
        assert cached[0] == pickle.loads(pickle.dumps(cached))[0] and counts(cached) == (1, 1)
        (tmp_path / "pickle").write_bytes(pickle.dumps(cached))

    run(save)
    loaded = pickle.loads((tmp_path / "pickle").read_bytes())
    assert loaded[0] == os.getpid() and loaded.cache.stats().capacity == 1 << 20


def test_a_file_in_the_first_stored_format_loads():
    stored = bytes.fromhex(
        "80049544010000000000008c2074656e736f726c656173652e746f7263682e5f63616368652e646174617365"
        "748c0d436163686564446174617365749329817d288c085f646174617365745d288c01614b02658c09747261"
        "6e73666f726d8c086275696c74696e738c0472657072938c065f73746f72658c1e74656e736f726c65617365"
        "2e746f7263682e5f63616368652e73746f72658c0553746f726593284a000010004e4b0243a0800495950000"
        "00000000008c2274656e736f726c656173652e5f73657269616c697a6174696f6e2e68616e646c6573948c0d"
        "5f66696e645f6368616e6e656c94939468008c0c5f6a6f696e5f646f6d61696e9493948c1a64617461736574"
        "732d393935322d3434643835666563353835369489869452948c056361636865948c19646174617365742d39"
        "3935322d65373837346330643231363294879452942e745275622e"
    )
    loaded = pickle.loads(stored)
    assert (list(loaded), loaded.cache.capacity) == (["'a'", "2"], 1 << 20)


def test_ranks_that_start_together_load_each_sample_once(name):
    barrier, results = FORK.Barrier(4), FORK.SimpleQueue()

    def rank():
        barrier.wait(WAIT_LIMIT)
        cached = CachedDataset(Mapped(lambda _: os.urandom(8), 50), name=name)
        results.put([cached[index] for index in range(50)])
        barrier.wait(WAIT_LIMIT)
        assert counts(cached) == (150, 50)

    for child in [start(rank) for _ in range(4)]:
        finish(child)
    first, *others = (results.get() for _ in range(4))
    assert others == [first] * 3


def test_ranks_do_not_take_turns_at_a_sample_that_a_full_cache_cannot_keep(monkeypatch):
    monkeypatch.setattr(store, "_WAIT_SECONDS", 2 * WAIT_LIMIT)
    both_loading = FORK.Barrier(2)

    def load(index):
        if index == 1:
            both_loading.wait(WAIT_LIMIT / 2)
        return np.zeros(10_000, np.uint8)

    cached = CachedDataset(Mapped(load, 2), capacity=15_000)
    cached[0]
    for child in [start(cached.__getitem__, 1) for _ in range(2)]:
        finish(child)
    assert len(cached.cache) == 1


def test_a_name_in_use_refuses_another_length_or_capacity(name):
    cached = CachedDataset([1, 2], capacity=1 << 20, name=name)
    cached.cache.clear()
    with pytest.raises(ValueError, match=f"{name}.*length 2, but this one has length 3") as kept:
        CachedDataset([1, 2, 3], name=name)
    with pytest.raises(ValueError, match=f"{name}.*capacity"):
        CachedDataset([1, 2], capacity=2 << 20, name=name)
    del cached
    gc.collect()
    assert kept.traceback and CachedDataset([1, 2, 3], name=name)[2] == 3


def test_any_text_is_a_name_of_its_own(name, tmp_path):
    names = [name + end for end in ("a/b", "a b", "\0\n\udc80", "图" * 500, "图" * 501)]
    datasets = [CachedDataset([at], name=each) for at, each in enumerate([*names, tmp_path])]
    assert [each[0] for each in datasets] == [*range(6)]
    assert CachedDataset([None], name=str(tmp_path))[0] == 5
    assert name in datasets[0].cache.domain.name


def test_a_rank_that_stops_or_dies_while_it_loads_wedges_nobody(name, monkeypatch):
    def rank(end):
        CachedDataset(Mapped(lambda _: end(), 2), name=name)[int(end is die)]

    cached = CachedDataset(Mapped(int, 2), name=name)
    finish(start(rank, die), -signal.SIGKILL)
    assert cached[1] == 1

    monkeypatch.setattr(store, "_WAIT_SECONDS", 0.05)
    stopped = start(rank, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    wait_for_stop(stopped)
    assert cached[0] == 0 and len(cached.cache) == 2 and counts(cached) == (0, 4)
    kill(stopped)


@pytest.mark.parametrize("forget", [tensorlease.Cache.clear, lambda cache: cache.remove(0)])
def test_a_reader_that_gave_up_waiting_keeps_no_outdated_sample(name, monkeypatch, forget):
    def rank():
        CachedDataset(Mapped(lambda _: os.kill(os.getpid(), signal.SIGSTOP), 1), name=name)[0]

    def load(_index):
        sample = versions.pop(0)
        if sample == "old":
            forget(cached.cache)
        return sample

    versions = ["old", "new"]
    cached = CachedDataset(Mapped(load, 1), name=name)
    monkeypatch.setattr(store, "_WAIT_SECONDS", 0.05)
    stopped = start(rank)
    wait_for_stop(stopped)
    assert [cached[0], cached[0], cached[0]] == ["old", "new", "new"]
    os.kill(stopped.pid, signal.SIGCONT)
    finish(stopped)
    assert cached[0] == "new"


def test_a_rank_that_stops_while_it_stores_delays_only_one_miss(name, monkeypatch):
    def store_for_ever():
        while True:
            cached.cache.put("busy", 0)

    def is_in_the_way():
        os.kill(rank.pid, signal.SIGSTOP)
        wait_for_stop(rank)
        try:
            cached.cache.put("probe", 0)
        except tensorlease.DeadlineError:
            return True
        os.kill(rank.pid, signal.SIGCONT)
        return False

    monkeypatch.setattr(store, "_WAIT_SECONDS", 0.1)
    length = 20 * WAIT_LIMIT  # A wait for each miss would outlast the deadline.
    cached = CachedDataset(range(length), name=name)
    assert cached[0] == 0
    rank = start(store_for_ever)
    wait_until(is_in_the_way)
    indices = iter(range(length))
    wait_until(lambda: [cached[index] for index in itertools.islice(indices, 100)] == [])
    assert [cached[0], cached[1]] == [0, 1] and 1 not in cached.cache and counts(cached)[0] == 2

    kill(rank)
    cached._store._read_only_until = time.monotonic()
    assert cached[1] == 1 and 1 in cached.cache


def test_a_rank_that_cannot_join_gets_a_cache_of_its_own(name, monkeypatch):
    def rank():
        _cached = CachedDataset([0], name=name)
        os.kill(os.getpid(), signal.SIGSTOP)

    stopped = start(rank)
    wait_for_stop(stopped)
    monkeypatch.setattr(store, "_WAIT_SECONDS", 0.05)
    with pytest.warns(RuntimeWarning, match="gets a cache of its own"):
        cached = CachedDataset([0], name=name)
    assert [cached[0], cached[0]] == [0, 0] and counts(cached) == (1, 1)
    kill(stopped)


def test_another_program_shares_the_name_and_trains_on_when_memory_is_exhausted(name):
    cached = CachedDataset(["from the first program"], name=name)
    script = """
        import sys, torch, tensorlease
        from tensorlease.torch import CachedDataset, DataLoader
        print(CachedDataset([None], name=sys.argv[1])[0])
        torch.multiprocessing.set_start_method("fork")  # The blocks would not fit in the domain.

        blocks = [torch.full((1 << 16,), index) for index in range(80)]
        cached = CachedDataset(blocks, capacity=1 << 40)
        def epoch(workers):
            loader = DataLoader(cached, num_workers=workers)
            assert [int(batch[0, -1]) for batch in loader] == [*range(80)]

        others = [cached.cache.domain.empty(28 << 20, "uint8")]
        epoch(0)
        assert len(cached.cache) < 8 and cached.cache.stats().rejections > 72
        others.clear()
        epoch(0)
        epoch(1)
        tensorlease.Domain().empty(28 << 20, "uint8")  # The cache takes no room from batches.
        assert 40 < len(cached.cache) < 64 and "PIL" not in sys.modules
    """
    assert cached[0] + "\n" == run_script(script, name, TENSORLEASE_CAPACITY="32M")
