# SPDX-License-Identifier: Apache-2.0
"""Registers the reducers of torch, numpy and JAX with the picklers, without importing any of them.

The package imports this module. Torch's reducers are imported when a message first needs them.
"""

import copyreg
import functools
import sys
from typing import Any

from tensorlease import _arrays, _threads
from tensorlease._serialization import jax_arrays, ndarrays, pickling
from tensorlease._torch import compat, patches

REDUCER_TABLES = (compat.forking_reducers, copyreg.dispatch_table)


def registered_reducer(kind: type) -> Any:
    """Returns the reducer that the pickler of `multiprocessing` has for a class, or None."""
    return compat.forking_reducers.get(kind) or copyreg.dispatch_table.get(kind)


def override_forking_pickler() -> None:
    """Makes the pickler of `multiprocessing` ask the reducers of the in-place policy first."""
    patches.PICKLER_OVERRIDE.apply(pickling.make_reducer_override())


def _find_torch_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    try:
        return () if torch is None else _types_of(torch)
    except AttributeError:  # Another thread is still importing torch.
        return ()


@functools.cache
def _types_of(torch: Any) -> tuple[type, ...]:
    return torch.Tensor, torch.UntypedStorage, torch.TypedStorage, torch.Event, torch.cuda.Event


@functools.cache
def _load_reducers() -> Any:
    return _threads.import_uninterrupted("tensorlease._torch.reducers")


def _reduce_by_copy(obj: object) -> Any:
    return _load_reducers().reduce_by_copy(obj)


def _reduce_by_snapshot(obj: object) -> Any:
    return _load_reducers().reduce_by_snapshot(obj)


def _reduce_ndarray(array: Any) -> Any:
    return NotImplemented if registered_reducer(type(array)) else ndarrays.reduce(array)


def _reduce_jax_by_copy(array: Any) -> Any:
    is_registered = type(array) in copyreg.dispatch_table
    return NotImplemented if is_registered else jax_arrays.reduce_by_copy(array)


def _reduce_jax_for_drop_in(array: Any) -> Any:
    # JAX's own pickle passes through no reducer for numpy's arrays.
    is_registered = any(map(registered_reducer, (type(array), *ndarrays.find_types())))
    return NotImplemented if is_registered else jax_arrays.reduce_for_drop_in(array)


pickling.register_reducer(pickling.COPY, _find_torch_types, _reduce_by_copy)
pickling.register_reducer(pickling.SNAPSHOT, _find_torch_types, _reduce_by_snapshot)
pickling.register_reducer(pickling.IN_PLACE, ndarrays.find_types, _reduce_ndarray)
pickling.register_reducer(pickling.COPY, _arrays.find_jax_types, _reduce_jax_by_copy)
pickling.register_reducer(pickling.IN_PLACE, _arrays.find_jax_types, _reduce_jax_for_drop_in)
pickling.register_reducer(pickling.SNAPSHOT, _arrays.find_jax_types, _reduce_jax_for_drop_in)
