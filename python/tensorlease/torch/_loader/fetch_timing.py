# SPDX-License-Identifier: Apache-2.0
"""Times the dataset and the collation inside torch's fetchers.

Torch's own `fetch` still runs, on the program's own dataset. Only native calls are put around it,
which add no frame to a traceback. Each sample is timed by the steps of torch's loop over the
indices, and the program's code never sees the object that stands for the indices in that loop.
"""

import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils import data

from tensorlease._native import Domain, _FetchTimer, _LoaderRecord
from tensorlease._signals import is_interrupted
from tensorlease._torch import compat, patches
from tensorlease.torch._loader import timing


def _batch_method_of(dataset: object) -> Any:
    """Returns the function of a dataset's `__getitems__`, or None if it has none."""
    method = getattr(dataset, "__getitems__", None)
    return getattr(method, "__func__", method)


def _count_subsets(dataset: Any) -> int | None:
    """Returns how many subsets wrap a dataset, or None if its own code fetches whole batches."""
    count = 0
    while (method := _batch_method_of(dataset)) is not None:
        if method is not data.Subset.__getitems__ or not compat.is_torchs_own(method):
            return None
        dataset, count = dataset.dataset, count + 1
    return count


class _OuterSubset:
    """Stands for a subset of a subset, so that the loop of the innermost one is timed."""

    __getitems__ = data.Subset.__getitems__

    def __init__(self, subset: Any, timer: _FetchTimer) -> None:
        self._subset, self._timer = subset, timer

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_subset"), name)

    @property
    def dataset(self) -> Any:
        inner = self._subset.dataset
        if (count := _count_subsets(inner)) == 1:
            timed = partial(self._timer.call_timed, inner.__getitems__)
            return types.SimpleNamespace(__getitems__=timed)
        return _OuterSubset(inner, self._timer) if count else inner


def _time_fetcher(fetcher: Any, timer: _FetchTimer) -> None:
    is_stream = isinstance(fetcher, compat.IterableDatasetFetcher)
    is_batched, fetch = bool(fetcher.auto_collation), type(fetcher).fetch
    subset_count = None
    if is_batched and compat.is_torchs_own(fetch):
        try:
            subset_count = 0 if is_stream else _count_subsets(fetcher.dataset)
        except Exception:
            # The dataset's `__getattr__` has failed, which is for torch's own look-up to report.
            if is_interrupted():
                raise
    if subset_count is not None and subset_count > 1 and type(fetcher.dataset) is data.Subset:
        fetcher.dataset = _OuterSubset(fetcher.dataset, timer)
    timer.begin_epoch(
        is_stream=is_stream, is_batched=is_batched, times_indices=subset_count in (0, 1)
    )
    fetcher.collate_fn = partial(timer.collate, fetcher.collate_fn)
    # With a cycle, a dropped iterator would close the dataset's generator late.
    fetcher.fetch = partial(timer.fetch, fetch, weakref.ref(fetcher))


def time_in_process(loader: Any, iterator: Any) -> Any:
    """Times the iterator of a loader that has no workers, and returns that iterator."""
    fetcher = getattr(iterator, "_dataset_fetcher", None)
    if isinstance(fetcher, compat.BaseDatasetFetcher) and "fetch" not in vars(fetcher):
        _time_fetcher(fetcher, _FetchTimer(timing.timing_of(loader).open_without_workers(), None))
    return iterator


def time_this_worker(domain: Domain, loader_id: str, worker_id: int) -> _FetchTimer:
    """Times each fetcher that this worker makes for its dataset, and counts what it copies."""
    # The record is gone if the loader has ended while this worker was starting.
    record = _LoaderRecord.find(domain, loader_id) or _LoaderRecord(loader_id, "")
    record.count_copies()
    timer = _FetchTimer(record, worker_id)

    def timing_fetches(init: Callable[..., None]) -> Callable[..., None]:
        def init_and_time(self: Any, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            # The dataset may run a loader of its own, over another dataset.
            if (worker := data.get_worker_info()) is not None and worker.dataset is self.dataset:
                _time_fetcher(self, timer)

        return init_and_time

    # A worker that another loader's worker has forked must not use that worker's timer.
    patches.FETCHER_INIT.revert()
    patches.FETCHER_INIT.wrap(timing_fetches)
    return timer
