# SPDX-License-Identifier: Apache-2.0
"""The loader, and the switch that makes torch's own behave like it."""

import operator
from typing import Any, TypeVar

from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tensorlease.torch._loader.iterator import WorkerIterator

_T_co = TypeVar("_T_co", covariant=True)

_stock_get_iterator = data.DataLoader._get_iterator
_stock_iter = data.DataLoader.__iter__


def _get_iterator(self: data.DataLoader[Any]) -> _BaseDataLoaderIter:
    if self.num_workers == 0:
        return _stock_get_iterator(self)
    self.check_worker_number_rationality()
    return WorkerIterator(self, self.restart_workers if isinstance(self, DataLoader) else 0)


def _iter(self: data.DataLoader[Any]) -> _BaseDataLoaderIter:
    iterator = _stock_iter(self)
    if self.persistent_workers and isinstance(iterator, WorkerIterator):
        return iterator.epoch()
    return iterator


class DataLoader(data.DataLoader[_T_co]):
    """`torch.utils.data.DataLoader`, with the same arguments, batches and random numbers.

    `restart_workers` is how many dead workers it may replace in one epoch. That needs a map-style
    dataset, whose lost batches can be fetched again.
    """

    def __init__(
        self, dataset: data.Dataset[_T_co], *args: Any, restart_workers: int = 0, **kwargs: Any
    ) -> None:
        if operator.index(restart_workers) < 0:
            raise ValueError(f"restart_workers is {restart_workers}, but cannot be negative")
        if restart_workers and isinstance(dataset, data.IterableDataset):
            raise ValueError(
                "restart_workers needs a map-style dataset: a new worker cannot find the place "
                "that a dead one had reached in an IterableDataset"
            )
        super().__init__(dataset, *args, **kwargs)
        self.restart_workers = restart_workers

    _get_iterator = _get_iterator
    __iter__ = _iter


def install() -> None:
    """From now on, every `torch.utils.data.DataLoader` starts its workers as `DataLoader` does."""
    data.DataLoader._get_iterator = _get_iterator  # type: ignore[method-assign]
    data.DataLoader.__iter__ = _iter  # type: ignore[method-assign]


def uninstall() -> None:
    """Undoes `install`. A loader that has started its workers keeps them."""
    if data.DataLoader._get_iterator is _get_iterator:
        data.DataLoader._get_iterator = _stock_get_iterator  # type: ignore[method-assign]
        data.DataLoader.__iter__ = _stock_iter  # type: ignore[method-assign]
