# SPDX-License-Identifier: Apache-2.0
"""Names signals, recognises a handler's exception, and keeps the message that it interrupted."""

import contextlib
import functools
import inspect
import os
import signal
import sys
import traceback
from types import FrameType
from typing import Any

from tensorlease import _native

_INTERRUPTS_ENTRY = sys.version_info[:2] == (3, 14)


class _SafeEntry:
    """Enters by a Python function, after which no handler runs, and leaves by the native call."""

    __slots__ = ("__exit__", "_enter")

    def __init__(self, manager: Any) -> None:
        self._enter, self.__exit__ = manager.__enter__, manager.__exit__

    def __enter__(self) -> Any:
        return _native._call[self._enter]


def signal_safe(manager: Any) -> Any:
    """Wraps a native context manager, such as a lock, so that `with` always leaves what it enters.

    Python 3.14 alone runs signal handlers between a native `__enter__` and the start of the block.
    """
    return _SafeEntry(manager) if _INTERRUPTS_ENTRY else manager


def name_of(number: int) -> str:
    """Returns a name such as SIGKILL. Most real-time signals have only a number."""
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def is_interrupted() -> bool:
    """Returns whether a signal handler raised the exception that is being handled."""
    error = sys.exception()
    return error is not None and is_from_handler(error)


def is_from_handler(error: BaseException) -> bool:
    """Returns whether a signal handler raised this exception, or an exception that caused it."""
    handlers = [*filter(callable, map(signal.getsignal, range(1, signal.NSIG)))]
    # A handler that raised has ended, so running frames are skipped. Reading the variables of a
    # running frame would also keep their objects alive.
    running = {id(frame) for frame, _ in traceback.walk_stack(inspect.currentframe())}
    causes: list[BaseException | None] = [error]
    while (cause := causes[-1]) is not None and all(cause is not seen for seen in causes[:-1]):
        if isinstance(cause, KeyboardInterrupt):
            return True
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if id(frame) in running:
                continue
            # A handler may delete its arguments, or install another handler, but hardly does both.
            if _has_arguments_of_handler(frame) or any(_is_call_of(one, frame) for one in handlers):
                return True
        causes.append(cause.__cause__)
    return False


def _is_call_of(handler: Any, frame: FrameType) -> bool:
    """Returns whether `frame` belongs to a call of `handler`."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not hasattr(handler, "__code__"):
        handler = handler.__call__
    if getattr(handler, "__code__", None) is not (code := frame.f_code):
        return False
    # The functions that one decorator wraps share their code, as do the methods of two objects.
    bound = {}
    for name, cell in zip(code.co_freevars, handler.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            bound[name] = cell.cell_contents
    if inspect.ismethod(handler) and code.co_argcount:
        bound[code.co_varnames[0]] = handler.__self__
    return all(frame.f_locals.get(name, value) is value for name, value in bound.items())


def _has_arguments_of_handler(frame: FrameType) -> bool:
    """Returns whether a frame was passed the frame that it interrupted, as a handler's is."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if isinstance(others := values.get(rest or ""), tuple):
        arguments += others
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


@functools.cache
def send_again_at_exit() -> None:
    """Arranges that the messages which this process gave back go to other receivers at its exit."""
    from multiprocessing import util

    # Unlike `atexit`, this also runs in a child of multiprocessing.
    util.Finalize(None, _native._send_again, exitpriority=0)


os.register_at_fork(after_in_child=send_again_at_exit.cache_clear)
