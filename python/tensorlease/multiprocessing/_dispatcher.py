# SPDX-License-Identifier: Apache-2.0
"""A pool's side of its two queues, which gives every task an outcome even if its worker dies."""

import collections
import pickle
import time
import types
from collections.abc import Iterator
from multiprocessing import ProcessError, pool
from queue import Empty
from typing import Any

from tensorlease._errors import ClosedError
from tensorlease._native import Queue, _call
from tensorlease._signals import name_of
from tensorlease.multiprocessing import _worker
from tensorlease.multiprocessing._worker import Label, WorkerChannels

# While it searches for lost tasks, the dispatcher takes a step at least this often.
_SEARCH_SECONDS = 0.05

_Result = tuple[int, int, tuple[bool, Any]]
"""A job, the index of its task, and that task's outcome, as the standard pool expects them."""


def _describe_exit(pid: int, exit_code: int) -> str:
    if exit_code >= 0:
        return f"pool worker {pid} exited with code {exit_code}"
    return f"pool worker {pid} was killed by {name_of(-exit_code)}"


def _is_pickled_by_name(function: object) -> bool:
    if type(function) is types.BuiltinFunctionType:
        return isinstance(function.__self__, types.ModuleType)
    return type(function) in (types.FunctionType, type)


class Dispatcher:
    """One of the pool's threads calls `send_task`, and another calls `receive_result`."""

    def __init__(self, channels: WorkerChannels) -> None:
        self._channels = channels
        self._sent = 0
        self._function, self._pickled_function = id, pickle.dumps(id)
        self._unfinished: dict[int, tuple[int, int]] = {}
        """The job and the index of each task that has no outcome yet, by the task's number."""
        self._states: dict[int, memoryview] = {}
        """The shared word of each worker, by its pid."""
        self._ready: collections.deque[_Result | None] = collections.deque()
        self._received = 0
        self._label: tuple[Any, ...] = ()
        self._search: Iterator[None] | None = None
        self._cause, self._newest_at_risk = "", 0
        """What last lost a task without a number, and the newest task that it can have been."""

    def send_task(self, task: tuple[Any, ...] | None) -> None:
        """Sends a task. Once the pool is terminated, this fails as it would on a closed pipe."""
        number, tasks, backlog = self._sent + 1, self._channels.tasks, self._channels.backlog
        try:
            if task is None:
                tasks.put(None)
                return
            backlog.wait_for_room(tasks)
            self._unfinished[number] = task[:2]
            backlog.add(_call[Queue._put, tasks, self._encode(number, *task[2:]), True, None])
            self._sent = number
        except Exception as error:
            self._unfinished.pop(number, None)
            if isinstance(error, ClosedError):
                raise BrokenPipeError("the pool is terminated") from error
            raise

    def _encode(self, number: int, function: Any, args: Any, kwds: Any) -> tuple[Any, ...]:
        """Returns a task's message. With simple arguments, the message needs no pickler."""
        if type(args) is not tuple or kwds != {} or not _worker.are_simple(args):
            return Label(number), 0, function, args, kwds
        if function is not self._function:
            if not _is_pickled_by_name(function):
                return Label(number), 0, function, args, kwds
            self._function, self._pickled_function = function, pickle.dumps(function)
        return number, self._pickled_function, args

    def report_exit(self, pid: int, exit_code: int) -> None:
        """The report passes through the result queue, so it follows all that the worker sent."""
        self._channels.results.put((_worker.EXITED, pid, exit_code))

    def receive_result(self) -> _Result | None:
        """Returns the next task's outcome, or the None with which the pool wakes this thread."""
        _worker.local.on_label = self._note_label
        while not self._ready:
            self._receive(None if self._search is None else _SEARCH_SECONDS)
            if self._search is not None and next(self._search, True):
                self._search = None
        return self._ready.popleft()

    def _note_label(self, *label: object) -> None:
        self._label = label

    def _receive(self, timeout: float | None) -> None:
        self._label = ()
        try:
            message = _call[Queue._get, self._channels.results, True, timeout]
        except BaseException as error:
            if self._label or not isinstance(error, Empty):
                self._received += 1
                self._refuse_result(error)
            return
        self._received += 1
        match message:
            case None:
                self._ready.append(None)
            case number, success, value if number > 0:
                self._finish(number, success, value)
            case _worker.STARTED, pid, word:
                self._states[pid] = memoryview(word)
            case _worker.EXITED, pid, exit_code if pid in self._states:
                cause = _describe_exit(pid, exit_code)
                if (number := self._states.pop(pid)[0]) > 0:
                    self._finish(number, False, ProcessError(f"{cause} while it had this task"))
                else:
                    self._suspect_loss(f"{cause} while it was taking a task")
            case _worker.UNREADABLE, _, text:
                self._suspect_loss(f"a worker cannot receive a task: {text}")

    def _finish(self, number: int, success: bool, value: object) -> None:
        if (task := self._unfinished.pop(number, None)) is not None:
            self._ready.append((*task, (success, value)))

    def _refuse_result(self, error: BaseException) -> None:
        reason = _worker.describe(error)
        if not self._label:
            self._suspect_loss(f"a task's result cannot be received: {reason}")
            return
        number, *exception = self._label
        if exception:
            raised, traceback = exception
            text = f"a task raised an exception that cannot be unpickled ({reason}): {raised}"
            failure = ProcessError(text)
            failure.__cause__ = pool.RemoteTraceback(traceback)  # type: ignore[attr-defined]
        else:
            failure = ProcessError(f"a task's result cannot be unpickled: {reason}")
            failure.__cause__ = error.with_traceback(None)
        self._finish(number, False, failure)

    def _suspect_loss(self, cause: str) -> None:
        self._cause, self._newest_at_risk = cause, self._sent + 1
        self._search = self._search or self._find_lost_tasks()

    def _find_lost_tasks(self) -> Iterator[None]:
        """Fails each task that has left its queue, but that no worker has or has answered.

        This is needed where a message was lost before its label was read. The generator yields
        whenever it has to wait, so that the results of other tasks keep arriving.
        """
        while True:
            # Tasks leave the queue in order. A task that is being sent can only lower this count.
            taken = self._sent - self._channels.tasks.qsize()
            yield from self._catch_up()
            # An idle worker may have just taken a task. It has claimed it once its state changes.
            for pid, state in [(pid, word[0]) for pid, word in self._states.items()]:
                while state <= 0 and pid in self._states and self._states[pid][0] == state:
                    yield
            claimed = {word[0] for word in self._states.values()}
            yield from self._catch_up()
            for number in sorted(self._unfinished.copy().keys() - claimed):
                if number <= taken:
                    self._finish(number, False, ProcessError(self._cause))
            if all(number > self._newest_at_risk for number in self._unfinished.copy()):
                return
            resume = time.monotonic() + _SEARCH_SECONDS
            while time.monotonic() < resume:
                yield

    def _catch_up(self) -> Iterator[None]:
        """Yields until the messages that are in the result queue now have been received."""
        results = self._channels.results
        goal = self._received + results.qsize()
        while self._received < goal and not results.empty():
            yield


class WorkerList(list[Any]):
    """A pool's list of processes, from which the standard pool deletes each that has exited."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def __delitem__(self, index: Any) -> None:
        for process in self[index] if isinstance(index, slice) else [self[index]]:
            if process.exitcode is not None:
                self._dispatcher.report_exit(process.pid, process.exitcode)
        super().__delitem__(index)
