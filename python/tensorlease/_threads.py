# SPDX-License-Identifier: Apache-2.0
"""Starting threads and waiting for them safely, when a signal handler may raise at any moment.

A handler that raises inside the standard library's `Event.wait`, `Thread.start` or `Thread.join`
can leave a lock held for ever, or can make a running thread look as if it had ended.
"""

import _thread
import atexit
import importlib
import os
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from types import ModuleType

from tensorlease._native import _call

_SECONDS_TO_START = 1.0
_SECONDS_TO_FINISH_AT_EXIT = 30.0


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


# Each latch belongs to work that `run_uninterrupted` has started and has not seen end.
_unfinished: list[Latch] = []
os.register_at_fork(after_in_child=_unfinished.clear)


@atexit.register
def _finish_before_exit() -> None:
    """The process could crash at exit if a thread were ended in the middle of importing torch."""
    for work in _unfinished:
        work.wait(_SECONDS_TO_FINISH_AT_EXIT)


def start(thread: threading.Thread) -> bool:
    """Starts `thread` from another thread, since signal handlers run only on the main thread.

    Returns False if no thread can be started, as at exit. If a handler interrupts this function,
    the thread may start all the same.
    """
    results: SimpleQueue[bool] = SimpleQueue()

    def start_and_report() -> None:
        try:
            thread.start()
        except RuntimeError:
            results.put(False)
        else:
            results.put(True)

    try:
        _call[_thread.start_new_thread, start_and_report, ()]
    except RuntimeError:
        return False
    try:
        return results.get(timeout=_SECONDS_TO_START)
    except Empty:  # The caller may be a finalizer that interrupted `threading`, with its lock held.
        return True


def run_uninterrupted(work: Callable[[], object]) -> None:
    """Runs work that must not be repeated or left half done, on a thread that runs no handlers.

    A signal handler can interrupt the wait for the work. The work then goes on, and the next call
    of this function waits for it first.
    """
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        work()
        return
    while _unfinished:
        _unfinished[-1].wait()
        _unfinished.pop()
    done, errors = Latch(), []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    try:
        _call[_thread.start_new_thread, run, ()]
    except RuntimeError:  # No thread can be started, as at exit.
        run()
    _unfinished.append(done)
    done.wait()
    _unfinished.clear()
    if errors:
        raise errors.pop()


def import_uninterrupted(name: str) -> ModuleType:
    """Imports a module. Torch and numpy cannot be imported again after an interrupted attempt."""
    # An unfinished import is in `sys.modules` already. This thread must not wait for it inside
    # importlib, where a handler that raises can leave the global import lock held.
    if _unfinished or name not in sys.modules:
        run_uninterrupted(lambda: importlib.import_module(name))
    return importlib.import_module(name)
