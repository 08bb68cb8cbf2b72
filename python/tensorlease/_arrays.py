# SPDX-License-Identifier: Apache-2.0
"""Recognises the arrays, dtypes and devices of other libraries, without importing any of them."""

import re
import sys
from typing import Any

from tensorlease import _native
from tensorlease._errors import InvalidArgumentError

# The pickles of release 0.1.0 name this module for these two classes.
from tensorlease._messages import CatalogEntry, Message  # noqa: F401

# These are the values of the native module's `Library`.
_TENSORLEASE, _TORCH, _NUMPY = range(3)
_JAX_MODULE = "jax._src.array"


def find_types(module: str, name: str) -> tuple[type, ...]:
    """Returns a library's class, unless nobody has imported it or a thread is still doing so."""
    kind = getattr(sys.modules.get(module), name, None)
    return () if kind is None else (kind,)


def find_jax_types() -> tuple[type, ...]:
    """Returns the class of JAX's arrays, not of its tracers or keys, if JAX is imported."""
    return find_types(_JAX_MODULE, "ArrayImpl") if _JAX_MODULE in sys.modules else ()


def _is_in_domain(address: int) -> bool:
    return _native._is_lent(address) or _native._is_born_shared(address)


def is_shared(array: object) -> bool:
    """Returns whether an array's elements are in a domain.

    Sending such an array within its domain copies nothing. `array` is anything with DLPack or the
    buffer protocol, and any other object raises `TypeError`.
    """
    if isinstance(array, _native.Tensor):
        return True
    known: Any = array
    if isinstance(array, find_types("torch", "Tensor")):
        return known.layout == sys.modules["torch"].strided and _is_in_domain(known.data_ptr())
    if isinstance(array, find_types("numpy", "ndarray")):
        # DLPack and the buffer protocol each lack some of numpy's dtypes.
        return _is_in_domain(known.__array_interface__["data"][0])
    if isinstance(array, find_jax_types()):
        # DLPack lacks sharded arrays, and some of JAX's dtypes.
        shards = known.addressable_shards
        return all(_is_in_domain(shard.data.unsafe_buffer_pointer()) for shard in shards)
    try:
        _native.from_dlpack(array)
    except (ValueError, BufferError):
        return False
    return True


def parse_dtype(dtype: Any) -> tuple[str, int]:
    """Returns the name of a dtype, and the library whose arrays the dtype asks for."""
    if isinstance(dtype, str):
        return dtype, _TENSORLEASE
    numpy = sys.modules.get("numpy")
    if isinstance(dtype, find_types("torch", "dtype")):
        return str(dtype).removeprefix("torch."), _TORCH
    if numpy is not None and (
        isinstance(dtype, numpy.dtype)
        or (isinstance(dtype, type) and issubclass(dtype, numpy.generic))
    ):
        dtype = numpy.dtype(dtype)
        return dtype.name if dtype.isnative else dtype.str, _NUMPY
    raise TypeError(f"expected a torch dtype, a numpy dtype or the name of one, not {dtype!r}")


def parse_device(device: object, for_torch: bool) -> int | None:
    """Returns the GPU's number for "cuda", "cuda:N" or a `torch.device`, and None for "cpu"."""
    name = str(device)
    if name == "cpu":
        return None
    if name == "cuda":
        return int(sys.modules["torch"].cuda.current_device()) if for_torch else 0
    if not re.fullmatch("cuda:[0-9]{1,4}", name):
        raise InvalidArgumentError(f"the device is {device!r}, not 'cpu', 'cuda' or 'cuda:N'")
    return int(name.removeprefix("cuda:"))
