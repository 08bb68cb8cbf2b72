# SPDX-License-Identifier: Apache-2.0
"""Torch's multi-process iterator, running on a `WorkerPool`.

Torch's code still draws the seeds, assigns the indices and orders the batches. The subclass changes
how the iterator waits, detects a dead worker, pins and stops, and it lets an interrupted `next` run
again. `compat.MEMBERS` lists the private members of torch's class that the subclass uses.
"""

import os
import sys
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch.multiprocessing
from torch.utils.data import DataLoader, IterableDataset

from tensorlease import _timeouts
from tensorlease._native import _call
from tensorlease._signals import is_from_handler, is_interrupted
from tensorlease._torch import compat
from tensorlease.torch._loader import idle_pools, pinning, timing
from tensorlease.torch._loader.context import LoaderProxy
from tensorlease.torch._loader.epoch import Epoch
from tensorlease.torch._loader.pool import WorkerHandle, WorkerPool
from tensorlease.torch._loader.replay import EffectRecorder
from tensorlease.torch._loader.sampling import IndexIterator, SamplerInterruptedError
from tensorlease.torch._loader.unlabelled import UnlabelledIterator

_SECONDS_BETWEEN_CHECKS = 0.1
_SECONDS_TO_SEE_A_DEATH = 1.0
# Finalizers use this module at exit, when it is too late to resolve an alias.
_utils = compat.loader_utils

_LOST_STATE = (
    "Its new workers start from this process's copy of the dataset, so anything that the old "
    "workers kept, such as a random generator in the dataset, starts again and may repeat"
)
_RETIRED = (
    "This DataLoader's persistent workers were stopped while it was idle, as newer loaders took "
    f"its place. {_LOST_STATE}. To keep more workers, call tensorlease.torch.set_max_idle_pools"
)
_INHERITED = f"This DataLoader's workers belong to the process that forked this one. {_LOST_STATE}"


class PoolIterator(compat.BaseDataLoaderIter):  # type: ignore[misc]
    """The first base of an iterator whose second base is torch's iterator, or torchdata's copy.

    With persistent workers, one iterator serves every epoch.
    """

    _use: idle_pools.PoolUse | None = None

    def __init__(self, loader: DataLoader[Any], restarts: int, *args: Any) -> None:
        self._restarts = restarts
        self._next_check = 0.0
        self._epoch_number = 0
        self._rcvd_idx = self._send_idx = 0
        self._task_info: dict[int, Any] = {}
        # After a failure, this is the text of the error that each `next` of the epoch raises.
        self._failure: str | None = None
        self._receive_error: Exception | None = None
        self._recorder = EffectRecorder()
        # This is torch's state from before the `next` that is in progress or was interrupted.
        self._saved_state: tuple[Any, ...] | None = None
        # Torch 2.6 does not count each worker's tasks.
        self._workers_num_tasks: list[int] = []
        self._is_retired = False
        context = loader.multiprocessing_context or torch.multiprocessing
        self._pool = WorkerPool(context, loader.num_workers, timing.timing_of(loader))
        with self._pool.stopping_on_error():
            super().__init__(LoaderProxy(loader, self._pool, self._recorder), *args)

    @property
    def _sampler_iter(self) -> Iterator[Any]:
        return self._index_iterator

    @_sampler_iter.setter
    def _sampler_iter(self, iterator: Iterator[Any]) -> None:
        self._index_iterator = IndexIterator(self._recorder, self._index_sampler, iterator)

    @property
    def _pin_memory(self) -> bool:
        """This reads as False, so that torch starts no thread to copy batches to pinned memory."""
        return False

    @_pin_memory.setter
    def _pin_memory(self, wanted: bool) -> None:
        self._should_pin = wanted

    @property
    def _shutdown(self) -> bool:
        """This reads as False inside a `next`, which may be repeating the steps before a stop."""
        return self._saved_state is None and not self._pool.is_running

    @_shutdown.setter
    def _shutdown(self, _value: bool) -> None:
        """Does nothing, as the pool knows whether it runs."""

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False, **kwargs: Any) -> None:
        if first_iter:
            # Torch's SIGCHLD handler would otherwise raise, anywhere, for a worker that we replace.
            compat.remove_worker_pids(id(self))
            self._worker_pids_set = False
            self._workers = self._pool.processes
        self._failure = "this epoch could not start"
        self._saved_state = self._recorder.results = None
        idle_pools.discard(self)
        self._epoch_number += 1
        self._restarts_left = self._restarts
        self._warn_of_lost_workers()
        self._pool.begin_epoch(int(self._base_seed))
        self._pool.timer.begin_epoch()
        try:
            self._pool.timer.begin_wait()
            super()._reset(loader, first_iter, **kwargs)
        finally:
            self._pool.timer.rest()
        self._worker_queue_idx_cycle: Any = self._recorder.recording(self._worker_queue_idx_cycle)
        self._failure = None

    def _warn_of_lost_workers(self) -> None:
        """Begins an epoch's use of the pool, with a warning if the last one's workers are gone."""
        if self._pool.owner_pid != os.getpid():
            self._pool.adopt()
            warnings.warn(_INHERITED, RuntimeWarning, stacklevel=5)
        if self._use is not None:
            self._use.epoch_count += 1
            was_retired, self._is_retired = self._is_retired, False
            if was_retired and not self._use.was_needed_again:
                self._use.was_needed_again = True
                warnings.warn(_RETIRED, RuntimeWarning, stacklevel=5)

    def _continue_in_child(self) -> None:
        """Gives the rest of an epoch that a forked child has inherited to workers of its own."""
        is_exact = self._pool.is_unused
        if not is_exact and isinstance(self._dataset, IterableDataset):
            raise RuntimeError(
                f"this epoch began in process {self._pool.owner_pid}, whose workers have its place "
                "in the IterableDataset. A forked child must call iter(loader) for its own epoch"
            )
        self._failure = "the workers of this forked child could not start"
        with self._pool.stopping_on_error():
            self._pool.adopt()
            for worker in self._pool.workers:
                if is_exact:
                    self._pool.start_again(worker)
                else:
                    self._pool.restart(worker, int(self._base_seed))
        self._failure = None
        if not is_exact:
            warnings.warn(_INHERITED, RuntimeWarning, stacklevel=3)

    def __next__(self) -> Any:
        if self._failure is not None:
            raise RuntimeError(self._failure)
        if self._pool.owner_pid != os.getpid() and self._is_in_epoch():
            self._continue_in_child()
        if self._saved_state is None:
            self._saved_state, self._recorder.results = self._save_state(), []
        else:
            self._restore_state(self._saved_state)
        self._recorder.position = 0
        try:
            self._pool.timer.begin_wait()
            batch = super().__next__()
        except SamplerInterruptedError as error:
            raise self._fail(str(error)) from None
        except StopIteration:
            self._saved_state = self._recorder.results = None
            _call[self._pool.timer.rest]
            raise
        except BaseException as error:
            _call[self._pool.timer.end_wait, False]
            if isinstance(error, Exception) and not is_interrupted():
                self._saved_state = self._recorder.results = None
            raise
        # No signal handler can run between this statement and the caller's receipt of the batch.
        self._saved_state = self._recorder.results = None
        _call[self._pool.timer.end_wait, True]
        return batch

    def _save_state(self) -> tuple[Any, ...]:
        """Returns the fields that torch's `__next__` changes, for `_restore_state`.

        Effects outside these fields, such as a receive, are recorded by `EffectRecorder` instead.
        """
        counters = self._num_yielded, self._rcvd_idx, self._send_idx, self._tasks_outstanding
        statuses, task_counts = self._workers_status.copy(), self._workers_num_tasks.copy()
        return counters, self._task_info.copy(), statuses, task_counts

    def _restore_state(self, state: tuple[Any, ...]) -> None:
        self._num_yielded, self._rcvd_idx, self._send_idx, self._tasks_outstanding = state[0]
        copies = [container.copy() for container in state[1:]]
        self._task_info, self._workers_status, self._workers_num_tasks = copies

    def _next_data(self) -> Any:
        try:
            batch = super()._next_data()
        except StopIteration:
            # A dataset's own StopIteration also arrives here, with batches still to follow.
            if self._use and self._pool.is_running and not self._has_pending_batches():
                idle_pools.add(self)
            raise
        return pinning.pin(batch, self._pin_memory_device) if self._should_pin else batch

    def _has_pending_batches(self) -> bool:
        return self._rcvd_idx < self._send_idx

    def _is_in_epoch(self) -> bool:
        return self._has_pending_batches() or self._saved_state is not None

    def _try_get_data(self, timeout: float = _utils.MP_STATUS_CHECK_INTERVAL) -> tuple[bool, Any]:
        return self._recorder.once(self._receive, timeout)

    def _receive(self, timeout: float) -> tuple[bool, Any]:
        if self._receive_error is not None:
            self._check_receive_error()
        for seconds in _timeouts.slices(timeout):
            if (now := time.monotonic()) >= self._next_check:
                self._check_workers()
                self._next_check = now + _SECONDS_BETWEEN_CHECKS
            try:
                result = self._pool.receive(seconds)
            except KeyboardInterrupt:
                for worker in self._pool.workers:
                    worker.saw_ctrl_c = True
                raise
            except Exception as error:
                # The error is stored, in case a signal handler interrupts the check.
                self._receive_error = error
                del error
                if self._check_receive_error():
                    continue
                raise
            if result is not None:
                return True, result[1:]
        return False, None

    def _check_receive_error(self) -> bool:
        """Ends the epoch if a receive has lost a batch for good.

        Returns whether a batch was lost and will come again. A signal handler's error loses none.
        """
        error = self._receive_error
        has_lost_batch = error is not None and not is_from_handler(error)
        if has_lost_batch and not (isinstance(error, OSError | EOFError) and self._fetch_again()):
            raise self._fail(f"DataLoader could not receive a batch: {error!r}") from error
        self._receive_error = None
        return has_lost_batch

    def _fetch_again(self) -> bool:
        """Returns whether a replaced worker explains a lost batch, which is then fetched again.

        The descriptor of a tensor in torch's own shared memory comes from the worker that sent it.
        """
        # A dying worker's sockets close a moment before its death can be seen.
        for seconds in _timeouts.slices(_SECONDS_TO_SEE_A_DEATH):
            self._check_workers()
            if self._restarts and self._pool.orphan_count:
                self._pool.repeat_pending_tasks()
                return True
            time.sleep(seconds)
        return False

    def _check_workers(self) -> None:
        """Replaces the workers that have died, or ends the epoch if no restart is left."""
        for worker, is_needed in zip(self._pool.workers, self._workers_status, strict=True):
            if is_needed and worker.exit_reason is None and not worker.is_alive():
                if self._pool.was_interrupted_while_starting(worker):
                    self._start_again(worker)
                    continue
                reason = worker.describe_exit()
                if self._restarts_left == 0:
                    used = f". All {self._restarts} restarts of this epoch are used up"
                    raise self._fail(reason + (used if self._restarts else ""))
                worker.exit_reason, self._restarts_left = reason, self._restarts_left - 1
            if worker.exit_reason is not None:
                self._replace_worker(worker)

    def _start_again(self, worker: WorkerHandle) -> None:
        """Replaces a worker that had not begun its work, so that no result changes."""
        # If this start fails or is interrupted, `_replace_worker` takes over.
        worker.exit_reason = worker.describe_exit()
        self._pool.start_again(worker)
        worker.exit_reason = None

    def _replace_worker(self, worker: WorkerHandle) -> None:
        reason = worker.exit_reason
        try:
            self._pool.restart(worker, int(self._base_seed))
        except Exception:
            if is_interrupted():
                raise
            error = sys.exception()
            raise self._fail(f"{reason}. Another could not start: {error!r}") from error
        worker.exit_reason = None
        warnings.warn(f"{reason}. Another has taken its place", RuntimeWarning, stacklevel=10)

    def _fail(self, reason: str) -> RuntimeError:
        """Ends the epoch and stops the workers. Returns the error for the caller to raise."""
        self._failure, self._receive_error = reason, None
        self._saved_state = self._recorder.results = None
        self._stop_workers(wait=False)
        return RuntimeError(reason)

    def _forget_batches(self) -> None:
        self._task_info.clear()
        self._rcvd_idx = self._send_idx

    def _shutdown_workers(self) -> None:
        self._stop_workers(wait=True)

    def _stop_workers(self, wait: bool) -> None:
        # At exit, modules may be gone, and an exit handler ends the workers. There is no pool if a
        # signal handler raised as `__init__` began.
        if _utils is None or _utils.python_exit_status is not False or not hasattr(self, "_pool"):
            return
        self._forget_batches()
        self._pool.stop(wait)


class WorkerIterator(PoolIterator, UnlabelledIterator):
    """The iterator of torch's loader and of ours. `idle_pools` may retire its workers."""

    _epoch: weakref.ref[Epoch] | None = None

    def __init__(self, loader: DataLoader[Any], restarts: int) -> None:
        if loader.persistent_workers:
            self._use = idle_pools.register(self, loader)
        super().__init__(loader, restarts)

    def retire(self) -> None:
        """Stops the workers, and saves their random states for the workers of the next epoch."""
        if self._pool.is_running:
            self._is_retired = True
            self._pool.save_random_states()
            self._shutdown_workers()
            # A process object keeps descriptors open for as long as it is referenced.
            self._pool.processes.clear()

    def current_epoch(self) -> Epoch:
        """Returns the iterator for a new epoch. As in torch, an older one joins the new epoch."""
        epoch = None if self._epoch is None else self._epoch()
        if epoch is None:
            epoch = Epoch(self)
        epoch.join(self._epoch_number)
        self._epoch = weakref.ref(epoch)
        return epoch

    def end_epoch(self, number: int) -> None:
        """Frees the prefetched batches of an epoch whose iterator has been dropped.

        The workers still fetch those batches, so that they draw the same random numbers as torch's.
        """
        if number != self._epoch_number or _utils is None or _utils.python_exit_status is not False:
            return
        if self._pool.is_running and self._is_in_epoch():
            self._failure = "this epoch ended when the iterator that iter(loader) gave was dropped"
            self._saved_state = self._recorder.results = None
            self._pool.discard_results(True)
            self._forget_batches()
        if self._pool.is_running:
            self._pool.timer.rest()
            idle_pools.add(self)
