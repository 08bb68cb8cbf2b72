# SPDX-License-Identifier: Apache-2.0
"""The public loader class, and `install`, which gives torch's own class the same workers."""

import operator
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils import data

from tensorlease import _fallbacks, _native
from tensorlease._torch import child_processes, compat, drop_ins, patches
from tensorlease.torch._loader import idle_pools, timing, uncovered

_T_co = TypeVar("_T_co", covariant=True)

IS_ACTIVE = drop_ins.activate(drop_ins.LOADER)
"""If this is False, the class has torch's own workers, and `install` does nothing."""

# How many iterators of any class that derives from torch's have been made under `install`.
_iterator_count = 0

if IS_ACTIVE:
    from tensorlease.torch._loader.fetch_timing import time_in_process
    from tensorlease.torch._loader.iterator import PoolIterator, WorkerIterator

    _stock_get_iterator = data.DataLoader._get_iterator
    _stock_iter = data.DataLoader.__iter__
    # `uninstall` restores these same two methods, whatever else has replaced them before `install`.
    patches.LOADER_GET_ITERATOR.save_original()
    patches.LOADER_ITER.save_original()


def _noting_built(init: Callable[..., None]) -> Callable[..., None]:
    def init_and_note(self: data.DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        idle_pools.note_built(self)
        uncovered.check_built(self)

    return init_and_note


def _noting_iterator(init: Callable[..., None]) -> Callable[..., None]:
    def note_and_init(self: object, loader: Any, *args: Any, **kwargs: Any) -> None:
        global _iterator_count
        _iterator_count += 1
        if loader.num_workers and not isinstance(self, PoolIterator):
            uncovered.report(loader)
        init(self, loader, *args, **kwargs)

    return note_and_init


def _covering_stateful(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def get_iterator(self: Any) -> Any:
        if self.num_workers == 0:
            return time_in_process(self, stock(self))
        if why := drop_ins.describe_torchdata_misfits():
            uncovered.report(self, why)
            return stock(self)
        from tensorlease.torch._loader.stateful import StatefulIterator

        self.check_worker_number_rationality()
        iterator = StatefulIterator(self, self.next_iter_state)
        self.next_iter_state = None
        return iterator

    return get_iterator


def _cover_if_stateful(kind: type) -> None:
    is_stateful = f"{kind.__module__}:{kind.__qualname__}" == compat.STATEFUL_LOADER
    if is_stateful and "_get_iterator" in vars(kind):
        patches.STATEFUL_GET_ITERATOR.new_owner = kind
        patches.STATEFUL_GET_ITERATOR.wrap(_covering_stateful)


def _init_subclass(kind: type, /, **kwargs: Any) -> None:
    super(data.DataLoader, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
    _cover_if_stateful(kind)


def _get_iterator(self: data.DataLoader[Any]) -> Any:
    if self.num_workers == 0:
        return time_in_process(self, _stock_get_iterator(self))
    self.check_worker_number_rationality()
    return WorkerIterator(self, self.restart_workers if isinstance(self, DataLoader) else 0)


def _iter(self: data.DataLoader[Any]) -> Any:
    """Starts an epoch, and returns an iterator over its batches."""
    # Torch's own calls come first, and would abort an exit under a daemon thread.
    _native._park_this_thread_at_exit()
    count, is_new = _iterator_count, getattr(self, "_iterator", None) is None
    iterator = _stock_iter(self)
    if self.num_workers and is_new and count == _iterator_count and is_installed():
        uncovered.check_foreign(self, iterator)
    if self.persistent_workers and isinstance(iterator, WorkerIterator):
        return iterator.current_epoch()
    return iterator


class DataLoader(data.DataLoader[_T_co]):
    """A `torch.utils.data.DataLoader` whose workers collate into recycled shared memory.

    For the same arguments and seed, it gives the same batches and random numbers as torch's loader.
    Batches live in the default domain. A batch stays valid and writable for as long as it is kept,
    and its memory is reused once it is dropped. With `pin_memory=True` on an NVIDIA GPU, a batch is
    pinned where it lies. The kernel kills the workers if the main process dies.

    Taking a batch from the iterator can raise:

    - the error of the dataset or of `collate_fn`, an error in pickling the batch, or
      `tensorlease.OutOfMemoryError`. Iteration can go on after these errors.
    - `RuntimeError`, if a worker has died or a batch cannot be unpickled. That ends the epoch, and
      the next epoch has new workers.
    - the exception of a signal handler. The next call then gives the batch that was due. If the
      handler raised inside a custom sampler, the next call may raise `RuntimeError` instead.

    Args:
        dataset: The dataset, as for torch's loader.
        *args, **kwargs: The other arguments of torch's loader.
        restart_workers: How many dead workers the loader may replace in each epoch, with a
            `RuntimeWarning` for each. Every batch still comes once, in order. A new worker runs
            `worker_init_fn` and then gets seeds of its own.

    Raises:
        ValueError: `restart_workers` is negative, or is given with an `IterableDataset`.
    """

    restart_workers = 0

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
        # Programs rebuild torch's loader from the attributes of another, so the default stays out.
        if restart_workers:
            self.restart_workers = restart_workers
        idle_pools.note_built(self)

    def stats(self) -> timing.LoaderStats:
        """Returns where this loader's time has gone, and which part of the work is its bottleneck.

        It may be called at any time and from any thread. After `install`, torch's own loaders have
        this method too. If the loader has given way to torch's, nothing is measured, so this gives
        a `RuntimeWarning` and returns zeros.
        """
        if not IS_ACTIVE:
            text = f"this loader measures nothing, since {_fallbacks.reasons[drop_ins.LOADER]}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return timing.timing_of(self).read()

    if IS_ACTIVE:
        _get_iterator = _get_iterator
        __iter__ = _iter


def install() -> None:
    """Makes every `torch.utils.data.DataLoader` start workers as ours does.

    Use it for loaders that a framework builds, as Hugging Face's `Trainer` and Accelerate do. It
    also applies to loaders that exist already, when they next start workers, and to torchdata's
    `StatefulDataLoader`, whenever that is imported. Any other subclass with workers and an iterator
    of its own is left as it is, with one `RuntimeWarning`. A second call changes nothing.

    The call applies to this process, to the processes that it then starts with `multiprocessing`
    under any start method, and to their descendants.
    """
    if IS_ACTIVE:
        patches.LOADER_GET_ITERATOR.apply(_get_iterator)
        patches.LOADER_ITER.apply(_iter)
        patches.LOADER_STATS.apply(DataLoader.stats)
        patches.LOADER_INIT.wrap(_noting_built)
        patches.ITERATOR_INIT.wrap(_noting_iterator)
        patches.LOADER_INIT_SUBCLASS.apply(classmethod(_init_subclass))
        for kind in data.DataLoader.__subclasses__():
            _cover_if_stateful(kind)
        child_processes.pass_on(f"{__name__}:install", imports_it=True)


def uninstall() -> None:
    """Undoes `install` in this process, and for the processes that it starts from then on.

    A loader that has started its workers keeps them.
    """
    if is_installed():
        patches.LOADER_GET_ITERATOR.revert()
        patches.LOADER_ITER.revert()
        patches.LOADER_STATS.revert()
        patches.LOADER_INIT.revert()
        patches.ITERATOR_INIT.revert()
        patches.LOADER_INIT_SUBCLASS.revert()
        patches.STATEFUL_GET_ITERATOR.revert()
    if IS_ACTIVE and child_processes.has_call():
        # A spawned child imports the main module again, which may call `install` as it is imported.
        child_processes.pass_on(f"{__name__}:uninstall", imports_it=False)


def is_installed() -> bool:
    return IS_ACTIVE and data.DataLoader._get_iterator is _get_iterator
