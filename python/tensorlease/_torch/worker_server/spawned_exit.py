# SPDX-License-Identifier: Apache-2.0
"""Ends a worker as a spawned interpreter ends, but without taking the preloaded libraries apart.

That would take longer than a short epoch, and the loader waits for its workers to end.
"""

import contextlib
import ctypes
import gc
import io
import sys
import threading
from typing import Any

from tensorlease._torch import compat

# Files are closed in the order of these numbers. A compressed file is in the last class only.
_FILE_LAYERS = (
    (io.TextIOBase, 1),
    (io.BufferedWriter, 3),
    (io.BufferedRandom, 3),
    (io.FileIO, 4),
    (io.IOBase, 2),
)


def skip_teardown_of_libraries() -> None:
    """Makes an exit skip the native destructors of what is loaded now, and torch's finalizers.

    Native exit handlers run in the reverse order of their registration, so those that the worker
    registers still run before these two, which flush C's streams and end the process.
    """
    libc = ctypes.CDLL(None)
    if on_exit := getattr(libc, "on_exit", None):
        on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)
    for finalizer in list(compat.finalizers):
        # These only remove operators from torch's tables.
        if (call := finalizer.peek()) and getattr(call[1], "__module__", "") == "torch.library":
            finalizer.atexit = False


def exit_quickly(code: int) -> None:
    """Runs the exit handlers and the finalizers of what the worker has made, and flushes its files.

    It returns if a daemon thread runs, since only the interpreter's own exit can stop that thread.
    """
    # The collector does not list the preloaded objects for as long as they are frozen.
    objects = _with_finalizers(gc.get_objects())
    gc.unfreeze()
    if threading.active_count() > 1:
        return
    gc.disable()
    compat.run_exit_handlers()
    objects += _with_finalizers(gc.get_objects(generation=0))
    for each in sorted(objects, key=_order_of):
        # The program's own kind of stream may lead to a file that is about to be closed.
        flush_streams()
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(each))
    flush_streams()
    ctypes.pythonapi.exit(code)


def _with_finalizers(objects: list[Any]) -> list[Any]:
    kinds = {kind for kind in set(map(type, objects)) if hasattr(kind, "__del__")}
    return [each for each in objects if type(each) in kinds]


def _order_of(value: object) -> int:
    """An object may write to a file as it is finalized, and a file writes to the layer below."""
    return next((order for kind, order in _FILE_LAYERS if issubclass(type(value), kind)), 0)


def flush_streams() -> None:
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
