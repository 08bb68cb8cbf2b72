# SPDX-License-Identifier: Apache-2.0
"""Decides which loaders keep their persistent workers between epochs.

A loader's pool is idle from the end of one epoch until the start of the next. Retiring an idle pool
stops its workers and saves their random states, from which the next epoch's workers continue.

By default a pool is retired only if its loader seems to have been replaced. The successors of an
idle pool are the loaders that were built after it went idle, have started persistent workers, and
still exist. Loaders that were built together and are used in turn are not each other's successors.
"""

import dataclasses
import operator
import os
import time
import weakref
from typing import Any

from tensorlease._signals import signal_safe
from tensorlease._torch import compat

# A pool is retired once it has this many successors.
_SUCCESSORS = 16
# A pool that has served one epoch only is retired once this many successors are of its own kind.
_SUCCESSORS_OF_ONE_KIND = 3
_BUILT_AT = "_tensorlease_built_at"


class _DefaultLimit(int):
    """The limit that selects the default rule. It has a type so that a program can restore it."""


@dataclasses.dataclass
class PoolUse:
    """What the default rule knows about one loader with persistent workers."""

    built_at: int
    kind: tuple[object, ...]
    """A loop that builds the same loader again and again gives each the same kind."""
    epoch_count: int = 0
    was_needed_again: bool = False
    """Whether the loader was used after its pool had been retired."""


_limit: int = _DefaultLimit(4)
# The keys of both tables are `WorkerIterator`s.
_uses: weakref.WeakKeyDictionary[Any, PoolUse] = weakref.WeakKeyDictionary()
# The time at which each idle pool went idle. The pool that has been idle for longest comes first.
_idle: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
# The lock is reentrant, because the garbage collector can end an epoch at any point.
_lock = compat.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)
os.register_at_fork(after_in_child=_idle.clear)


def set_max_idle_pools(count: int) -> int:
    """Sets how many loaders may keep their persistent workers between epochs.

    A loader is idle from the end of an epoch, or a `break`, until its next epoch. When more than
    `count` loaders are idle, the loader that has been idle for longest stops its workers. It starts
    new workers when it is used again, with a `RuntimeWarning` the first time. They run
    `worker_init_fn` and then take over the global random states of `random`, torch and numpy. Any
    other state of the old workers is lost.

    Until this is called, any number of loaders may be idle, and a loader stops its workers only
    when newer loaders seem to have replaced it.

    Args:
        count: The new limit for this process, which applies at once.

    Returns:
        The previous limit. The first call returns an object that equals 4, and passing that same
        object restores the default.

    Raises:
        ValueError: `count` is negative.
    """
    global _limit
    if operator.index(count) < 0:
        raise ValueError(f"the number of idle pools is {count}, but cannot be negative")
    with signal_safe(_lock):
        previous, _limit = _limit, count
        _retire_surplus()
    return previous


def note_built(loader: object) -> None:
    """Records that a loader has just been built. A loader with no such record succeeds no other."""
    vars(loader)[_BUILT_AT] = time.monotonic_ns()


def _describe(sampler: object) -> tuple[object, ...]:
    """Returns what tells apart the samplers of one dataset, such as those of its folds."""
    values = vars(sampler).values() if hasattr(sampler, "__dict__") else [sampler]
    return type(sampler), *(each if type(each) in (int, range) else id(each) for each in values)


def register(iterator: object, loader: Any) -> PoolUse:
    """Records that a loader starts persistent workers, and retires the pools that it replaces."""
    kind = id(loader.dataset), loader.batch_size, _describe(loader.sampler)
    use = PoolUse(vars(loader).get(_BUILT_AT, 0), kind)
    with signal_safe(_lock):
        _uses[iterator] = use
        if type(_limit) is _DefaultLimit:
            _retire_replaced()
    return use


def _retire_replaced() -> None:
    # On Python 3.13 and 3.14, the caller's `with` would not cover this loop's jump back, where a
    # signal handler may raise.
    for other, idle_since in list(_idle.items()):
        if _is_replaced(_uses[other], idle_since):
            _retire(other)


def add(iterator: object) -> None:
    """Marks a registered iterator's pool as idle, and retires the pools that exceed the limit."""
    with signal_safe(_lock):
        _idle.setdefault(iterator, time.monotonic_ns())
        _retire_surplus()


def discard(iterator: object) -> None:
    """Marks an iterator's pool as in use. Once this returns, no thread is retiring the pool."""
    with signal_safe(_lock):
        _idle.pop(iterator, None)


def _is_replaced(use: PoolUse, idle_since: int) -> bool:
    if use.was_needed_again:
        return False
    kinds = [other.kind for other in list(_uses.values()) if other.built_at > idle_since]
    is_rebuilt = use.epoch_count <= 1 and kinds.count(use.kind) >= _SUCCESSORS_OF_ONE_KIND
    return is_rebuilt or len(kinds) >= _SUCCESSORS


def _retire_surplus() -> None:
    while type(_limit) is not _DefaultLimit and len(iterators := list(_idle)) > _limit:
        _retire(iterators[0])


def _retire(iterator: Any) -> None:
    discard(iterator)
    iterator.retire()
