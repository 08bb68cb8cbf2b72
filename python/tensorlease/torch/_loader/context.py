# SPDX-License-Identifier: Apache-2.0
"""Presents a `WorkerPool` to torch's iterator as the multiprocessing context that makes workers.

The iterator asks for a result queue and an event, and then for an index queue and a process for
each worker. The iterator gets proxies, and the pool keeps the real queues and processes.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tensorlease.torch._loader import stateful_worker
from tensorlease.torch._loader.pool import ENDPOINT_PLACEHOLDER, WorkerHandle, WorkerPool
from tensorlease.torch._loader.replay import EffectRecorder


class _QueueProxy:
    """The index queue of the next worker that is made. It also serves as the shutdown event."""

    def __init__(self, pool: WorkerPool, recorder: EffectRecorder) -> None:
        self._pool, self._recorder = pool, recorder
        self._worker_id = len(pool.workers)

    def put(self, task: object) -> None:
        self._recorder.once(self._send, task)

    def _send(self, task: object) -> None:
        self._pool.send(self._pool.workers[self._worker_id], task)

    def cancel_join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""

    def close(self) -> None:
        """Does nothing, as the pool closes the real queue."""

    def is_set(self) -> bool:
        """Torch asks only when an iterable dataset is exhausted in one worker."""
        return False


class _ResultQueueProxy(_QueueProxy):
    """Torch's iterator only stores this queue. Programs read its length to find a slow loader."""

    def qsize(self) -> int:
        return self._pool.count_results()

    def empty(self) -> bool:
        return self.qsize() == 0


_QUEUE_TYPES = (_QueueProxy, _ResultQueueProxy)


class _ProcessProxy:
    """Stands for a worker's process while torch's iterator is being constructed."""

    def __init__(self, pool: WorkerPool, worker: WorkerHandle) -> None:
        self._pool, self._worker = pool, worker

    def start(self) -> None:
        self._pool.start(self._worker)

    @property
    def pid(self) -> int:
        return self._worker.pid


class LoaderProxy:
    """Forwards to a loader, except that the proxy itself is the `multiprocessing_context`."""

    def __init__(self, loader: object, pool: WorkerPool, recorder: EffectRecorder) -> None:
        self._loader, self._pool, self._recorder = loader, pool, recorder
        self._has_result_queue = False

    def __getattr__(self, name: str) -> Any:
        return self if name == "multiprocessing_context" else getattr(self._loader, name)

    def Queue(self) -> _QueueProxy:  # noqa: N802
        kind = _QueueProxy if self._has_result_queue else _ResultQueueProxy
        self._has_result_queue = True
        return kind(self._pool, self._recorder)

    Event = Queue

    def Process(self, target: Callable[..., None], args: Iterable[Any]) -> _ProcessProxy:  # noqa: N802
        args = (ENDPOINT_PLACEHOLDER if type(arg) in _QUEUE_TYPES else arg for arg in args)
        worker = WorkerHandle(len(self._pool.workers), stateful_worker.adapt(target), args)
        self._pool.workers.append(worker)
        return _ProcessProxy(self._pool, worker)
