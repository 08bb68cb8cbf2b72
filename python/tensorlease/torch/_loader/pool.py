# SPDX-License-Identifier: Apache-2.0
"""The worker processes of one iterator and their queues, as the main process sees them."""

import contextlib
import functools
import math
import os
import queue
import signal
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import get_context, util
from multiprocessing.process import BaseProcess
from typing import Any

from tensorlease import _native, _timeouts
from tensorlease._errors import ClosedError
from tensorlease._native import Domain, Queue, Tensor, _call
from tensorlease._serialization import transport
from tensorlease._serving import server
from tensorlease._signals import is_interrupted
from tensorlease.torch._loader import endpoint, parent_death, processes, timing

_SECONDS_TO_SAVE_RANDOM_STATE = 1.0

# A process that has been told to exit, and the socket whose closing would kill it.
_ExitingProcess = tuple[BaseProcess, socket.socket]

_pools: "weakref.WeakValueDictionary[int, WorkerPool]" = weakref.WeakValueDictionary()


def _end_workers() -> None:
    """Terminates all workers as `multiprocessing` would, but does not wait for them for ever."""
    workers = processes.running_workers()
    processes.send_signal(workers, signal.SIGTERM)
    # Unlike iteration, `valuerefs` is safe while a daemon thread adds a pool.
    for reference in _pools.valuerefs():
        if (pool := reference()) is not None:
            pool.dismiss_workers()
    processes.wait_or_kill(workers)


@functools.cache
def _end_workers_at_exit() -> None:
    # This runs just before `multiprocessing` joins its children, and also in one of its children.
    util.Finalize(None, _end_workers, exitpriority=0)


os.register_at_fork(after_in_child=_end_workers_at_exit.cache_clear)


def _new_queue(domain: Domain) -> Queue:
    # `tensorlease top` knows a loader's queue by this form of name.
    # The queue is unbounded, so that no put waits. The number of tasks in flight limits its length.
    return domain.queue(transport.unique_name("loader"), capacity=math.inf, temporary=True)


def _drain(channel: Queue) -> None:
    # The size leaves out a message that a `get` took before a signal handler interrupted it.
    for _ in range(channel.qsize() + 1):
        try:
            channel.get_nowait()
        except (queue.Empty, ClosedError):
            return
        except Exception:
            # The message is being discarded, so an error in unpickling it does not matter.
            if is_interrupted():
                raise


def _close(channel: Queue) -> None:
    # Any process that was forked meanwhile has a handle too, which would keep the messages alive.
    channel.close()
    _drain(channel)


class WorkerHandle:
    """One worker of a pool. The handle outlives the worker's process, which can be replaced."""

    process: BaseProcess

    def __init__(self, worker_id: int, loop: Callable[..., None], args: Iterable[Any]) -> None:
        self.id, self.loop, self.args = worker_id, loop, tuple(args)
        self.start_count = self.pid = 0
        self.seeding: tuple[int, object] | None = None
        """The command and the argument that set the random state of the current process."""
        self.random_state: bytes | None = None
        """The state that a retired process saved for the next process."""
        self.tasks: Queue | None = None
        self.parent_socket: socket.socket | None = None
        self.saw_ctrl_c = False
        """Whether the main process has had a `KeyboardInterrupt` since the process started."""
        self.exit_reason: str | None = None
        """How the process died. It is set until another process has taken over."""

    def is_alive(self) -> bool:
        return self.tasks is not None and processes.is_alive(self.process)

    def describe_exit(self) -> str:
        return processes.describe_exit(self.id, self.pid, processes.exit_code(self.process))

    def request_exit(self, exiting: list[_ExitingProcess]) -> None:
        """Tells the process to exit, and moves it to `exiting`, from where it will be joined."""
        if self.tasks is None or self.parent_socket is None:
            return
        _close(self.tasks)
        exiting += [(self.process, self.parent_socket)]
        self.tasks = self.parent_socket = None
        # A process object keeps descriptors open for as long as it is referenced.
        del self.process


ENDPOINT_PLACEHOLDER = object()
"""Marks the arguments of a worker's loop that are to be the `WorkerEndpoint` of its process."""


class WorkerPool:
    """The workers of one iterator, which can be stopped and started again.

    A method that a signal handler interrupted can be called again, and then does what is left.
    """

    def __init__(self, context: Any, worker_count: int, times: timing.LoaderTiming) -> None:
        self.workers: list[WorkerHandle] = []
        self.processes: list[BaseProcess] = []
        """The latest process of each worker. This list is the `_workers` of torch's iterator."""
        self.owner_pid = os.getpid()
        self.orphan_count = 0
        """At most this many results in the queue are from workers that have been replaced."""
        self.timer = timing.IDLE_TIMER
        """The timer of the process that takes the batches."""
        self._context, self._worker_count, self._timing = context, worker_count, times
        self._is_adopted = False
        self._task_count = 0
        # The worker, the command and the argument of each task that has no result yet, by task id.
        self._pending: dict[int, tuple[WorkerHandle, int, object]] = {}
        self._results: Queue | None = None
        self._flags: Tensor | None = None
        self._is_stopping = False
        self._exiting: list[_ExitingProcess] = []
        _pools[id(self)] = self

    @property
    def is_running(self) -> bool:
        """A pool never counts as running in a forked child, which must leave the workers alone."""
        is_started = self._results is not None and not self._is_stopping
        return is_started and self.owner_pid == os.getpid()

    @property
    def is_unused(self) -> bool:
        """Whether every task that was ever sent is pending, so that new workers can repeat all."""
        return self._task_count == len(self._pending)

    def adopt(self) -> None:
        """Makes a forked child's copy of the pool a stopped pool of its own, with pending tasks."""
        for worker in self.workers:
            worker.tasks = worker.parent_socket = None
        self._results, self._flags, self._is_stopping, self._exiting = None, None, False, []
        # Only the process that started the standard fork server can use it.
        if self._context.get_start_method() == "forkserver":
            self._context = get_context("spawn")
        self._is_adopted, self.owner_pid = True, os.getpid()

    def begin_epoch(self, base_seed: int) -> None:
        """Restarts the workers that are missing, and drops the results of earlier epochs."""
        self._pending.clear()
        if not self.is_running:
            self.stop(wait=False)
        for worker in self.workers:
            if worker.tasks is None or worker.exit_reason is not None:
                with self.stopping_on_error():
                    self.restart(worker, base_seed)
            worker.exit_reason = worker.random_state = None
        self.discard_results(False)
        self._set_flag(endpoint.INTERRUPTED, False)

    def start(self, worker: WorkerHandle) -> None:
        """Starts a process for `worker`. The first start also makes the result queue."""
        if self._results is None or self._flags is None:
            _end_workers_at_exit()
            domain = server.served_domain.get() or _native._default_domain()
            self.timer = _native._TrainerTimer(self._timing.open(domain, self._worker_count))
            self.timer.begin_wait()
            self._flags = domain.zeros(endpoint.STARTED + self._worker_count, "uint8")
            self._results = _new_queue(domain)
        self._set_flag(endpoint.STARTED + worker.id, False)
        tasks = _new_queue(self._results.domain)._by_snapshot()
        remote = endpoint.WorkerEndpoint(
            worker.id, tasks, self._results, self._flags, self._timing.id
        )
        args = [remote if arg is ENDPOINT_PLACEHOLDER else arg for arg in worker.args]
        parent_socket, worker_socket = parent_death.open_sockets()
        with worker_socket, contextlib.ExitStack() as undo:
            undo.enter_context(parent_socket)
            run_args = worker_socket, worker.loop, args
            process = self._context.Process(target=remote.run, args=run_args)
            process.daemon = True
            # With torch, a daemon process can use a loader that it has inherited.
            with processes.allowing_children() if self._is_adopted else contextlib.nullcontext():
                processes.start(process, self._context.get_start_method())
            worker.pid, worker.saw_ctrl_c = process.pid, False
            self.processes[worker.id : worker.id + 1] = [process]
            undo.pop_all()
            worker.process, worker.tasks, worker.parent_socket = process, tasks, parent_socket
            # A spawned worker runs for seconds before it makes this call itself.
            with contextlib.suppress(ProcessLookupError):
                parent_death.kill_on_close(worker_socket, process.pid)
        worker.start_count += 1

    def restart(self, worker: WorkerHandle, base_seed: int) -> None:
        """Starts a new process, which takes over the pending tasks and repeats no random draw."""
        if worker.random_state is None:
            path = processes.fork_path() if self._is_adopted else []
            seed = " ".join(map(str, [base_seed, worker.id, worker.start_count + 1, *path]))
            worker.seeding = endpoint.RESEED, seed
        else:
            worker.seeding = endpoint.RESTORE_RANDOM_STATE, worker.random_state
        self.start_again(worker)
        worker.random_state = None

    def was_interrupted_while_starting(self, worker: WorkerHandle) -> bool:
        """Returns whether Ctrl-C ended a dead worker before the worker was able to survive it."""
        if self._get_flag(endpoint.STARTED + worker.id):
            return False
        return worker.saw_ctrl_c or processes.exit_code(worker.process) == -signal.SIGINT

    def start_again(self, worker: WorkerHandle) -> None:
        """Starts a process that takes over the pending tasks, with the seeds of `seeding`."""
        worker.request_exit(self._exiting)
        self._join_exiting()
        self.start(worker)
        assert worker.tasks is not None
        if worker.seeding is not None:
            worker.tasks.put((-1, *worker.seeding))
        for task_id, (assignee, command, argument) in self._pending.items():
            if assignee is worker:
                self.orphan_count += 1
                worker.tasks.put((task_id, command, argument))

    def repeat_pending_tasks(self) -> None:
        """Sends each pending task again, since the task of an unreadable result is unknown."""
        for task_id, (worker, command, argument) in self._pending.items():
            assert worker.tasks is not None
            worker.tasks.put((task_id, command, argument))
        self.orphan_count -= 1

    def send(self, worker: WorkerHandle, argument: object, command: int = endpoint.RUN) -> None:
        assert worker.tasks is not None
        task_id = self._task_count
        self._task_count += 1
        worker.tasks.put((task_id, command, argument))
        self._pending[task_id] = worker, command, argument

    def receive(self, timeout: float) -> tuple[WorkerHandle, Any, Any] | None:
        """Returns a worker, a batch number and the data, or None on a timeout or a stale result."""
        assert self._results is not None
        try:
            task_id, number, data = self._results.get(True, timeout)
        except queue.Empty:
            return None
        task = _call[self._pending.pop, task_id, None]
        return task and (task[0], number, data)

    def count_results(self) -> int:
        return 0 if self._results is None else self._results.qsize()

    def discard_results(self, discarding: bool) -> None:
        """Forgets the tasks sent so far, and tells the workers whether to drop what they fetch."""
        assert self._results is not None
        self._pending.clear()
        self._set_flag(endpoint.DISCARDING, discarding)
        _drain(self._results)
        self.orphan_count = 0

    def save_random_states(self) -> None:
        """Collects each worker's random state. A worker that stays busy for too long saves none."""
        self.discard_results(True)
        for worker in self.workers:
            self.send(worker, None, endpoint.SAVE_RANDOM_STATE)
        for seconds in _timeouts.slices(_SECONDS_TO_SAVE_RANDOM_STATE):
            if result := self.receive(seconds):
                result[0].random_state = result[2]
            if not self._pending:
                return

    def stop(self, wait: bool) -> None:
        """Frees the fetched batches, and tells the workers to exit after their current batch.

        With `wait`, it also waits for the workers, and ends those that are slow.
        """
        if self.owner_pid != os.getpid():
            return
        self.timer = timing.IDLE_TIMER
        if self._results is not None:
            self._is_stopping = True
            self.discard_results(True)
            self._set_flag(endpoint.STOPPING, True)
            _close(self._results)
            for worker in self.workers:
                worker.request_exit(self._exiting)
            if self._get_flag(endpoint.INTERRUPTED):
                # Ctrl-C would have ended torch's workers at once, so ours finish no batch either.
                processes.send_signal([process for process, _ in self._exiting], signal.SIGINT)
            self._results, self._flags, self._is_stopping = None, None, False
        if wait:
            self._join_exiting()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A signal handler may have interrupted the iterator's finalizer, or this one's `__init__`.
        if not is_finalizing() and hasattr(self, "_exiting"):
            self.stop(wait=True)

    def dismiss_workers(self) -> None:
        """Tells the workers to exit, but leaves the queues open for a thread that uses the pool."""
        flags = self._flags
        if self.is_running and flags is not None:
            memoryview(flags)[endpoint.STOPPING] = True  # type: ignore[arg-type]
            for tasks in [worker.tasks for worker in self.workers]:
                if tasks is not None:
                    with contextlib.suppress(ClosedError):
                        tasks.put((-1, endpoint.RUN, None))

    def _join_exiting(self) -> None:
        processes.join([process for process, _ in self._exiting])
        for _, parent_socket in self._exiting:
            parent_socket.close()
        self._exiting = []

    @contextlib.contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop(wait=False)
            raise

    def _get_flag(self, index: int) -> bool:
        return bool(memoryview(self._flags)[index])  # type: ignore[arg-type]

    def _set_flag(self, index: int, value: bool) -> None:
        memoryview(self._flags)[index] = value  # type: ignore[arg-type]
