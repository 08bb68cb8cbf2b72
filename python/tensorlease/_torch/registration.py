# SPDX-License-Identifier: Apache-2.0
"""Registers the reducers of torch and numpy with the picklers, without importing either library.

The package imports this module. Torch's reducers are imported when a message first needs them.
"""

import copyreg
import functools
import sys
from typing import Any

from tensorlease import _threads
from tensorlease._serialization import ndarrays, pickling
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
    return () if torch is None else _types_of(torch)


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


pickling.register_reducer(pickling.COPY, _find_torch_types, _reduce_by_copy)
pickling.register_reducer(pickling.SNAPSHOT, _find_torch_types, _reduce_by_snapshot)
pickling.register_reducer(pickling.IN_PLACE, ndarrays.find_types, _reduce_ndarray)
