# SPDX-License-Identifier: Apache-2.0
"""Arrays of any library, without importing one that the program has not."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tensorlease import _native
from tensorlease._errors import InvalidArgumentError

# The values of the native module's `Library`.
_TENSORLEASE, _TORCH, _NUMPY = range(3)


class Message(dict[str, Any]):
    """Named tensors and a payload of bytes, as C++ sends and receives them."""

    payload: bytes

    def __init__(
        self, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), payload: bytes = b""
    ) -> None:
        super().__init__(tensors)
        self.payload = payload

    def __repr__(self) -> str:
        return f"tensorlease.Message({super().__repr__()}, payload={self.payload!r})"


class CatalogEntry(NamedTuple):
    """What a catalog has under a name."""

    version: int
    """Above 0. It rises by one with each replacement, and never repeats for a name."""
    value: Any


def is_shared(array: object) -> bool:
    """Whether an array's elements are in a domain, so that sending it copies nothing."""
    if isinstance(array, _native.Tensor):
        return True
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return array.layout == torch.strided and _native._is_lent(array.data_ptr())
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(array, numpy.ndarray):
        # DLPack and the buffer protocol each lack some of its dtypes.
        return _native._is_lent(array.__array_interface__["data"][0])
    try:
        _native.from_dlpack(array)
    except (ValueError, BufferError):
        return False
    return True


def name_dtype(dtype: Any) -> tuple[str, int]:
    """The name of a dtype, and the library whose arrays it asks for."""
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


def number_device(device: object, for_torch: bool) -> int | None:
    """The number of the GPU that "cuda", "cuda:1" or a `torch.device` names. None for "cpu"."""
    name = str(device)
    if name == "cpu":
        return None
    if name == "cuda":
        return int(sys.modules["torch"].cuda.current_device()) if for_torch else 0
    if not re.fullmatch("cuda:[0-9]{1,4}", name):
        raise InvalidArgumentError(f"the device is {device!r}, not 'cpu', 'cuda' or 'cuda:N'")
    return int(name.removeprefix("cuda:"))
