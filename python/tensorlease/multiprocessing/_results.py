# SPDX-License-Identifier: Apache-2.0
"""A pool's result objects, made safe for a caller whose signal handlers may raise.

The standard result objects share a lock with the pool's threads. A handler that raises can leave
that lock held, or lose the result that is being returned.
"""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from multiprocessing import TimeoutError, pool
from queue import Empty, SimpleQueue
from typing import Any, Self

from tensorlease._native import _call
from tensorlease._threads import Latch
from tensorlease._torch import compat

# A wake-up reaches only one of the threads that share an iterator. The others poll this often.
_POLL_SECONDS = 0.1


class _ResultCondition:
    """Replaces an iterator's condition variable. Only the pool's threads take its lock."""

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
        """Does nothing. Releasing the lock wakes a waiter, once the counts are up to date."""

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(Empty):
            self._wakeups.get(True, timeout)


class _Ordered(compat.IMapIterator):  # type: ignore[misc]
    """The iterator of `imap`, which takes its results without the lock."""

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
            self._cond.wait(min(left, _POLL_SECONDS))


class _Unordered(_Ordered, pool.IMapUnorderedIterator):  # type: ignore[type-arg]
    """The iterator of `imap_unordered`, which takes its results without the lock."""


class _Unchunked:
    """Yields the items of chunks. It replaces a generator, which any exception would end."""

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
                # A task's error ends the iteration, as it would end the generator.
                self._chunks = None
                raise value
            self._items += value
        return _call[self._items.popleft]

    def close(self) -> None:
        self._chunks = None
        self._items.clear()


def _call_and_report(callback: Callable[[Any], object], value: object) -> None:
    """Reports a callback's exception, which would otherwise end the thread that takes results."""
    try:
        callback(value)
    except Exception as error:
        failure = type(error), error, error.__traceback__, threading.current_thread()
        threading.excepthook(threading.ExceptHookArgs(failure))


def make_interruptible(job: Any, result: object) -> Any:
    """Converts a job that no thread has seen yet. Returns `result`, or its replacement."""
    if isinstance(job, pool.ApplyResult):
        job._event = Latch()  # type: ignore[attr-defined]
        for name in "_callback", "_error_callback":
            if callback := getattr(job, name):
                setattr(job, name, functools.partial(_call_and_report, callback))
        return result
    job.__class__ = _Unordered if isinstance(job, pool.IMapUnorderedIterator) else _Ordered
    job._cond = _ResultCondition()
    return job if result is job else _Unchunked(job)
