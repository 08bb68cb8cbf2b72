# SPDX-License-Identifier: Apache-2.0
"""The standard joinable queue, with atomic counters that a killed process cannot leave locked.

A task that has begun, but is neither in the queue nor taken, is either inside a call of `put` or
`get`, or was lost with a process that died in such a call. To tell these cases apart, each call
subscribes to a topic that has room for one message, and reads nothing. `join` puts probes into that
topic. Once the topic has room again, every call that was in progress at the probe has ended.
"""

import contextlib
import math
import os
import time
from multiprocessing import queues
from queue import Empty, Full
from typing import Any

from tensorlease import _native
from tensorlease._native import Subscription, Tensor, Topic, _call
from tensorlease._serialization import transport
from tensorlease._signals import is_interrupted
from tensorlease.multiprocessing._queues import Queue

# These counters count the calls of `put`, the calls of `put` that raised, the tasks taken, and the
# calls of `task_done`.
_BEGUN, _FAILED, _TAKEN, _DONE = range(4)
# This counter has the value of `_BEGUN` at the last moment when no task was unfinished. A `join`
# may have slept through that moment.
_ALL_DONE_AT = 4
# A `get` that waits subscribes anew this often, so that `join` can see that the call holds no task.
_RESUBSCRIBE_SECONDS = 0.05


class JoinableQueue(Queue, queues.JoinableQueue):  # type: ignore[type-arg]
    """A replacement for `multiprocessing.JoinableQueue`: a `Queue` that counts unfinished tasks.

    A task whose receiver is killed before `task_done` stays unfinished, as in the standard library,
    until some process calls `task_done` for it. If a process dies inside `put` or `get`, `join`
    gives that task up once the queue has been quiet for about 0.1 s.

    Args:
        maxsize: How many objects the queue holds, as for `Queue`.
        ctx: It is accepted as in the standard library, and ignored.
    """

    # After an interrupted `get`, which may have left a task for the next `get`, this holds the
    # process id and the subscription of that call.
    _interrupted: tuple[int, Subscription] | None = None

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        super().__init__(maxsize)
        domain = _native._default_domain()
        calls = domain.topic(transport.unique_name("calls"), capacity=1, temporary=True)
        self._attach(domain.zeros(5, "int64"), calls)

    def _attach(self, counts: Tensor, calls: Topic) -> None:
        self._counts, self._calls, self._add = counts, calls, counts._fetch_add
        self._count_values = memoryview(counts)  # type: ignore[arg-type]

    def __getstate__(self) -> Any:
        return *super().__getstate__(), self._counts, self._calls

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._attach(*state[-2:])

    def close(self) -> None:
        """Ends this process's use of the queue. Other processes can go on using the queue."""
        super().close()
        self._interrupted = None

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Adds an object as `Queue.put` does, and counts it as an unfinished task."""
        self._open()
        call = _call[self._calls.subscribe]
        _call[self._add, _BEGUN, 1]
        try:
            Queue.put(self, obj, block, timeout)
        except BaseException:
            _call[self._add, _FAILED, 1]
            raise
        finally:
            # A traceback must not keep the subscription alive.
            del call

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Takes an object as `Queue.get` does. Call `task_done` when its task is finished."""
        left = 0.0 if not block else math.inf if timeout is None else float(timeout)
        deadline = time.monotonic() + left
        while True:
            try:
                return self._take(_RESUBSCRIBE_SECONDS if left > _RESUBSCRIBE_SECONDS else left)
            except Empty:
                if (left := deadline - time.monotonic()) <= 0:
                    raise

    def _take(self, timeout: float) -> Any:
        self._open()
        call: Subscription | None
        if self._interrupted is not None and self._interrupted[0] == _call[os.getpid]:
            call, self._interrupted = self._interrupted[1], None
        else:
            call = _call[self._calls.subscribe]
        try:
            obj = self._receive(True, timeout)
            _call[self._add, _TAKEN, 1]
            return obj
        except Empty:
            raise
        except BaseException:
            # The subscription is moved out of this frame, whose variables a traceback may keep.
            self._interrupted, call = (_call[os.getpid], call), None
            # A task that cannot be unpickled counts as taken, and needs its `task_done`.
            if not is_interrupted():
                _call[self._add, _TAKEN, 1]
                self._interrupted = None
            raise
        finally:
            del call

    def task_done(self) -> None:
        """Marks one task as finished.

        Raises:
            ValueError: The method has been called more often than objects were put.
        """
        done = _call[self._add, _DONE, 1] + 1
        ended = done + _call[self._add, _FAILED, 0]
        begun = _call[self._add, _BEGUN, 0]
        if ended > begun:
            _call[self._add, _DONE, -1]
            raise ValueError("task_done() called too many times")
        if done > _call[self._add, _TAKEN, 0]:
            # This call finishes a task whose receiver died before counting the task as taken.
            _call[self._add, _TAKEN, 1]
        if ended == begun:
            self._count_values[_ALL_DONE_AT] = begun

    def join(self) -> None:
        """Waits until `task_done` has been called for every object that was put."""
        started, awaited = time.monotonic(), self._add(_BEGUN, 0)
        last, probes = None, 0
        while self._add(_ALL_DONE_AT, 0) < awaited:
            counts = [self._add(count, 0) for count in (_DONE, _TAKEN, _FAILED, _BEGUN)]
            done, taken, failed, begun = counts
            if done + failed >= begun:
                return
            if counts != last or done < taken or self._channel is None:
                last, probes = counts, 0
            # By the second probe, each `put` that was counted has ended. By the third probe, each
            # `get` that could have emptied the queue since then has ended too.
            elif probes == 3:
                self._count_values[_ALL_DONE_AT] = begun
                return
            elif not self.empty():
                probes = 0
            else:
                # The topic is full while a call from before the last probe is in progress.
                with contextlib.suppress(Full):
                    self._calls.put_nowait(None)
                    probes += 1
            time.sleep(min((time.monotonic() - started) / 20, 0.01))
