# SPDX-License-Identifier: Apache-2.0
"""The standard pool, on native queues, so that a killed worker leaves no lock held."""

import functools
import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import pool
from multiprocessing.context import BaseContext
from queue import SimpleQueue
from typing import Any

from tensorlease._errors import ClosedError
from tensorlease._native import _call
from tensorlease.multiprocessing import _results
from tensorlease.multiprocessing._queues import Queue

# Like a full pipe, this keeps `imap` from running far ahead of the workers.
_WAITING_TASKS = 64


class _Tasks(Queue):
    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        try:
            super().put(obj, block, timeout)
        except ClosedError as error:
            raise BrokenPipeError("the pool is terminated") from error


class _Draft:
    """Stands for a pool while a standard method makes a job, so that no thread sees the job yet."""

    def __init__(self, real: "Pool") -> None:
        self._real = real
        self._cache: dict[int, Any] = {}
        self._taskqueue: SimpleQueue[object] = SimpleQueue()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _submitting_at_once(standard: Callable[..., Any]) -> Any:
    """If a signal handler raises inside the method, the pool has no trace of the job."""

    @functools.wraps(standard)
    def submit(self: "Pool", /, *args: Any, **kwargs: Any) -> Any:
        draft = _Draft(self)
        result = standard(draft, *args, **kwargs)
        if not draft._cache:  # a map over nothing
            return result
        (job,) = draft._cache.values()
        result = _results.make_interruptible(job, result)
        job._pool, job._cache = self, self._cache
        tasks = draft._taskqueue.get()
        self._cache[job._job] = job
        _call[self._taskqueue.put, tasks]
        return result

    return submit


class Pool(pool.Pool):
    """`multiprocessing.pool.Pool`."""

    _change_notifier: Any
    _cache: dict[int, Any]
    _taskqueue: SimpleQueue[object]

    apply_async = _submitting_at_once(pool.Pool.apply_async)
    imap = _submitting_at_once(pool.Pool.imap)
    imap_unordered = _submitting_at_once(pool.Pool.imap_unordered)
    _map_async = _submitting_at_once(pool.Pool._map_async)  # type: ignore[attr-defined]

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: BaseContext | None = None,
    ) -> None:
        # The pool's threads wake one another through a queue of the context, which must be a pipe.
        standard = multiprocessing.get_context(context.get_start_method() if context else None)
        super().__init__(processes, initializer, initargs, maxtasksperchild, standard)

    def _setup_queues(self) -> None:
        self._inqueue = _Tasks(_WAITING_TASKS)
        self._outqueue = Queue()
        self._quick_put = self._inqueue.put
        self._quick_get = self._outqueue.get

    def _get_sentinels(self) -> list[object]:
        return [self._change_notifier._reader]

    @staticmethod
    def _help_stuff_finish(inqueue: _Tasks, *_: object) -> None:
        inqueue._open().close()
