# SPDX-License-Identifier: Apache-2.0
"""The standard pool, running on native queues, so that a killed worker leaves no lock held."""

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

# Like a full pipe, this limit keeps `imap` from running far ahead of the workers.
_MAX_QUEUED_TASKS = 64


class _TaskQueue(Queue):
    """The task queue. Once the pool is terminated, `put` fails as it would on a closed pipe."""

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        try:
            super().put(obj, block, timeout)
        except ClosedError as error:
            raise BrokenPipeError("the pool is terminated") from error


class _StagingPool:
    """Replaces a pool while a standard method makes a job, so that no thread sees the job yet."""

    def __init__(self, real: "Pool") -> None:
        self._real = real
        self._cache: dict[int, Any] = {}
        self._taskqueue: SimpleQueue[object] = SimpleQueue()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _submitting_atomically(standard: Callable[..., Any]) -> Any:
    """Wraps a method so that a signal handler that raises in it leaves no trace of the job."""

    @functools.wraps(standard)
    def submit(self: "Pool", /, *args: Any, **kwargs: Any) -> Any:
        staging = _StagingPool(self)
        result = standard(staging, *args, **kwargs)
        if not staging._cache:  # A map over an empty iterable makes no job.
            return result
        (job,) = staging._cache.values()
        result = _results.make_interruptible(job, result)
        job._pool, job._cache = self, self._cache
        tasks = staging._taskqueue.get()
        self._cache[job._job] = job
        _call[self._taskqueue.put, tasks]
        return result

    return submit


class Pool(pool.Pool):
    """A `multiprocessing.pool.Pool` whose arguments and results share tensors in place.

    It has the methods of the standard pool. A worker that is killed while idle is replaced. A task
    whose worker is killed while running it never finishes, as in the standard pool. A signal
    handler that raises while a job is submitted, or while its result is awaited, loses nothing.
    With a `chunksize` above 1, `imap` returns an iterator that is not a generator.

    Args:
        processes: The number of workers. The default is the number of CPUs.
        initializer: A function that each worker calls when it starts.
        initargs: The arguments of `initializer`.
        maxtasksperchild: How many tasks a worker runs before it is replaced, or None for no limit.
        context: A context, of which only the start method is used.

    Raises:
        ValueError: `processes` or `maxtasksperchild` is less than 1.
        TypeError: `initializer` is not callable.
    """

    _change_notifier: Any
    _cache: dict[int, Any]
    _taskqueue: SimpleQueue[object]

    apply_async = _submitting_atomically(pool.Pool.apply_async)
    imap = _submitting_atomically(pool.Pool.imap)
    imap_unordered = _submitting_atomically(pool.Pool.imap_unordered)
    _map_async = _submitting_atomically(pool.Pool._map_async)  # type: ignore[attr-defined]

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: BaseContext | None = None,
    ) -> None:
        # The pool's threads wake one another through a queue of the context, which needs a pipe.
        standard = multiprocessing.get_context(context.get_start_method() if context else None)
        super().__init__(processes, initializer, initargs, maxtasksperchild, standard)

    def _setup_queues(self) -> None:
        self._inqueue = _TaskQueue(_MAX_QUEUED_TASKS)
        self._outqueue = Queue()
        self._quick_put = self._inqueue.put
        self._quick_get = self._outqueue.get

    def _get_sentinels(self) -> list[object]:
        """Leaves out the result queue, which has no descriptor to wait on."""
        return [self._change_notifier._reader]

    @staticmethod
    def _help_stuff_finish(inqueue: _TaskQueue, *_: object) -> None:
        """Wakes the thread that may be waiting to put a task, as the pool terminates."""
        inqueue._open().close()
