# SPDX-License-Identifier: Apache-2.0
"""Presents a pool to torch's iterator as the multiprocessing context that it builds workers with.

The iterator asks for a result queue and an event, and then for an index queue and a process for
each worker. It gets stand-ins, and the pool keeps the real things.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tensorlease.torch._loader.journal import Journal
from tensorlease.torch._loader.pool import LINK, Pool, Worker


class _Queue:
    def __init__(self, pool: Pool, journal: Journal) -> None:
        self._pool, self._journal = pool, journal
        self._worker_id = len(pool.workers)

    def put(self, task: object) -> None:
        self._journal.once(self._send, task)

    def _send(self, task: object) -> None:
        self._pool.send(self._pool.workers[self._worker_id], task)

    def cancel_join_thread(self) -> None:
        """There is no such thread."""


class _Event:
    def is_set(self) -> bool:
        """Torch asks only when an iterable dataset has run out in one worker."""
        return False


class _Process:
    def __init__(self, pool: Pool, worker: Worker) -> None:
        self._pool = pool
        self._worker = worker

    def start(self) -> None:
        self._pool.start(self._worker)

    def is_alive(self) -> bool:
        return self._worker.is_alive()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker.process, name)


class LoaderWithPool:
    """A loader as it is, except that it is its own multiprocessing context."""

    def __init__(self, loader: object, pool: Pool, journal: Journal) -> None:
        self._loader = loader
        self._pool, self._journal = pool, journal

    def __getattr__(self, name: str) -> Any:
        return self if name == "multiprocessing_context" else getattr(self._loader, name)

    def Queue(self) -> _Queue:  # noqa: N802
        return _Queue(self._pool, self._journal)

    def Event(self) -> _Event:  # noqa: N802
        return _Event()

    def Process(self, target: Callable[..., None], args: Iterable[Any]) -> _Process:  # noqa: N802
        args = (LINK if type(argument) in (_Queue, _Event) else argument for argument in args)
        worker = Worker(len(self._pool.workers), target, args)
        self._pool.workers.append(worker)
        return _Process(self._pool, worker)
