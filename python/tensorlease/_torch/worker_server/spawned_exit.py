# SPDX-License-Identifier: Apache-2.0
"""Ends a worker as a spawned interpreter ends, but without taking the preloaded libraries apart.

That would take longer than a short epoch, and the loader waits for its workers to end.
"""

import contextlib
import ctypes
import gc
import io
import itertools
import multiprocessing
import sys
import sysconfig
import threading
import types
from typing import Any

from tensorlease._torch import compat, patches

_HAS_GENERATIONS = not sysconfig.get_config_var("Py_GIL_DISABLED")
_KEPT_FOR_FINALIZERS = type, types.ModuleType, types.FunctionType, str, int, float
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


def exit_quickly(code: int, preloaded: set[str]) -> None:
    """Runs the exit handlers, and destroys what the worker has made, in the interpreter's order.

    It returns if nothing is preloaded, or if a daemon thread runs, which only the interpreter's own
    exit can stop.
    """
    if "torch" not in preloaded or threading.active_count() > 1:
        gc.unfreeze()
        return
    gc.disable()
    # The collector does not list the preloaded objects for as long as they are frozen.
    objects = gc.get_objects()
    gc.unfreeze()
    objects += _run_exit_handlers()
    _freeze_all_but(objects)
    del objects
    flush_streams()
    # As in the interpreter, this collection puts owners first in the order of finalization.
    gc.collect()
    # The process object and torch's description of the worker may still have the dataset.
    vars(multiprocessing.current_process()).pop("_args", None)
    patches.WORKER_INFO.apply(None)
    patches.forget_modules(sys.modules.keys() - preloaded | {"__main__", "__mp_main__"})
    gc.collect()
    _clear_surviving_globals()
    gc.collect()
    # Only the preloaded libraries refer to what is left.
    for each in sorted(_with_finalizers(gc.get_objects()), key=_order_of):
        # The program's own kind of stream may lead to a file that is about to be closed.
        flush_streams()
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(each))
    flush_streams()
    ctypes.pythonapi.exit(code)


def _run_exit_handlers() -> list[Any]:
    """Returns the objects that the handlers have made. Without a GIL there are no generations."""
    older = [] if _HAS_GENERATIONS else gc.get_objects()
    compat.run_exit_handlers()
    known = {id(older), *map(id, older)}
    return [each for each in gc.get_objects(generation=0) if id(each) not in known]


def _freeze_all_but(objects: list[Any]) -> None:
    """Hides all other objects from the collector. A freeze passes over an untracked object."""
    call = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    untrack = call(("PyObject_GC_UnTrack", ctypes.pythonapi))
    track = call(("PyObject_GC_Track", ctypes.pythonapi))
    for each in filter(gc.is_tracked, objects):
        untrack(id(each))
    gc.freeze()
    # Tracking an object twice would abort the process.
    for each in itertools.filterfalse(gc.is_tracked, objects):
        track(id(each))


def _clear_surviving_globals() -> None:
    """Drops the data of the worker's modules that a preloaded library keeps alive, last first."""
    tables = [each for each in gc.get_objects() if type(each) is dict and "__builtins__" in each]
    for table in tables:
        if str(table.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
            continue
        for name in reversed([*table]):
            is_special = str(name).startswith("__")
            if not is_special and not issubclass(type(table.get(name)), _KEPT_FOR_FINALIZERS):
                table[name] = None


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
