# SPDX-License-Identifier: Apache-2.0
"""The worker processes of one iterator, and their queues. They can be stopped and started again."""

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
from tensorlease._serving import server as _serving
from tensorlease._signals import is_interrupted
from tensorlease.torch._loader import lifeline as _lifeline
from tensorlease.torch._loader import worker as _worker

# Seconds for a worker to finish its batch and leave, as in torch, and to save its random state.
_TIME_TO_LEAVE = 5.0
_TIME_TO_SAVE = 1.0
# How many stopped pools may still be finishing their batches when another starts.
_MOST_LEAVING = 2

_Running = tuple[BaseProcess, socket.socket]

# Each is set when the workers of one stopped pool have left.
_reapers: collections.deque[_threads.Latch] = collections.deque()
os.register_at_fork(after_in_child=_reapers.clear)


def _is_alive(process: Any) -> bool:
    if not process.is_alive():
        return False
    # If a signal handler raises just as multiprocessing reaps a child, it stays alive for ever.
    if process._popen.method != "forkserver":
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def _reap(leaving: list[_Running]) -> None:
    """Can run again after it was interrupted."""
    waits = _timeouts.slices(_TIME_TO_LEAVE)
    for process, lifeline in leaving:
        while _is_alive(process) and (seconds := next(waits, None)) is not None:
            process.join(seconds)
        if _is_alive(process):
            process.kill()
            process.join(_TIME_TO_LEAVE)
        lifeline.close()


def _reap_in_background(leaving: list[_Running]) -> None:
    done = _threads.Latch()

    def reap() -> None:
        try:
            _reap(leaving)
        finally:
            done.set()

    # No daemon, so that workers get their time to clean up even if the program ends now.
    if _threads.start(threading.Thread(target=reap, name="tensorlease-reap", daemon=False)):
        _reapers.append(done)
    else:
        _reap(leaving)


def _new_queue(domain: Domain) -> Queue:
    # Unbounded, so that no put waits. The number of tasks in flight is what bounds it.
    name = transport.unique_name("loader")
    return domain.queue(name, capacity=math.inf, temporary=True)


def _drain(channel: Queue) -> None:
    # One more may have been taken by a `get` that a signal handler interrupted.
    for _ in range(channel.qsize() + 1):
        try:
            channel.get_nowait()
        except (queue.Empty, ClosedError):
            return
        except Exception:
            # Not even an error in unpickling it matters.
            if is_interrupted():
                raise


def _close(channel: Queue) -> None:
    # Any process that was forked meanwhile has a handle too, which would keep the messages.
    channel.close()
    _drain(channel)


class Worker:
    """One place in a pool, and the process that fills it now."""

    process: BaseProcess

    def __init__(self, worker_id: int, loop: Callable[..., None], args: Iterable[Any]) -> None:
        self.id = worker_id
        self.loop = loop
        self.args = tuple(args)
        self.starts = 0
        self.random_state: bytes | None = None
        self.tasks: Queue | None = None
        self.lifeline: socket.socket | None = None
        self.death: str | None = None
        """How its process died, until another has taken over."""

    def is_alive(self) -> bool:
        return self.tasks is not None and _is_alive(self.process)

    def describe_death(self) -> str:
        code = self.process.exitcode
        who = f"DataLoader worker {self.id} (pid {self.process.pid})"
        if code is None:
            return f"{who} exited unexpectedly"
        if code >= 0:
            return f"{who} exited unexpectedly with status {code}"
        try:
            name = signal.Signals(-code).name
        except ValueError:
            name = f"signal {-code}"
        hint = ", which is what a lack of memory looks like" if -code == signal.SIGKILL else ""
        return f"{who} was killed by {name}{hint}"

    def dismiss(self, leaving: list[_Running]) -> None:
        """Tells the process to leave, and hands it over to be reaped."""
        if self.tasks is None or self.lifeline is None:
            return
        _close(self.tasks)
        leaving += [(self.process, self.lifeline)]
        self.tasks = self.lifeline = None
        # A process keeps descriptors open for as long as it is referenced.
        del self.process


LINK = object()
"""Stands for the worker's `Link` among the arguments of its loop."""


class Pool:
    """A method that a signal handler interrupted can be called again, and then does the rest."""

    def __init__(self, context: Any) -> None:
        self.workers: list[Worker] = []
        self._context = context
        self._owner = os.getpid()
        self._serials = itertools.count()
        self._awaited: dict[int, tuple[Worker, int, object]] = {}
        self._results: Queue | None = None
        self._flags: Tensor | None = None
        self._is_stopping = False
        self._leaving: list[_Running] = []

    @property
    def is_running(self) -> bool:
        """False in a forked child, which must leave its parent's workers alone."""
        return self._results is not None and not self._is_stopping and self._owner == os.getpid()

    def begin_epoch(self, base_seed: int) -> None:
        is_running = self.is_running
        if not is_running:
            self.stop(wait=False)
        for worker in self.workers:
            if not is_running or worker.tasks is None or worker.death is not None:
                self.start_again(worker, base_seed)
            worker.death = worker.random_state = None
        self.discard_results(False)

    def start(self, worker: Worker) -> None:
        if self._results is None or self._flags is None:
            with contextlib.suppress(IndexError):
                while len(_reapers) > _MOST_LEAVING:
                    _reapers.popleft().wait()
            domain = _serving.served_domain.get() or _native._default_domain()
            self._flags = domain.zeros(2, "uint8")
            self._results = _new_queue(domain)
        tasks = _new_queue(self._results.domain)
        link = _worker.Link(worker.id, tasks, self._results, self._flags)
        args = [link if argument is LINK else argument for argument in worker.args]
        lifeline, far_end = _lifeline.make()
        with far_end, contextlib.ExitStack() as undo:
            undo.enter_context(lifeline)
            process = self._context.Process(
                target=link.run, args=(far_end, worker.loop, args), daemon=True
            )
            process.start()
            undo.pop_all()
            worker.process, worker.tasks, worker.lifeline = process, tasks, lifeline
            # A spawned worker takes seconds to get to doing this itself.
            with contextlib.suppress(ProcessLookupError):
                _lifeline.tie(far_end, process.pid)
        worker.starts += 1

    def start_again(self, worker: Worker, base_seed: int) -> None:
        """Starts a successor, which takes over the unfinished tasks and repeats no random draw."""
        worker.dismiss(self._leaving)
        self._reap_leaving(wait=True)
        self.start(worker)
        assert worker.tasks is not None
        if worker.random_state is None:
            worker.tasks.put((-1, _worker.RESEED, f"{base_seed} {worker.id} {worker.starts}"))
        else:
            worker.tasks.put((-1, _worker.RESTORE_RANDOM_STATE, worker.random_state))
            worker.random_state = None
        for serial, (assignee, order, argument) in self._awaited.items():
            if assignee is worker:
                worker.tasks.put((serial, order, argument))

    def send(self, worker: Worker, argument: object, order: int = _worker.RUN) -> None:
        assert worker.tasks is not None
        serial = next(self._serials)
        worker.tasks.put((serial, order, argument))
        self._awaited[serial] = worker, order, argument

    def receive(self, timeout: float) -> tuple[Worker, Any, Any] | None:
        """A worker, a batch number and the data. None after `timeout`, or for a stale result."""
        assert self._results is not None
        try:
            serial, number, data = self._results.get(True, timeout)
        except queue.Empty:
            return None
        task = _call[self._awaited.pop, serial, None]
        return task and (task[0], number, data)

    def discard_results(self, discarding: bool) -> None:
        """Forgets the tasks sent so far, and says whether workers are to drop what they fetch."""
        assert self._results is not None
        self._awaited.clear()
        self._set_flag(_worker.DISCARDING, discarding)
        _drain(self._results)

    def save_random_states(self) -> None:
        self.discard_results(True)
        for worker in self.workers:
            self.send(worker, None, _worker.SAVE_RANDOM_STATE)
        for seconds in _timeouts.slices(_TIME_TO_SAVE):
            if result := self.receive(seconds):
                result[0].random_state = result[2]
            if not self._awaited:
                return

    def stop(self, wait: bool) -> None:
        """Frees all that was fetched. Workers may finish their batch, and are killed if slow."""
        if self._owner != os.getpid():
            return
        if self._results is not None:
            self._is_stopping = True
            self.discard_results(True)
            self._set_flag(_worker.STOPPING, True)
            _close(self._results)
            for worker in self.workers:
                worker.dismiss(self._leaving)
            self._results, self._flags, self._is_stopping = None, None, False
        self._reap_leaving(wait)

    def _reap_leaving(self, wait: bool) -> None:
        if self._leaving:
            (_reap if wait else _reap_in_background)(self._leaving)
            self._leaving = []

    @contextlib.contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop(wait=False)
            raise

    def _set_flag(self, index: int, value: bool) -> None:
        memoryview(self._flags)[index] = value  # type: ignore[arg-type]
