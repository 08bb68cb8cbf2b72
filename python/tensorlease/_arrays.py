# SPDX-License-Identifier: Apache-2.0
"""Recognises the arrays, dtypes and devices of torch and numpy, without importing either."""

import re
import sys
from typing import Any

from tensorlease import _native
from tensorlease._errors import InvalidArgumentError

# The pickles of release 0.1.0 name this module for these two classes.
from tensorlease._messages import CatalogEntry, Message  # noqa: F401

# These are the values of the native module's `Library`.
_TENSORLEASE, _TORCH, _NUMPY = range(3)


def _is_in_domain(address: int) -> bool:
    return _native._is_lent(address) or _native._is_born_shared(address)


def is_shared(array: object) -> bool:
    """Returns whether an array's elements are in a domain.

    Sending such an array within its domain copies nothing. `array` is anything with DLPack or the
    buffer protocol, and any other object raises `TypeError`.
    """
    if isinstance(array, _native.Tensor):
        return True
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return array.layout == torch.strided and _is_in_domain(array.data_ptr())
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        # DLPack and the buffer protocol each lack some of numpy's dtypes.
        return _is_in_domain(array.__array_interface__["data"][0])
    try:
        _native.from_dlpack(array)
    except (ValueError, BufferError):
        return False
    return True


def parse_dtype(dtype: Any) -> tuple[str, int]:
    """Returns the name of a dtype, and the library whose arrays the dtype asks for."""
    if isinstance(dtype, str):
        return dtype, _TENSORLEASE
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(dtype, torch.dtype):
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
