# SPDX-License-Identifier: Apache-2.0
"""A pool worker's side of its two queues, which tells the pool what becomes of each task.

The pool numbers its tasks from 1. A worker keeps its state in a shared word: the number of the task
that it has, or else a negative number that changes before each attempt to take a task.

A task's message is `(Label, 0, function, args, kwds)`, or `(number, pickled function, args)` if its
arguments are simple.
"""

import itertools
import math
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import ProcessError, pool
from queue import Empty
from typing import Any, NoReturn

from tensorlease._errors import ClosedError
from tensorlease._native import Queue, _call
from tensorlease._serialization import transport
from tensorlease._signals import is_interrupted
from tensorlease.multiprocessing._backlog import MAX_TASKS, Backlog
from tensorlease.multiprocessing._handle import ChannelHandle
from tensorlease.multiprocessing._queues import open_channel

# The first item of each message in the result queue is a task's number, or one of these kinds.
STARTED, EXITED, UNREADABLE = -1, -2, -3

# An idle worker looks this often whether its pool is gone.
_IDLE_SECONDS = 0.2
# Values of these types can always be rebuilt, and travel faster without a `Label`.
_SIMPLE_TYPES = frozenset({type(None), bool, int, float, str, bytes})


class _ThreadState(threading.local):
    on_label: Callable[..., object] = id


local = _ThreadState()


def _read_label(number: int, *details: str) -> int:
    local.on_label(number, *details)
    return number


class Label:
    """Stands for a task's number at the start of a message, and may describe its exception.

    Unpickling it calls `local.on_label`, so the receiver knows the task even if the rest fails.
    """

    __slots__ = ("_arguments",)

    def __init__(self, number: int, *details: str) -> None:
        self._arguments = number, *details

    def __reduce__(self) -> transport.Reduction:
        return _read_label, self._arguments


def are_simple(values: Iterable[object]) -> bool:
    return _SIMPLE_TYPES.issuperset(map(type, values))


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _refuse_task(error: Exception) -> NoReturn:
    raise ProcessError(f"a task cannot be unpickled in its worker: {describe(error)}") from error


class _Holder(ChannelHandle):
    """Frees the unread tensors of other domains when a native queue is dropped."""

    def __init__(self, channel: Queue) -> None:
        self._channel = channel


class WorkerChannels:
    """Takes the place of both queues of the standard worker loop, which calls `get` and `put`."""

    _state: Any = None

    def __init__(self) -> None:
        tasks = open_channel(MAX_TASKS)
        # Nothing is sent on the lifeline. It ends when its one sender, this process, does.
        name = f"{tasks.name}-lifeline"
        lifeline = tasks.domain.queue(name, capacity=1, senders=1, temporary=True)
        lifeline.begin_sending()
        self.__setstate__((tasks, open_channel(math.inf), lifeline))

    def __getstate__(self) -> tuple[Queue, Queue, Queue]:
        return self.tasks, self.results, self._lifeline

    def __setstate__(self, state: tuple[Queue, Queue, Queue]) -> None:
        self.tasks, self.results = state[0]._in_place(), state[1]._in_place()
        self._lifeline, self.backlog = state[2], Backlog()
        self._holders = _Holder(self.tasks), _Holder(self.results)
        self._attempts = itertools.count(-1, -1)

    def _claim(self, number: int) -> None:
        self._state[0] = number

    def get(self) -> Any:
        """Returns the next task in the standard form, with its number as the job, or else None."""
        if self._state is None:
            word = self.results.domain.zeros(1, "int64")
            self.results.put((STARTED, os.getpid(), word))
            self._state = memoryview(word)  # type: ignore[arg-type]
        local.on_label = self._claim
        while not self._lifeline.ended():
            self._state[0] = next(self._attempts)
            try:
                task = _call[Queue._get, self.tasks, True, _IDLE_SECONDS]
                if task is not None and len(task) == 3:
                    number, pickled_function, args = task
                    self._claim(number)
                    task = number, 0, pickle.loads(pickled_function), args, {}
            except Exception as error:
                if not isinstance(error, Empty) and is_interrupted():
                    raise
                if (number := self._state[0]) > 0:
                    return number, 0, _refuse_task, (error,), {}
                if isinstance(error, ClosedError):
                    break
                if not isinstance(error, Empty):
                    self.results.put((UNREADABLE, os.getpid(), describe(error)))
            else:
                return task
        return None

    def put(self, message: tuple[int, int, tuple[bool, Any]] | None) -> None:
        """Sends a task's outcome. The pool itself sends None, to wake its thread as it ends."""
        if message is None:
            self.results.put(None)
            return
        number, _, (success, value) = message
        if are_simple(value if type(value) is list else (value,)):
            self.results.put((number, success, value))
        elif isinstance(value, pool.ExceptionWithTraceback):  # type: ignore[attr-defined]
            self.results.put((Label(number, describe(value.exc), value.tb), success, value))
        else:
            self.results.put((Label(number), success, value))
