# SPDX-License-Identifier: Apache-2.0
"""A pool's results, for a caller whose signal handlers may raise.

The standard ones share a lock with the pool's threads, which such a handler can leave held, and
lose the result that they are handing over.
"""

import collections
import contextlib
import math
import threading
import time
from multiprocessing import TimeoutError, pool
from queue import Empty, SimpleQueue
from typing import Any, Self

from tensorlease._native import _call
from tensorlease._threads import Latch

# A wake-up reaches only one of the threads that share an iterator. The others look this often.
_SECONDS_BETWEEN_LOOKS = 0.1


class _Arrivals:
    """Replaces an iterator's condition. Only the pool's threads take its lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if self._wakeups.empty():
            self._wakeups.put(None)

    def notify(self) -> None:
        """The wake-up comes as the lock is released, when the iterator's counts are up to date."""

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            self._wakeups.get(True, timeout)


class _Ordered(pool.IMapIterator):  # type: ignore[type-arg]
    _cond: _Arrivals
    _items: collections.deque[tuple[bool, Any]]
    _index: int
    _length: int | None

    def next(self, timeout: float | None = None) -> Any:
        success, value = self._take(timeout)
        if success:
            return value
        raise value

    __next__ = next

    def _take(self, timeout: float | None) -> tuple[bool, Any]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            is_complete = self._index == self._length
            try:
                outcome: tuple[bool, Any] = _call[self._items.popleft]
                return outcome
            except IndexError:
                pass
            if is_complete:
                self._pool = None
                raise StopIteration
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._cond.wait(min(left, _SECONDS_BETWEEN_LOOKS))


class _Unordered(_Ordered, pool.IMapUnorderedIterator):  # type: ignore[type-arg]
    pass


class _Unchunked:
    """Replaces a generator over chunks, which any exception would end."""

    def __init__(self, chunks: _Ordered) -> None:
        self._chunks: _Ordered | None = chunks
        self._items: collections.deque[Any] = collections.deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._items:
            if self._chunks is None:
                raise StopIteration
            success, value = self._chunks._take(None)
            if not success:
                # A task's error ends the iteration, as it ends the generator.
                self._chunks = None
                raise value
            self._items += value
        return _call[self._items.popleft]

    def close(self) -> None:
        self._chunks = None
        self._items.clear()


def make_interruptible(job: Any, result: object) -> Any:
    """Changes a job that no thread has seen. Returns `result`, or what to hand out instead."""
    if isinstance(job, pool.ApplyResult):
        job._event = Latch()  # type: ignore[attr-defined]
        return result
    job.__class__ = _Unordered if isinstance(job, pool.IMapUnorderedIterator) else _Ordered
    job._cond = _Arrivals()
    return job if result is job else _Unchunked(job)
