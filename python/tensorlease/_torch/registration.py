# SPDX-License-Identifier: Apache-2.0
"""Registers torch's reducers with the pickler, without importing torch.

The package imports this module. The reducers are imported when a message first needs them.
"""

import functools
import sys
from typing import Any

from tensorlease import _threads
from tensorlease._serialization import pickling


def _find_types() -> tuple[type, ...]:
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


pickling.register_copy_reducer(_find_types, _reduce_by_copy)
