# SPDX-License-Identifier: Apache-2.0
"""Tells the kinds of torch's tensors apart, and makes views of storages. It changes nothing."""

import re
import sys
from typing import Any

import torch
from torch.utils import dlpack

from tensorlease._errors import InvalidArgumentError
from tensorlease._signals import signal_safe
from tensorlease._torch import compat

Storage = torch.UntypedStorage

ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# DLPack either refuses these dtypes or, for the integers of 1 to 7 bits, describes them as bytes.
_NOT_IN_DLPACK = re.compile("bits.*|bcomplex32|float8_e5m3fnu|u?int[1-7]")
# DLPack has these dtypes, but old versions of torch do not export them.
_NEW_IN_DLPACK = re.compile("float[48]_.*")


def _is_opaque(name: str, dtype: torch.dtype) -> bool:
    if not _NEW_IN_DLPACK.fullmatch(name) or _NOT_IN_DLPACK.fullmatch(name):
        return bool(_NOT_IN_DLPACK.fullmatch(name))
    try:
        with signal_safe(compat.DisableTorchFunction()), compat.DisableTorchDispatch():
            empty = torch.empty(0, dtype=dtype, device="cpu")
            dlpack.from_dlpack(dlpack.to_dlpack(empty))  # type: ignore[attr-defined]
    except (BufferError, RuntimeError):
        return True
    return False


OPAQUE_DTYPES = {dtype for name, dtype in vars(torch).items() if _is_opaque(name, dtype)}


def sample_tensor() -> torch.Tensor:
    """Returns a tensor from which the native module learns the layout of the Python object."""
    with signal_safe(compat.DisableTorchFunction()), compat.DisableTorchDispatch():
        return torch.empty(0)


def sample_allocation() -> torch.Tensor:
    """Returns a tensor from which the native module learns the layout of a storage."""
    with signal_safe(compat.DisableTorchFunction()), compat.DisableTorchDispatch():
        return torch.empty(1, device="cpu")


def sample_from_numpy() -> tuple[object, Storage] | None:
    """Returns an array and torch's storage over it, or None if torch has no use of numpy."""
    try:
        array = sys.modules["numpy"].zeros(1)
        with signal_safe(compat.DisableTorchFunction()), compat.DisableTorchDispatch():
            return array, torch.from_numpy(array).untyped_storage()
    except (KeyError, AttributeError, RuntimeError):
        return None


def is_on_cuda(value: torch.Tensor | Storage) -> bool:
    """Torch's builds for ROCm also call their devices "cuda", but CUDA's driver knows none."""
    return bool(value.is_cuda) and torch.version.hip is None


def is_strided_over_memory(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor's elements lie in a storage of its own, as its strides say."""
    return (
        tensor.layout == torch.strided
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and compat.has_storage(tensor)
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and not compat.is_functorch_wrapped(tensor)
    )


def is_plain(value: Any, *, allow_autograd: bool = False, allow_cuda: bool = False) -> bool:
    """Returns whether `value` is a tensor that is only a dtype, a shape and strides over memory.

    `allow_autograd` also accepts a `Parameter` or a tensor that requires gradients. `allow_cuda`
    also accepts GPU memory. The answer does not depend on DLPack, whose support of dtypes differs
    between versions of torch.
    """
    return (
        type(value) in (ORDINARY_TYPES if allow_autograd else (torch.Tensor,))
        and (allow_autograd or not value.requires_grad)
        and (value.is_cpu or (allow_cuda and is_on_cuda(value)))
        and is_strided_over_memory(value)
        and not (value.is_conj() or value.is_neg())
    )


def _fits_its_storage(tensor: torch.Tensor) -> bool:
    """Returns whether a strided tensor lies within its storage, which torch allows to shrink."""
    offset, shape, strides = geometry(tensor)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 in shape or (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def check_fits_its_storage(tensor: torch.Tensor) -> None:
    if not _fits_its_storage(tensor):
        raise InvalidArgumentError(
            f"a tensor of shape {tuple(tensor.shape)} reaches outside its storage of "
            f"{tensor.untyped_storage().nbytes()} bytes, which has been shrunk or freed"
        )


def check_exportable(tensor: torch.Tensor) -> None:
    """Raises if `__dlpack__`, which the native module is about to call, would be wrong."""
    if tensor.is_neg():
        raise BufferError("DLPack cannot describe a negated view; call resolve_neg() first")
    if tensor.dtype in OPAQUE_DTYPES:
        raise BufferError(
            f"DLPack cannot describe {tensor.dtype}; view the tensor as integers first"
        )
    if tensor.layout == torch.strided and not tensor.is_nested and compat.has_storage(tensor):
        check_fits_its_storage(tensor)


def geometry(tensor: torch.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Returns the storage offset, the shape and the strides, as `view_of` takes them."""
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def view_of(
    storage: Storage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    """Returns a tensor on `storage` that autograd does not treat as a view of another tensor."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def bytes_of(storage: Storage) -> torch.Tensor:
    """Returns a tensor of bytes that covers the whole storage."""
    return view_of(storage, torch.uint8, 0, (storage.nbytes(),), (1,))


def copy_empty(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a private tensor with the layout of one that has no elements."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())
