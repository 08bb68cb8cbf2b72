# SPDX-License-Identifier: Apache-2.0
"""Torch's multi-process iterator, on a pool of ours.

Torch still draws the seeds, deals out the indices and orders the batches. This replaces how it
waits, notices a death, pins and stops, and lets a `next` that was interrupted run again.
"""

import multiprocessing
import sys
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, _utils
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from tensorlease import _timeouts
from tensorlease._signals import is_from_handler, is_interrupted
from tensorlease.torch._loader import idle as _idle
from tensorlease.torch._loader import pinning as _pinning
from tensorlease.torch._loader.context import LoaderWithPool
from tensorlease.torch._loader.journal import Journal, Journaled
from tensorlease.torch._loader.pool import Pool, Worker
from tensorlease.torch._loader.sampling import Indices, SamplerInterruptedError

_SECONDS_BETWEEN_CHECKS = 0.1


class WorkerIterator(_MultiProcessingDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], restarts: int) -> None:
        self._restarts = restarts
        self._next_check = 0.0
        self._epochs = 0
        self._handle: weakref.ref[Epoch] | None = None
        self._rcvd_idx = self._send_idx = 0
        self._task_info = {}
        self._failure: str | None = None
        self._receive_error: Exception | None = None
        self._journal = Journal()
        self._books: tuple[Any, ...] | None = None
        self._pool = Pool(loader.multiprocessing_context or multiprocessing)
        with self._pool.stopping_on_error():
            super().__init__(LoaderWithPool(loader, self._pool, self._journal))

    @property
    def _sampler_iter(self) -> Iterator[Any]:
        return self._indices

    @_sampler_iter.setter
    def _sampler_iter(self, iterator: Iterator[Any]) -> None:
        self._indices = Indices(self._journal, self._index_sampler, iterator)

    @property
    def _pin_memory(self) -> bool:
        """False, so that torch starts no thread to copy batches into pinned memory."""
        return False

    @_pin_memory.setter
    def _pin_memory(self, wanted: bool) -> None:
        self._pins = wanted

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if first_iter:
            # Or else torch's SIGCHLD handler would raise, anywhere, for a worker that we replace.
            _utils.signal_handling._remove_worker_pids(id(self))  # type: ignore[attr-defined]
            self._worker_pids_set = False
        self._failure = "this epoch could not start"
        self._books = self._journal.results = None
        _idle.discard(self)
        self._epochs += 1
        self._restarts_left = self._restarts
        with self._pool.stopping_on_error():
            self._pool.begin_epoch(int(self._base_seed))
            super()._reset(loader, first_iter)
        cycle: Any = Journaled(self._journal, self._worker_queue_idx_cycle)
        self._worker_queue_idx_cycle = cycle
        self._failure = None

    def __next__(self) -> Any:
        if self._failure is not None:
            raise RuntimeError(self._failure)
        if self._books is None:
            self._books, self._journal.results = self._save_books(), []
        else:
            self._restore_books(self._books)
        self._journal.position = 0
        try:
            batch = super().__next__()
        except SamplerInterruptedError as error:
            raise self._fail(str(error)) from None
        except StopIteration:
            self._books = self._journal.results = None
            raise
        except Exception:
            if not is_interrupted():
                self._books = self._journal.results = None
            raise
        # No handler can run between this and the statement that gets the batch.
        self._books = self._journal.results = None
        return batch

    def _save_books(self) -> tuple[Any, ...]:
        """All that torch's `__next__` changes, other than through the journal."""
        return (
            (self._num_yielded, self._rcvd_idx, self._send_idx, self._tasks_outstanding),
            self._task_info.copy(),
            self._workers_status.copy(),
            self._workers_num_tasks.copy(),
        )

    def _restore_books(self, books: tuple[Any, ...]) -> None:
        self._num_yielded, self._rcvd_idx, self._send_idx, self._tasks_outstanding = books[0]
        copies = [book.copy() for book in books[1:]]
        self._task_info, self._workers_status, self._workers_num_tasks = copies

    def _next_data(self) -> Any:
        try:
            batch = super()._next_data()  # type: ignore[no-untyped-call]
        except StopIteration:
            # A dataset's own StopIteration also comes this way, with batches still to follow.
            if self._pool.is_running and not self._is_busy():
                _idle.add(self)
            raise
        return _pinning.pin(batch) if self._pins else batch

    def _is_busy(self) -> bool:
        return self._rcvd_idx < self._send_idx

    def _try_get_data(self, timeout: float = _utils.MP_STATUS_CHECK_INTERVAL) -> tuple[bool, Any]:
        return self._journal.once(self._receive, timeout)

    def _receive(self, timeout: float) -> tuple[bool, Any]:
        self._check_receive_error()
        for seconds in _timeouts.slices(timeout):
            if (now := time.monotonic()) >= self._next_check:
                self._check_workers()
                self._next_check = now + _SECONDS_BETWEEN_CHECKS
            try:
                result = self._pool.receive(seconds)
            except Exception as error:
                # It is kept in case a handler interrupts the check.
                self._receive_error = error
                del error
                self._check_receive_error()
                raise
            if result is not None:
                return True, result[1:]
        return False, None

    def _check_receive_error(self) -> None:
        """A signal handler's error loses no batch. After any other, one is awaited in vain."""
        error = self._receive_error
        if error is not None and not is_from_handler(error):
            raise self._fail(f"DataLoader could not receive a batch: {error!r}") from error
        self._receive_error = None

    def _check_workers(self) -> None:
        for worker, is_needed in zip(self._pool.workers, self._workers_status, strict=True):
            if is_needed and worker.death is None and not worker.is_alive():
                death = worker.describe_death()
                if self._restarts_left == 0:
                    used = f". All {self._restarts} restarts of this epoch are used up"
                    raise self._fail(death + (used if self._restarts else ""))
                worker.death, self._restarts_left = death, self._restarts_left - 1
            if worker.death is not None:
                self._replace(worker)

    def _replace(self, worker: Worker) -> None:
        try:
            self._pool.start_again(worker, int(self._base_seed))
        except Exception:
            if is_interrupted():
                raise
            error = sys.exception()
            raise self._fail(f"{worker.death}. Another could not start: {error!r}") from error
        death, worker.death = worker.death, None
        warnings.warn(f"{death}. Another has taken its place", RuntimeWarning, stacklevel=10)

    def _fail(self, reason: str) -> RuntimeError:
        self._failure, self._receive_error = reason, None
        self._books = self._journal.results = None
        self._shutdown_workers()
        return RuntimeError(reason)

    def _forget_batches(self) -> None:
        self._task_info.clear()
        self._rcvd_idx = self._send_idx

    def _shutdown_workers(self) -> None:
        # At exit, modules may be gone, and multiprocessing ends the workers. There is no pool if a
        # signal handler raised as `__init__` began.
        if _utils is None or _utils.python_exit_status is not False or not hasattr(self, "_pool"):
            return
        self._pool.stop(wait=not self._is_busy())
        self._forget_batches()

    def retire(self) -> None:
        """Stops the workers so that the next epoch's can go on with their random numbers."""
        if self._pool.is_running:
            self._pool.save_random_states()
            self._shutdown_workers()

    def epoch(self) -> "Epoch":
        """The handle of the epoch that has just begun. As in torch, older ones follow along."""
        handle = None if self._handle is None else self._handle()
        if handle is None:
            handle = Epoch(self)
        handle.number = self._epochs
        self._handle = weakref.ref(handle)
        return handle

    def abandon(self, epoch: int) -> None:
        """Frees what was prefetched. Workers still fetch it all, to draw what torch's would."""
        if epoch != self._epochs or _utils is None or _utils.python_exit_status is not False:
            return
        if self._pool.is_running and (self._is_busy() or self._books is not None):
            self._failure = "this epoch ended when the iterator that iter(loader) gave was dropped"
            self._books = self._journal.results = None
            self._pool.discard_results(True)
            self._forget_batches()
        if self._pool.is_running:
            _idle.add(self)


class Epoch(_BaseDataLoaderIter):
    """What a loader with persistent workers hands out in place of its iterator.

    The loader keeps the iterator itself, so only the end of this can tell of a `break`.
    """

    def __init__(self, iterator: WorkerIterator) -> None:
        self._iterator = iterator
        self.number = 0

    def __next__(self) -> Any:
        # A handler could run after the builtin `next`, and lose the batch.
        return self._iterator.__next__()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._iterator._reset(loader, first_iter)
        self._iterator.epoch()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __del__(self) -> None:
        self._iterator.abandon(self.number)
