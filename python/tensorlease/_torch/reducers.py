# SPDX-License-Identifier: Apache-2.0
"""Pickling torch's objects.

A tensor with more to it than a dtype, a shape and strides is taken apart into plain tensors. What
becomes of those depends on the transport: a native queue copies a private one's elements, and
`tensorlease.multiprocessing` shares its storage in place.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions as by_torch
from torch.utils.hooks import warn_if_has_hooks

from tensorlease._serialization.transport import Reduction
from tensorlease._torch import cuda as _torch_cuda
from tensorlease._torch import tensors as sharing
from tensorlease._torch.tensors import Storage

_SIZED_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ORDINARY_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
_ROW_COMPRESSED = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_COMPRESSED = (torch.sparse_csc, torch.sparse_bsc)


def _take_apart(tensor: torch.Tensor) -> Any:
    """Reduces a tensor to simpler ones. None if it is plain already."""
    kind = type(tensor)
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            "cannot send a non-leaf tensor that requires gradients, because autograd does not "
            "cross processes. Send tensor.detach() instead"
        )
    if (
        kind.__reduce_ex__ not in _ORDINARY_REDUCERS
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        # It knows best how to pickle itself, and the tensors or storages in it come back here.
        return NotImplemented
    if any(getattr(tensor, "names", None) or ()) or tensor.is_mkldnn:
        raise RuntimeError("cannot send a named or mkldnn tensor")

    if kind is not torch.Tensor or tensor.requires_grad:
        return _reduce_dressed(tensor)
    if tensor.is_conj():
        return _conjugate, (tensor.conj(),)
    if tensor.is_neg():
        return _negate, (torch._neg_view(tensor),)
    if tensor.is_nested:
        layout = (
            tensor._nested_tensor_size(),
            tensor._nested_tensor_strides(),
            tensor._nested_tensor_storage_offsets(),
        )
        return _rebuild_nested, (tensor.values(), *layout)
    if tensor.layout != torch.strided:
        return _reduce_sparse(tensor)
    if tensor.is_meta:
        size = tensor.untyped_storage().nbytes()
        return _rebuild_meta, (size, tensor.dtype, *sharing.geometry(tensor))
    if tensor.is_quantized:
        # Torch's own way, whose storage comes back here.
        return tensor._reduce_ex_internal(5)  # type: ignore[no-untyped-call]
    if tensor.is_cuda and tensor.numel() == 0:
        return _torch_cuda.reduce_empty(tensor)
    if tensor._is_zerotensor():
        return _same, (tensor.clone(),)
    if torch._C._has_storage(tensor):
        sharing.check_fits_its_storage(tensor)
    return None


def _same(value: object) -> object:
    return value


def _conjugate(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.conj().detach()


def _negate(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor).detach()


def _reduce_dressed(tensor: torch.Tensor) -> Any:
    """Takes off the class, its attributes and the need for gradients."""
    warn_if_has_hooks(tensor)
    kind = type(tensor)
    state = None
    if kind not in (torch.Tensor, torch.nn.Parameter):
        state = torch._utils._get_obj_state(tensor) or None  # type: ignore[no-untyped-call]
    with torch._C.DisableTorchFunctionSubclass():
        arguments = kind, tensor.detach(), tensor.requires_grad
    # As state, the attributes may refer back to the tensor.
    return _dress, arguments, state, None, None, _set_state


def _dress(kind: type[torch.Tensor], plain: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if kind is torch.Tensor:
        return plain.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(kind, plain, requires_grad)


def _set_state(tensor: torch.Tensor, state: object) -> None:
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]
    else:
        torch._utils._set_obj_state(tensor, state)  # type: ignore[no-untyped-call]


def _rebuild_nested(*parts: torch.Tensor) -> torch.Tensor:
    return torch._nested_view_from_buffer(*parts).detach()


def _reduce_sparse(tensor: torch.Tensor) -> Reduction:
    if tensor.layout == torch.sparse_coo:
        parts = tensor._indices(), tensor._values()
        return _rebuild_coordinates, (*parts, tensor.shape, tensor.is_coalesced())
    if tensor.layout in _ROW_COMPRESSED:
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in _COLUMN_COMPRESSED:
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        raise RuntimeError(f"cannot send a tensor of layout {tensor.layout}")
    return _rebuild_compressed, (*indices, tensor.values(), tensor.shape, str(tensor.layout))


def _rebuild_coordinates(
    indices: torch.Tensor, values: torch.Tensor, shape: torch.Size, is_coalesced: bool
) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=is_coalesced, check_invariants=False
    )


def _rebuild_compressed(
    compressed: torch.Tensor,
    plain: torch.Tensor,
    values: torch.Tensor,
    shape: torch.Size,
    layout: str,
) -> torch.Tensor:
    kind = getattr(torch, layout.removeprefix("torch."))
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=kind, check_invariants=False
    )


def _rebuild_meta(size: int, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    storage = Storage(size, device="meta")  # type: ignore[no-untyped-call]
    return sharing.view_of(storage, dtype, *geometry)


def _storage_of(tensor: torch.Tensor) -> Storage:
    return tensor.untyped_storage()


def _view_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype).detach()


def reduce_by_copy(obj: object) -> Any:
    """The `reducer_override` of a native queue, for all but plain tensors."""
    if isinstance(obj, torch.Tensor):
        if (reduction := _take_apart(obj)) is not None:
            return reduction
        integer = _SIZED_INTEGERS.get(obj.element_size())
        if not (obj.is_cpu or obj.is_cuda) or integer in (None, obj.dtype):
            return NotImplemented
        # DLPack lacks this dtype.
        return _view_as, (obj.view(integer), obj.dtype)
    if isinstance(obj, Storage):
        if obj.device.type != "cpu":
            raise RuntimeError(f"cannot send a bare {obj.device.type} storage; send a tensor on it")
        return _storage_of, (sharing.view_of(obj, torch.uint8, 0, (obj.nbytes(),), (1,)),)
    if isinstance(obj, torch.cuda.Event | torch.Event):
        # Only torch's own interprocess event can be recorded again after it has been sent.
        reducer = ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        return NotImplemented if reducer is None else reducer(obj)
    if isinstance(obj, torch.TypedStorage):
        return by_torch.reduce_typed_storage(obj)  # type: ignore[no-untyped-call]
    return NotImplemented


def _reduce_in_place(pickler: ForkingPickler, obj: object) -> Any:
    if not isinstance(obj, torch.Tensor):
        return NotImplemented
    if type(obj) not in (torch.Tensor, torch.nn.Parameter) and type(obj) in pickler.dispatch_table:
        return NotImplemented
    if not sharing.can_swap and obj.is_leaf and sharing.has_plain_storage(obj):
        # Once it is taken apart, its parts would count as other views.
        sharing.share_storage(obj.untyped_storage(), tensor=obj)
    if (reduction := _take_apart(obj)) is not None:
        return reduction
    if obj.is_cuda:
        return _torch_cuda.reduce_in_place(obj)
    if not obj.is_cpu:
        return NotImplemented
    return sharing.view_of, (obj.untyped_storage(), obj.dtype, *sharing.geometry(obj))


def share_in_place_everywhere() -> None:
    """Takes over from the reducers that torch registers, for all of `multiprocessing`."""
    # Unlike a registered reducer, this one is asked about subclasses too. A queue asks it only
    # about its `types`.
    _reduce_in_place.types = (torch.Tensor,)  # type: ignore[attr-defined]
    ForkingPickler.reducer_override = _reduce_in_place  # type: ignore[method-assign,assignment]
    sharing.move_into_default_domain()
