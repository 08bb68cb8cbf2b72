# SPDX-License-Identifier: Apache-2.0
"""The shortcuts for small batches give what torch gives, and yield to a program's own hooks."""

import collections
import itertools

import loading
import pytest
import torch
from torch.utils import data

from tensorlease._torch import compat
from tensorlease.torch import DataLoader

pytestmark = [loading.more_workers_than_cores, pytest.mark.filterwarnings("ignore::UserWarning")]

Pair = collections.namedtuple("Pair", "a b")


def samples():
    row, grid, waves = torch.tensor([1.0, 2.0]), torch.arange(4.0).view(2, 2), torch.tensor([1j, 2])
    values = row, grid[1], grid[:, 0], grid, grid.T, row[0], row[:0], row.double(), 3
    values += waves, waves.conj(), waves.conj().imag[:1], row[:1], torch._neg_view(row)
    return [
        *({"a": row, "b": value} for value in values),
        *({"b": row, "a": -row}, {"a": row}, {"a": row, "b": row, 3: row}, {}),
        *((row, row), (row, grid[1]), (row, 3), (row,), (), [row, row], Pair(row, row)),
        collections.OrderedDict(a=row, b=row),
    ]


def describe(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.shape, batch.is_contiguous(), batch.tolist()
    if isinstance(batch, dict):
        return type(batch), [(key, describe(value)) for key, value in batch.items()]
    return type(batch), [*map(describe, batch)]


def test_every_pair_of_containers_gives_the_batch_or_the_error_of_no_workers():
    dataset = samples()
    pairs = list(itertools.product(range(len(dataset)), repeat=2))

    def outcomes(workers):
        batches = iter(DataLoader(dataset, batch_sampler=pairs, num_workers=workers))
        for pair in pairs:
            try:
                yield pair, describe(next(batches))
            except Exception as error:
                yield pair, type(error)

    assert dict(outcomes(1)) == dict(outcomes(0))


@pytest.mark.parametrize("kind", [dict, torch.Tensor])
@pytest.mark.parametrize("is_in_worker", [False, True])
@pytest.mark.usefixtures("forking")
def test_a_registered_collate_function_is_used(kind, is_in_worker, monkeypatch):
    def register(_worker_id=None):
        monkeypatch.setitem(compat.collate_fn_map, kind, lambda batch, collate_fn_map: "mine")

    if not is_in_worker:
        register()
    init = register if is_in_worker else None
    (batch,) = DataLoader([{"a": torch.ones(2)}], num_workers=1, worker_init_fn=init)
    assert batch == ("mine" if kind is dict else {"a": "mine"})


def test_a_profiler_sees_each_next():
    batches = iter(DataLoader(range(3), num_workers=1))
    next(batches)
    with torch.autograd.profiler.profile() as profile:
        next(batches), next(batches)
    assert sum("enumerate(DataLoader)" in event.name for event in profile.function_events) == 2


def test_a_replaced_next_of_torchs_iterator_is_called(monkeypatch):
    stock = compat.BaseDataLoaderIter.__next__
    monkeypatch.setattr(compat.BaseDataLoaderIter, "__next__", lambda self: stock(self) + 1)
    assert list(DataLoader(range(2), num_workers=1)) == [1, 2]


class Stream(data.IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter(range(2))


def test_a_stream_that_is_longer_than_it_said_still_warns():
    loader = DataLoader(Stream(), num_workers=1)
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="was reported to be 1"):
        assert list(loader) == [0, 1]
