# SPDX-License-Identifier: Apache-2.0
"""The limit on pools of persistent workers that wait for another epoch."""

import operator
import os
import threading
import weakref
from typing import Protocol


class Retirable(Protocol):
    def retire(self) -> None: ...


_limit = 4
# The one that has been idle for longest comes first.
_idle: weakref.WeakKeyDictionary[Retirable, None] = weakref.WeakKeyDictionary()
# Reentrant, because the garbage collector can end an epoch at any point.
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_idle.clear)


def set_max_idle_pools(count: int) -> int:
    """Sets how many loaders may keep persistent workers between epochs. Returns the old limit.

    Beyond it, the loader that has been idle for longest stops its workers until it is used again.
    """
    global _limit
    if operator.index(count) < 0:
        raise ValueError(f"the number of idle pools is {count}, but cannot be negative")
    with _lock:
        previous, _limit = _limit, count
        _retire_surplus()
    return previous


def add(pool: Retirable) -> None:
    with _lock:
        _idle[pool] = None
        _retire_surplus()


def discard(pool: Retirable) -> None:
    """Once this returns, nobody is retiring `pool`, or will."""
    with _lock:
        _idle.pop(pool, None)


def _retire_surplus() -> None:
    while len(pools := list(_idle)) > _limit:
        discard(pools[0])
        pools[0].retire()
