# SPDX-License-Identifier: Apache-2.0
"""Pickling torch's objects.

A tensor that is not plain is decomposed into plain tensors. The transport decides what happens to
the plain tensors: a native queue copies the elements of a private tensor, and
`tensorlease.multiprocessing` shares its storage in place.
"""

import operator
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_typed_storage
from torch.utils.hooks import warn_if_has_hooks

from tensorlease._torch import compat, cuda, patches, tensors
from tensorlease._torch.tensors import Storage

_ORDINARY_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def _decompose(tensor: torch.Tensor) -> Any:
    """Reduces a tensor to simpler tensors. Returns None if there is nothing to take off."""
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
        # The subclass pickles itself. The pickler then asks us about its tensors and storages.
        return NotImplemented
    if any(getattr(tensor, "names", None) or ()) or tensor.is_mkldnn:
        raise RuntimeError("cannot send a named or mkldnn tensor")

    if kind is not torch.Tensor or tensor.requires_grad:
        return _reduce_subclass(tensor)
    if tensor.is_conj():
        return _rebuild_view, (torch.conj, tensor.conj())
    if tensor.is_neg():
        return _rebuild_view, (compat.neg_view, compat.neg_view(tensor))
    if tensor.is_nested:
        parts = tensor.values(), tensor._nested_tensor_size(), tensor._nested_tensor_strides()
        offsets = tensor._nested_tensor_storage_offsets()
        return _rebuild_view, (compat.nested_view_from_buffer, *parts, offsets)
    if tensor.layout != torch.strided:
        return _reduce_sparse(tensor)
    if tensor.is_meta:
        size = tensor.untyped_storage().nbytes()
        return _rebuild_meta, (size, tensor.dtype, *tensors.geometry(tensor))
    if tensor.is_quantized:
        # Torch reduces the tensor, and the pickler then asks us about its storage.
        return tensor._reduce_ex_internal(5)  # type: ignore[no-untyped-call]
    if tensor.is_cuda and tensor.numel() == 0:
        rebuild = partial(torch.empty_strided, dtype=tensor.dtype, device=tensor.device)
        return rebuild, (tuple(tensor.shape), tensor.stride())
    if tensor._is_zerotensor():
        return torch.Tensor.detach, (tensor.clone(),)
    if compat.has_storage(tensor):
        tensors.check_fits_its_storage(tensor)
    return None


def _rebuild_view(make_view: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """Detaching the view keeps autograd from treating it as a view of a received tensor."""
    return make_view(*arguments).detach()


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    """Separates the class, the attributes and `requires_grad` from the tensor's data."""
    warn_if_has_hooks(tensor)
    kind = type(tensor)
    state = None if kind in tensors.ORDINARY_TYPES else compat.get_obj_state(tensor) or None
    with compat.DisableTorchFunctionSubclass():
        arguments = kind, tensor.detach(), tensor.requires_grad
    # The attributes go as pickle's state, so that they may refer back to the tensor.
    return _rebuild_subclass, arguments, state, None, None, _set_state


def _rebuild_subclass(kind: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> Any:
    if kind is torch.Tensor:
        return data.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def _set_state(tensor: torch.Tensor, state: object) -> None:
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]
    else:
        compat.set_obj_state(tensor, state)


def _reduce_sparse(tensor: torch.Tensor) -> Any:
    layout, shape = tensor.layout, tensor.shape
    if layout == torch.sparse_coo:
        options = {"is_coalesced": tensor.is_coalesced(), "check_invariants": False}
        rebuild: Any = torch.sparse_coo_tensor
        return partial(rebuild, **options), (tensor._indices(), tensor._values(), shape)
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        raise RuntimeError(f"cannot send a tensor of layout {layout}")
    rebuild = partial(torch.sparse_compressed_tensor, layout=layout, check_invariants=False)
    return rebuild, (*indices, tensor.values(), shape)


def _rebuild_meta(size: int, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    storage = Storage(size, device="meta")  # type: ignore[no-untyped-call]
    return tensors.view_of(storage, dtype, *geometry)


def reduce_by_copy(obj: object) -> Any:
    """Reduces one of torch's objects for a native queue, which takes plain tensors by itself."""
    if isinstance(obj, torch.Tensor):
        if (reduction := _decompose(obj)) is not None:
            return reduction
        integer = tensors.INTEGERS_BY_SIZE.get(obj.element_size())
        if not (obj.is_cpu or obj.is_cuda) or integer in (None, obj.dtype):
            return NotImplemented
        # DLPack lacks this dtype, so the elements travel as integers of the same size.
        return _rebuild_view, (torch.Tensor.view, obj.view(integer), obj.dtype)
    if isinstance(obj, Storage):
        if obj.device.type != "cpu":
            raise RuntimeError(f"cannot send a bare {obj.device.type} storage; send a tensor on it")
        return operator.methodcaller("untyped_storage"), (tensors.bytes_of(obj),)
    if isinstance(obj, torch.cuda.Event | torch.Event):
        # Only torch's own interprocess event can be recorded again after it has been sent.
        reducer = compat.forking_reducers.get(type(obj))
        return NotImplemented if reducer is None else reducer(obj)
    if isinstance(obj, torch.TypedStorage):
        return reduce_typed_storage(obj)  # type: ignore[no-untyped-call]
    return NotImplemented


def _reduce_in_place(pickler: ForkingPickler, obj: object) -> Any:
    """This is `ForkingPickler.reducer_override`, which sees subclasses, unlike a reducer."""
    if not isinstance(obj, torch.Tensor):
        return NotImplemented
    if type(obj) not in tensors.ORDINARY_TYPES and type(obj) in pickler.dispatch_table:
        return NotImplemented
    if not tensors.can_swap and obj.is_leaf and tensors.is_plain(obj, allow_autograd=True):
        # Once the tensor is decomposed, its parts would count as other views of the storage.
        tensors.share_storage(obj.untyped_storage(), tensor=obj)
    if (reduction := _decompose(obj)) is not None:
        return reduction
    if obj.is_cuda:
        return cuda.reduce_in_place(obj)
    if not obj.is_cpu:
        return NotImplemented
    return tensors.view_of, (obj.untyped_storage(), obj.dtype, *tensors.geometry(obj))


def share_in_place_everywhere() -> None:
    """Makes all of `multiprocessing` share tensors in the default domain, in place of torch."""
    # A native queue calls the override only for instances of these types.
    _reduce_in_place.types = (torch.Tensor,)  # type: ignore[attr-defined]
    patches.PICKLER_OVERRIDE.apply(_reduce_in_place)
    tensors.move_into_default_domain()
