# SPDX-License-Identifier: Apache-2.0
"""The worker processes of one iterator and their queues, as the main process sees them."""

import collections
import contextlib
import itertools
import math
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from tensorlease import _native, _threads, _timeouts
from tensorlease._errors import ClosedError
from tensorlease._native import Domain, Queue, Tensor, _call
from tensorlease._serialization import transport
from tensorlease._serving import server
from tensorlease._signals import is_interrupted
from tensorlease.torch._loader import endpoint, parent_death

# A worker gets this long to finish its batch and exit, as in torch.
_SECONDS_TO_EXIT = 5.0
_SECONDS_TO_SAVE_RANDOM_STATE = 1.0
# A new pool waits while the workers of more than this many stopped pools are still exiting.
_MAX_EXITING_POOLS = 2

# A process that has been told to exit, and the socket whose closing would kill it.
_ExitingProcess = tuple[BaseProcess, socket.socket]

# Each latch is set when all workers of one stopped pool have exited.
_exiting_pools: collections.deque[_threads.Latch] = collections.deque()
os.register_at_fork(after_in_child=_exiting_pools.clear)


def _is_alive(process: Any) -> bool:
    if not process.is_alive():
        return False
    # If a signal handler raises just after multiprocessing has waited for a dead child,
    # multiprocessing reports that child as alive for ever.
    if process._popen.method != "forkserver":
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def _join(exiting: list[_ExitingProcess]) -> None:
    """Waits for the processes, and kills those that are slow. It can be repeated if interrupted."""
    waits = _timeouts.slices(_SECONDS_TO_EXIT)
    for process, parent_socket in exiting:
        while _is_alive(process) and (seconds := next(waits, None)) is not None:
            process.join(seconds)
        if _is_alive(process):
            process.kill()
            process.join(_SECONDS_TO_EXIT)
        parent_socket.close()


def _join_in_background(exiting: list[_ExitingProcess]) -> None:
    done = _threads.Latch()

    def join() -> None:
        try:
            _join(exiting)
        finally:
            done.set()

    # The thread is no daemon, so that workers get their time to clean up even if the program ends.
    if _threads.start(threading.Thread(target=join, name="tensorlease-reap", daemon=False)):
        _exiting_pools.append(done)
    else:
        _join(exiting)


def _new_queue(domain: Domain) -> Queue:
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
        self.start_count = 0
        self.random_state: bytes | None = None
        """The state that a retired process saved for the next process."""
        self.tasks: Queue | None = None
        self.parent_socket: socket.socket | None = None
        self.exit_reason: str | None = None
        """How the process died. It is set until another process has taken over."""

    def is_alive(self) -> bool:
        return self.tasks is not None and _is_alive(self.process)

    def describe_exit(self) -> str:
        code = self.process.exitcode
        who = f"DataLoader worker {self.id} (pid {self.process.pid})"
        if code is None:
            return f"{who} exited unexpectedly"
        if code >= 0:
            return f"{who} exited unexpectedly with status {code}"
        names = {number.value: number.name for number in signal.Signals}
        hint = ", which is what a lack of memory looks like" if -code == signal.SIGKILL else ""
        return f"{who} was killed by {names.get(-code, f'signal {-code}')}{hint}"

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

    def __init__(self, context: Any) -> None:
        self.workers: list[WorkerHandle] = []
        self._context = context
        self._owner_pid = os.getpid()
        self._task_ids = itertools.count()
        # The worker, the command and the argument of each task that has no result yet, by task id.
        self._pending: dict[int, tuple[WorkerHandle, int, object]] = {}
        self._results: Queue | None = None
        self._flags: Tensor | None = None
        self._is_stopping = False
        self._exiting: list[_ExitingProcess] = []

    @property
    def is_running(self) -> bool:
        """A pool never counts as running in a forked child, which must leave the workers alone."""
        is_started = self._results is not None and not self._is_stopping
        return is_started and self._owner_pid == os.getpid()

    def begin_epoch(self, base_seed: int) -> None:
        """Restarts the workers that are missing, and drops the results of earlier epochs."""
        is_running = self.is_running
        if not is_running:
            self.stop(wait=False)
        for worker in self.workers:
            if not is_running or worker.tasks is None or worker.exit_reason is not None:
                self.restart(worker, base_seed)
            worker.exit_reason = worker.random_state = None
        self.discard_results(False)

    def start(self, worker: WorkerHandle) -> None:
        """Starts a process for `worker`. The first start also makes the result queue."""
        if self._results is None or self._flags is None:
            with contextlib.suppress(IndexError):
                while len(_exiting_pools) > _MAX_EXITING_POOLS:
                    _exiting_pools.popleft().wait()
            domain = server.served_domain.get() or _native._default_domain()
            self._flags = domain.zeros(2, "uint8")
            self._results = _new_queue(domain)
        tasks = _new_queue(self._results.domain)
        remote = endpoint.WorkerEndpoint(worker.id, tasks, self._results, self._flags)
        args = [remote if arg is ENDPOINT_PLACEHOLDER else arg for arg in worker.args]
        parent_socket, worker_socket = parent_death.open_sockets()
        with worker_socket, contextlib.ExitStack() as undo:
            undo.enter_context(parent_socket)
            run_args = worker_socket, worker.loop, args
            process = self._context.Process(target=remote.run, args=run_args, daemon=True)
            process.start()
            undo.pop_all()
            worker.process, worker.tasks, worker.parent_socket = process, tasks, parent_socket
            # A spawned worker runs for seconds before it makes this call itself.
            with contextlib.suppress(ProcessLookupError):
                parent_death.kill_on_close(worker_socket, process.pid)
        worker.start_count += 1

    def restart(self, worker: WorkerHandle, base_seed: int) -> None:
        """Starts a new process, which takes over the pending tasks and repeats no random draw."""
        worker.request_exit(self._exiting)
        self._join_exiting(wait=True)
        self.start(worker)
        assert worker.tasks is not None
        if worker.random_state is None:
            worker.tasks.put((-1, endpoint.RESEED, f"{base_seed} {worker.id} {worker.start_count}"))
        else:
            worker.tasks.put((-1, endpoint.RESTORE_RANDOM_STATE, worker.random_state))
            worker.random_state = None
        for task_id, (assignee, command, argument) in self._pending.items():
            if assignee is worker:
                worker.tasks.put((task_id, command, argument))

    def send(self, worker: WorkerHandle, argument: object, command: int = endpoint.RUN) -> None:
        assert worker.tasks is not None
        task_id = next(self._task_ids)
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

    def discard_results(self, discarding: bool) -> None:
        """Forgets the tasks sent so far, and tells the workers whether to drop what they fetch."""
        assert self._results is not None
        self._pending.clear()
        self._set_flag(endpoint.DISCARDING, discarding)
        _drain(self._results)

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
        """Frees the fetched batches. Workers may finish their batch, and are killed if slow."""
        if self._owner_pid != os.getpid():
            return
        if self._results is not None:
            self._is_stopping = True
            self.discard_results(True)
            self._set_flag(endpoint.STOPPING, True)
            _close(self._results)
            for worker in self.workers:
                worker.request_exit(self._exiting)
            self._results, self._flags, self._is_stopping = None, None, False
        self._join_exiting(wait)

    def _join_exiting(self, wait: bool) -> None:
        if self._exiting:
            (_join if wait else _join_in_background)(self._exiting)
            self._exiting = []

    @contextlib.contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop(wait=False)
            raise

    def _set_flag(self, index: int, value: bool) -> None:
        memoryview(self._flags)[index] = value  # type: ignore[arg-type]
