# SPDX-License-Identifier: Apache-2.0
"""Telling a signal handler's exception from others, and keeping the message that it interrupted."""

import functools
import inspect
import os
import signal
import sys
import traceback
from types import CodeType, FrameType

from tensorlease import _native


def is_interrupted() -> bool:
    """Whether a signal handler raised the exception that is being handled."""
    error = sys.exception()
    return error is not None and is_from_handler(error)


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised this exception, or the one that caused it."""
    handlers = {_code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)}
    # A handler that raised has ended. Reading a running frame's variables would also keep them.
    running = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe())}
    causes: list[BaseException | None] = [error]
    while (cause := causes[-1]) is not None and all(cause is not seen for seen in causes[:-1]):
        if isinstance(cause, KeyboardInterrupt):
            return True
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if id(frame) in running:
                continue
            # A handler may delete its arguments, or put another in its place, but hardly both.
            if frame.f_code in handlers or _has_arguments_of_handler(frame):
                return True
        causes.append(cause.__cause__)
    return False


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _has_arguments_of_handler(frame: FrameType) -> bool:
    """A handler is passed the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if isinstance(others := values.get(rest or ""), tuple):
        arguments += others
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


@functools.cache
def send_again_at_exit() -> None:
    """For the native module: leaves to other receivers what this process has given back."""
    from multiprocessing import util

    # Unlike `atexit`, this also runs in a child of multiprocessing.
    util.Finalize(None, _native._send_again, exitpriority=0)


os.register_at_fork(after_in_child=send_again_at_exit.cache_clear)
