# SPDX-License-Identifier: Apache-2.0
"""The standard joinable queue, with counts that no death can lock."""

import math
import os
import time
from queue import Empty, Full
from typing import Any

from tensorlease import _native
from tensorlease._native import Subscription, Tensor, Topic, _call
from tensorlease._serialization import transport
from tensorlease._signals import is_interrupted
from tensorlease.multiprocessing._queues import Queue

# The counts: calls of `put`, those of them that raised, tasks taken, and calls of `task_done`.
_BEGUN, _FAILED, _TAKEN, _DONE = range(4)
# The count of `_BEGUN` at a moment when no task was left, which a `join` may have slept through.
_SETTLED = 4
# A `get` that waits subscribes anew this often, so that `join` can see that it has no task.
_SECONDS_FOR_A_GET = 0.05


class JoinableQueue(Queue):
    """`multiprocessing.JoinableQueue`. `join` gives up a task that was lost inside `put` or `get`.

    A task that has begun, but is neither in the queue nor taken, is inside one of those calls or
    was lost with a process that died there. To tell which, each call subscribes to a topic that has
    room for one message, and reads nothing. Once that topic has room again after a message, every
    call that was in progress when the message was put has ended.
    """

    # A process id, and the subscription of a `get` in it that may have left a task for the next.
    _interrupted: tuple[int, Subscription] | None = None

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        super().__init__(maxsize)
        domain = _native._default_domain()
        calls = domain.topic(transport.unique_name("calls"), capacity=1, temporary=True)
        self._attach(domain.zeros(5, "int64"), calls)

    def _attach(self, counts: Tensor, calls: Topic) -> None:
        self._counts, self._calls, self._add = counts, calls, counts._fetch_add
        self._words = memoryview(counts)  # type: ignore[arg-type]

    def __getstate__(self) -> tuple[Any, ...]:
        return self._open(), self._counts, self._calls

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state)
        self._attach(*state[1:])

    def close(self) -> None:
        super().close()
        self._interrupted = None

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        channel = self._open()
        call = _call[self._calls.subscribe]
        _call[self._add, _BEGUN, 1]
        try:
            channel.put(obj, block, timeout)
        except BaseException:
            _call[self._add, _FAILED, 1]
            raise
        finally:
            # A traceback must not keep the subscription.
            del call

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        left = 0.0 if not block else math.inf if timeout is None else timeout
        deadline = left if timeout is None else time.monotonic() + left
        while True:
            try:
                return self._take(_SECONDS_FOR_A_GET if left > _SECONDS_FOR_A_GET else left)
            except Empty:
                if (left := deadline - time.monotonic()) <= 0:
                    raise

    def _take(self, timeout: float) -> Any:
        channel = self._open()
        call: Subscription | None
        if self._interrupted is not None and self._interrupted[0] == _call[os.getpid]:
            call, self._interrupted = self._interrupted[1], None
        else:
            call = _call[self._calls.subscribe]
        try:
            obj = channel.get(True, timeout)
            _call[self._add, _TAKEN, 1]
            return obj
        except Empty:
            raise
        except BaseException:
            # The subscription leaves this frame, of whose variables a traceback may keep a copy.
            self._interrupted, call = (_call[os.getpid], call), None
            # The caller answers for a task that cannot be unpickled, as for any that it took.
            if not is_interrupted():
                _call[self._add, _TAKEN, 1]
                self._interrupted = None
            raise
        finally:
            del call

    def task_done(self) -> None:
        done = _call[self._add, _DONE, 1] + 1
        ended = done + _call[self._add, _FAILED, 0]
        begun = _call[self._add, _BEGUN, 0]
        if ended > begun:
            _call[self._add, _DONE, -1]
            raise ValueError("task_done() called too many times")
        if done > _call[self._add, _TAKEN, 0]:
            # The caller answers for a task whose taker died before it could count it.
            _call[self._add, _TAKEN, 1]
        if ended == begun:
            self._words[_SETTLED] = begun

    def join(self) -> None:
        """Waits until `task_done` has been called for every object that was put."""
        started, awaited = time.monotonic(), self._add(_BEGUN, 0)
        last, marks = None, 0
        while self._add(_SETTLED, 0) < awaited:
            counts = [self._add(count, 0) for count in (_DONE, _TAKEN, _FAILED, _BEGUN)]
            done, taken, failed, begun = counts
            if done + failed >= begun:
                return
            if counts != last or done < taken or self._channel is None:
                last, marks = counts, 0
            # By the second mark, each put that was counted has ended. By the third, so has each get
            # that could have left the queue empty after that.
            elif marks == 3:
                self._words[_SETTLED] = begun
                return
            elif not self.empty():
                marks = 0
            else:
                marks += self._mark()
            time.sleep(min((time.monotonic() - started) / 20, 0.01))

    def _mark(self) -> bool:
        """False until the calls that were in progress at the last mark have ended."""
        try:
            self._calls.put_nowait(None)
        except Full:
            return False
        return True
