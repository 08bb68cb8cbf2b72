# SPDX-License-Identifier: Apache-2.0
"""Sending a JAX array as a numpy array, which the codec puts in shared memory.

JAX's pickle has the bytes of `numpy.asarray(array)`, and gives them to `jax.device_put`. These
reducers differ only in how the bytes travel, so an array arrives as its pickle would: whole, on the
receiver's default device, and not committed to that device.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

from tensorlease import _arrays, _threads
from tensorlease._serialization import transport


def view_on_host(obj: Any) -> Any:
    """Returns a new numpy view of a JAX array that is on CPUs, and any other object as it is."""
    if type(obj) not in _arrays.find_jax_types() or obj.is_deleted():
        return obj
    if any(device.platform != "cpu" for device in obj.devices()):
        return obj
    # The receiver's `device_put` would copy any other order. The view is new because JAX keeps the
    # array into which it gathers shards, and the message may also have that array.
    return sys.modules["numpy"].asarray(obj, order="C").view()


def reduce_by_copy(array: Any) -> Any:
    """Reduces an array for a native channel, where a C++ receiver finds it under its key."""
    context = transport.local.send_context
    if context is None or (view := view_on_host(array)) is array:
        return NotImplemented
    context.name_stand_in(array, view)
    return _rebuild_or_warn, (view, array.weak_type)


def reduce_for_drop_in(array: Any) -> Any:
    """Reduces an array for a queue or a pipe of ours, which sends the view as a value."""
    if transport.local.send_context is None or get_spawning_popen() is not None:
        return NotImplemented
    view = view_on_host(array)
    return NotImplemented if view is array else (_rebuild, (view, array.weak_type))


def _rebuild(view: Any, weak_type: bool) -> Any:
    jax = _threads.import_uninterrupted("jax")
    return _find_weak_put(jax)(view) if weak_type else jax.device_put(view)


@functools.cache
def _find_weak_put(jax: Any) -> Callable[[Any], Any]:
    """Returns a `device_put` that gives a weak type, which only JAX's unpickling can do.

    The function in JAX's pickles makes a numpy array by a given call, and sets that array's state.
    """
    numpy = sys.modules["numpy"]
    reconstruct = jax.device_put(numpy.zeros(0, "int8")).__reduce__()[0]
    filled = type("Filled", (numpy.ndarray,), {"__setstate__": lambda _self, _state: None})
    return lambda view: reconstruct(view.view, (filled,), None, {"weak_type": True})


def _rebuild_or_warn(view: Any, weak_type: bool) -> Any:
    array = _rebuild(view, weak_type)
    if array.dtype != view.dtype:
        warnings.warn(
            f"JAX narrowed a received array from {view.dtype} to {array.dtype}, "
            "because this process has not set jax_enable_x64",
            RuntimeWarning,
            stacklevel=1,
        )
    return array
