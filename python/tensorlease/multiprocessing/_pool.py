# SPDX-License-Identifier: Apache-2.0
"""The standard pool, running on native queues, so that a killed worker leaves no lock held."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import pool
from multiprocessing.context import BaseContext
from queue import SimpleQueue
from typing import Any

from tensorlease._native import _call
from tensorlease.multiprocessing import _results
from tensorlease.multiprocessing._dispatcher import Dispatcher, WorkerList
from tensorlease.multiprocessing._worker import WorkerChannels


class _Notifier:
    """Wakes the thread that tends the workers. It replaces a queue that only ever carries None."""

    def __init__(self) -> None:
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._eventfd).atexit = False

    def fileno(self) -> int:
        return self._eventfd

    # The default keeps the function within reach of a pool's finalizer while Python exits.
    def put(self, _: None, write: Callable[[int, int], None] = os.eventfd_write) -> None:
        write(self._eventfd, 1)

    def empty(self) -> bool:
        """Discards the notifications, so that the pool has none to `get`."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._eventfd)
        return True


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

    It has the methods of the standard pool. A task fails with `ProcessError` if its worker dies, or
    if the task, its result or its exception cannot be unpickled, and the pool goes on. The workers
    exit when the pool's process ends, once they have finished their tasks. A signal handler that
    raises while a job is submitted, or while its result is awaited, loses nothing. With a
    `chunksize` above 1, `imap` returns an iterator that is not a generator.

    Args:
        processes: The number of workers. The default is the number of CPUs.
        initializer: A function that each worker calls when it starts.
        initargs: The arguments of `initializer`.
        maxtasksperchild: How many tasks a worker runs before it is replaced, or None for no limit.
        context: The context whose `Process` class starts the workers.

    Raises:
        ValueError: `processes` or `maxtasksperchild` is less than 1.
        TypeError: `initializer` is not callable.
    """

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
        super().__init__(processes, initializer, initargs, maxtasksperchild, context)

    def _setup_queues(self) -> None:
        self._inqueue = self._outqueue = channels = WorkerChannels()
        dispatcher = Dispatcher(channels)
        self._quick_put, self._quick_get = dispatcher.send_task, dispatcher.receive_result
        self._pool = WorkerList(dispatcher)

    @property
    def _change_notifier(self) -> _Notifier:
        return self._notifier

    @_change_notifier.setter
    def _change_notifier(self, _: object) -> None:
        """Discards the context's queue, which is slower and may have a lock."""
        self._notifier = _Notifier()

    def _get_sentinels(self) -> list[object]:
        """Leaves out the result queue, which has no descriptor to wait on."""
        return [self._notifier]

    @staticmethod
    def _help_stuff_finish(inqueue: WorkerChannels, *_: object) -> None:
        """Wakes the thread that may be waiting to put a task, as the pool terminates."""
        inqueue.tasks.close()
        inqueue.backlog.is_lifted = True

    @classmethod
    def _terminate_pool(cls, *parts: Any) -> None:
        """Hides the jobs. The standard method would refuse a job that a thread has just added."""
        super()._terminate_pool(*parts[:-1], {})  # type: ignore[misc]
