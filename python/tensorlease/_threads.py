# SPDX-License-Identifier: Apache-2.0
"""Starting threads and waiting for them, where a signal handler may raise.

A handler that raises inside the standard library's `Event.wait`, `Thread.start` or `Thread.join`
can leave a lock held for ever, or have a running thread taken for one that has ended.
"""

import _thread
import threading
from queue import Empty, SimpleQueue

from tensorlease._native import _call

_SECONDS_TO_START = 1.0


class Latch:
    """A `threading.Event` that is never cleared, and has no lock."""

    def __init__(self) -> None:
        self._is_set = False
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._wakeups.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        if self._is_set:
            return True
        try:
            self._wakeups.get(timeout is None or timeout > 0, timeout)
        except Empty:
            pass
        finally:
            # Each waiter wakes the next.
            if self._is_set:
                self._wakeups.put(None)
        return self._is_set


def start(thread: threading.Thread) -> bool:
    """Starts `thread` from another thread, as handlers run only on the main one.

    Returns false if no thread is to be had, as at exit. The thread may start although this raises.
    """
    answers: SimpleQueue[bool] = SimpleQueue()

    def start_and_answer() -> None:
        try:
            thread.start()
        except RuntimeError:
            answers.put(False)
        else:
            answers.put(True)

    try:
        _call[_thread.start_new_thread, start_and_answer, ()]
    except RuntimeError:
        return False
    try:
        return answers.get(timeout=_SECONDS_TO_START)
    except Empty:  # The caller may be a finalizer that interrupted `threading`, with its lock held.
        return True
