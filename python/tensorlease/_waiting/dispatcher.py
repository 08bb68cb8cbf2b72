# SPDX-License-Identifier: Apache-2.0
"""Suspends the tasks of an event loop until their channels are ready.

A loop has one dispatcher for each domain in which it waits. The dispatcher owns a bell, and a line
of waiting tasks for each condition. It only resumes tasks: each task takes or sends its message
itself, and awaits nothing afterwards, so a cancellation finds the call either undone or over.

Each line is armed on the bell, or else a call of `_dispatch` is scheduled.
"""

import asyncio
import math
import os
import threading
import time
import traceback
import weakref
from collections import OrderedDict
from contextvars import Context
from queue import Empty, Full
from typing import Any

from tensorlease._errors import DeadlineError
from tensorlease._native import _Bell, _call, _Watch

# A task whose calls never have to wait lets the loop's other work run this often.
_LONGEST_RUN = 0.001
# A call that may not wait still gives a lock's holder 250 ms. The next attempt is then put off.
_SLOW_CALL = 0.2
_BACK_OFF_SECONDS = 1.0


class _ThreadState(threading.local):
    resumed_at = 0.0

    def __init__(self) -> None:
        # For a watch's key, this has a token of the last call that is letting the loop run.
        self.last_to_pause: dict[int, object] = {}


_thread = _ThreadState()
# Only its loop keeps a dispatcher alive, so closing the loop closes the bell.
_dispatchers: "weakref.WeakValueDictionary[tuple[int, int], _Dispatcher]"


def _forget_dispatchers() -> None:
    global _dispatchers
    _dispatchers = weakref.WeakValueDictionary()


_forget_dispatchers()
os.register_at_fork(after_in_child=_forget_dispatchers)


class _Turn(asyncio.Future[None]):
    """A future that can resume its task at once, where `set_result` takes a pass of the loop."""

    __slots__ = ("_resume", "_resume_in")

    def add_done_callback(self, callback: Any, /, *, context: Any = None) -> None:
        self._resume = callback
        self._resume_in: Context = context
        super().add_done_callback(callback, context=context)

    def resume(self) -> None:
        """Only a callback of the loop may call this, since tasks cannot be nested."""
        if self.done():
            return
        # A signal handler that raised between these steps would leave the task asleep for good.
        _call[self.remove_done_callback, self._resume]
        _call[self.set_result, None]
        _call[self._resume_in.run, self._resume, self]


class _Dispatcher:
    """Only the thread that runs the loop may use its dispatcher."""

    def __init__(self, loop: asyncio.AbstractEventLoop, watch: _Watch) -> None:
        self._loop, self._key = loop, (id(loop), watch.domain_key)
        self._bell = _Bell(watch)
        self._descriptor = self._bell.fileno()
        self._is_open = True
        # Both dicts have the key of each watch for which some task waits.
        self.lines: dict[int, OrderedDict[_Turn, None]] = {}
        self._watches: dict[int, _Watch] = {}
        loop.call_later(_Bell.CHECK_SECONDS, self._check)
        loop.add_reader(self._descriptor, self._dispatch)
        _dispatchers[self._key] = self

    def join(self, watch: _Watch, turn: _Turn, first: bool) -> None:
        key = watch.key
        if key not in self.lines:
            self._watches[key] = watch
            self.lines[key] = OrderedDict()
            if self._bell.arm(watch):
                self._loop.call_soon(self._dispatch)
        self.lines[key][turn] = None
        if first:
            self.lines[key].move_to_end(turn, last=False)

    def leave(self, key: int, turn: _Turn) -> None:
        if line := self.lines.get(key):
            line.pop(turn, None)
        if not line:
            self.lines.pop(key, None)
            self._watches.pop(key, None)

    def _dispatch(self) -> None:
        # Tasks are served before the bell is drained, which spares them two system calls.
        for key in _Watch.select_ready(self._watches.values()):
            self._serve(key)
        if not self._bell.drain():
            self._close()
        elif self._bell.arm_all(self._watches.values()):
            self._loop.call_soon(self._dispatch)

    def _serve(self, key: int) -> None:
        """Resumes a line's tasks one by one while it is ready, and each of them at most once.

        This keeps no reference to the watch, since a task may go on to drop the channel.
        """
        line = self.lines.get(key)
        if not line:
            self._watches.pop(key, None)  # A signal handler may have cut `leave` short.
            self.lines.pop(key, None)
            return
        turns_left = len(line)
        while True:
            turn = next(iter(line))
            turn.resume()
            if turn in line:  # A cancelled task has not left yet.
                self.leave(key, turn)
            turns_left -= 1
            if not (turns_left and line and self._watches[key].is_ready()):
                return

    def _check(self) -> None:
        """Notices deaths, for which nobody rings, and closes a bell that has no more use."""
        if not self.lines:
            self._close()
        elif self._is_open:
            self._loop.call_later(_Bell.CHECK_SECONDS, self._check)
            self._dispatch()

    def _close(self) -> None:
        """Tasks still wait only if the program has closed the bell. They move to a new one."""
        if not self._is_open:
            return
        self._is_open = False
        _dispatchers.pop(self._key, None)
        self._loop.remove_reader(self._descriptor)
        self._bell.close()
        for line in self.lines.values():
            for turn in line:
                self._loop.call_soon(turn.resume)


async def call_when_ready(watch: _Watch, deadline: float, call: tuple[Any, ...]) -> Any:
    """Returns `_call[call]`, which is a call that does not wait, once `watch` lets it succeed.

    The call raises `Empty`, `Full` or `DeadlineError` if it would have to wait. It is made once
    more when `time.monotonic()` reaches `deadline`, and its error is then raised.
    """
    loop = asyncio.get_running_loop()
    key, dispatcher_key = watch.key, (id(loop), watch.domain_key)
    last_to_pause = _thread.last_to_pause
    # A call pauses behind an earlier one that has paused, or it would overtake that call.
    if key in last_to_pause or time.monotonic() - _thread.resumed_at > _LONGEST_RUN:
        token = last_to_pause[key] = object()
        await asyncio.sleep(0)
        if last_to_pause.get(key) is token:
            del last_to_pause[key]
        _thread.resumed_at = time.monotonic()

    dispatcher = _dispatchers.get(dispatcher_key)
    has_turn = (dispatcher is None or key not in dispatcher.lines) and watch.is_ready()
    while True:
        is_late = deadline != math.inf and time.monotonic() >= deadline
        if has_turn or is_late:
            # No cleanup follows the call, since a signal handler could raise there.
            try:
                return _call[call]
            except (Empty, Full, DeadlineError) as error:
                if is_late or not is_from_the_call(error):
                    raise
            if time.monotonic() - _thread.resumed_at > _SLOW_CALL:
                await back_off(deadline)

        dispatcher = _dispatchers.get(dispatcher_key) or _Dispatcher(loop, watch)
        turn, timer = _Turn(loop=loop), None
        try:
            # A task whose message went to another process keeps its place.
            dispatcher.join(watch, turn, first=has_turn)
            if deadline != math.inf:
                timer = loop.call_later(deadline - time.monotonic(), turn.resume)
            await turn
        finally:
            dispatcher.leave(key, turn)
            if timer is not None:
                timer.cancel()
        has_turn = True
        _thread.resumed_at = time.monotonic()


async def back_off(deadline: float) -> None:
    """Gives the loop to other tasks, after a stopped member's lock has held it up."""
    await asyncio.sleep(min(_BACK_OFF_SECONDS, deadline - time.monotonic()))


def is_from_the_call(error: Exception) -> bool:
    """Returns false for an error of a signal handler, or of Python code that unpickling ran."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return innermost.f_code is call_when_ready.__code__
