# SPDX-License-Identifier: Apache-2.0
"""The limit on how many loaders keep their persistent workers between epochs.

A loader's pool is idle from the end of one epoch until the start of the next. Retiring an idle pool
stops its workers and saves their random states, from which the next epoch's workers continue.
"""

import operator
import os
import weakref
from typing import Any

from tensorlease._torch import compat

_limit = 4
# The `WorkerIterator`s whose pools are idle. The pool that has been idle for longest comes first.
_idle: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
# The lock is reentrant, because the garbage collector can end an epoch at any point.
_lock = compat.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)
os.register_at_fork(after_in_child=_idle.clear)


def set_max_idle_pools(count: int) -> int:
    """Sets how many loaders may keep their persistent workers between epochs.

    A loader is idle from the end of an epoch, or a `break`, until its next epoch. When more than
    `count` loaders are idle, the loader that has been idle for longest stops its workers. It starts
    new workers when it is used again. They run `worker_init_fn` and then take over the global
    random states of `random`, torch and numpy. Any other state of the old workers is lost.

    Args:
        count: The new limit for this process, which applies at once. The limit starts at 4.

    Returns:
        The previous limit.

    Raises:
        ValueError: `count` is negative.
    """
    global _limit
    if operator.index(count) < 0:
        raise ValueError(f"the number of idle pools is {count}, but cannot be negative")
    with _lock:
        previous, _limit = _limit, count
        _retire_surplus()
    return previous


def add(iterator: object) -> None:
    """Marks an iterator's pool as idle, and retires the pools that exceed the limit."""
    with _lock:
        _idle[iterator] = None
        _retire_surplus()


def discard(iterator: object) -> None:
    """Marks an iterator's pool as in use. Once this returns, no thread is retiring the pool."""
    with _lock:
        _idle.pop(iterator, None)


def _retire_surplus() -> None:
    while len(iterators := list(_idle)) > _limit:
        discard(iterators[0])
        iterators[0].retire()
