# SPDX-License-Identifier: Apache-2.0
"""Sending by reference the numpy arrays that a domain has made or delivered, and their views.

All other arrays are values, as in the standard library. That includes the `numpy()` of a shared
torch tensor, which a program that was written for torch expects to be copied.
"""

import sys
from multiprocessing.context import get_spawning_popen
from typing import Any

from tensorlease import _arrays, _native
from tensorlease._native import Tensor
from tensorlease._serialization import transport

# A chain of bases is short, but a class may define `base` as it likes.
_LONGEST_CHAIN = 32


def find_types() -> tuple[type, ...]:
    return _arrays.find_types("numpy", "ndarray")


def is_domain_array(array: Any) -> bool:
    """Returns whether the array's chain of bases ends in a `tensorlease.Tensor`."""
    owner = array
    for _ in range(_LONGEST_CHAIN):
        if owner is None or isinstance(owner, Tensor):
            break
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return isinstance(owner, Tensor)


def reduce(array: Any) -> Any:
    """Reduces a domain's array for a new process, or for a queue or a pipe of ours.

    A standard queue or a manager gets a copy, since a reference would be lost with its sender.
    """
    if transport.local.send_context is None and get_spawning_popen() is None:
        return NotImplemented
    ndarray, kind = sys.modules["numpy"].ndarray, type(array)
    pickles_itself = any(
        getattr(kind, name) is not getattr(ndarray, name)
        for name in (() if kind is ndarray else ("__reduce__", "__reduce_ex__", "__setstate__"))
    )
    if pickles_itself or not is_domain_array(array) or array.size == 0:
        return NotImplemented

    steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    offset = -sum(step for step in steps if step < 0)
    address = array.__array_interface__["data"][0] - offset
    data = _native._find_bytes(address, sum(map(abs, steps)) + array.itemsize)
    if data is None:
        return NotImplemented
    if not array.flags.writeable:
        data = _native._read_only(data)
    return _rebuild, (ndarray, kind, array.shape, array.dtype, data, offset, array.strides)


def _rebuild(ndarray: Any, *arguments: Any) -> Any:
    return ndarray.__new__(*arguments)
