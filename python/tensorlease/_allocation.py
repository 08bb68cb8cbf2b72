# SPDX-License-Identifier: Apache-2.0
"""Hooks the allocators of torch and numpy, so that they can make their arrays in a domain.

Importing this module adds `allocating` to `Domain`. _native.pyi has its docstring.
"""

import functools
import re
import sys
from contextlib import AbstractContextManager

from tensorlease import _fallbacks, _native
from tensorlease._native import Domain

# The hook relies on the layout of a C++ class, which only these versions are known to have.
OLDEST_TORCH, NEWEST_TORCH = (2, 6), (2, 16)
_TENSORS = "allocating tensors, which are then copied when they are sent"


@functools.cache
def knows_torch(version: str) -> bool:
    """Returns whether the allocator of that torch may be hooked. If not, this records why."""
    if OLDEST_TORCH <= tuple(map(int, re.findall("[0-9]+", version)[:2])) <= NEWEST_TORCH:
        return True
    _fallbacks.leave_to_torch(_TENSORS, f"the allocator of torch {version} is not known")
    return False


def hook_torch() -> None:
    """Hooks torch's allocator for the whole process, if torch has been imported."""
    version = getattr(sys.modules.get("torch"), "__version__", None)
    if version is not None and knows_torch(str(version)) and not _native._hook_torch_allocator():
        _fallbacks.leave_to_torch(
            _TENSORS, "torch's CPU allocator has been replaced, or is not laid out as expected"
        )


def hook_numpy() -> None:
    """Hooks numpy's allocator for this thread, if numpy has been imported."""
    if hasattr(sys.modules.get("numpy"), "ndarray") and not _native._hook_numpy_allocator():
        _fallbacks.leave_to_torch(
            "allocating numpy arrays, which are then copied when they are sent",
            "the program has set a memory handler, or numpy is older than 1.22",
        )


def allocating(self: Domain) -> AbstractContextManager[None]:
    hook_torch()
    hook_numpy()
    return _native._Allocating(self, for_worker=False)


allocating.__qualname__ = "Domain.allocating"
allocating.__doc__ = _native._docstring(allocating.__qualname__)
Domain.allocating = allocating  # type: ignore[method-assign]
