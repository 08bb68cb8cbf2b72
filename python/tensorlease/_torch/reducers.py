# SPDX-License-Identifier: Apache-2.0
"""Pickling torch's objects.

A tensor that is not plain is decomposed into plain tensors. The transport decides what happens to
the plain tensors: a native queue copies the elements of a private tensor, a loader takes a snapshot
of it, and `tensorlease.multiprocessing` shares its storage in place.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor, reduce_typed_storage
from torch.utils.hooks import warn_if_has_hooks

from tensorlease import _fallbacks, _native
from tensorlease._serialization import pickling, transport
from tensorlease._signals import signal_safe
from tensorlease._torch import compat, cuda, registration, storages, tensors
from tensorlease._torch.tensors import Storage

_ORDINARY_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
# Each message of a drop-in needs these, and a module with `__getattr__` is slow to read from.
_forking_reducers, _Tensor = compat.forking_reducers, torch.Tensor


def _decompose(tensor: torch.Tensor, *, is_drop_in: bool) -> Any:
    """Reduces a tensor to simpler tensors. Returns None if there is nothing to take off."""
    kind = type(tensor)
    if tensor.requires_grad and not tensor.is_leaf:
        # Torch refuses the tensor, in words that programs match.
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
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
        make = _copy_nested if is_drop_in else compat.nested_view_from_buffer
        return _rebuild_view, (make, *parts, offsets)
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


def _copy_nested(values: torch.Tensor, *layout: torch.Tensor) -> Any:
    """Torch passes a nested tensor of the strided layout by value."""
    return compat.nested_view_from_buffer(values.clone(), *layout)


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    """Separates the class, the attributes and `requires_grad` from the tensor's data."""
    warn_if_has_hooks(tensor)
    kind = type(tensor)
    state = None if kind in tensors.ORDINARY_TYPES else compat.get_obj_state(tensor) or None
    with signal_safe(compat.DisableTorchFunctionSubclass()):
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


def _is_on_other_device(obj: object) -> bool:
    """Returns whether `obj` is a tensor or a storage on a device that only torch can share."""
    if isinstance(obj, torch.TypedStorage):
        obj = obj._untyped_storage
    if not isinstance(obj, torch.Tensor | Storage):
        return False
    with signal_safe(compat.DisableTorchFunctionSubclass()):
        kind = obj.device.type
        if kind in ("cpu", "meta") or tensors.is_on_cuda(obj):
            return False
    kind = "ROCm" if kind == "cuda" else kind
    _fallbacks.leave_to_torch(f"{kind} tensors", "tensorlease shares only host and CUDA memory")
    return True


def reduce_by_copy(obj: object, *, is_drop_in: bool = False) -> Any:
    """Reduces one of torch's objects for a native queue, which takes plain tensors by itself."""
    if _is_on_other_device(obj):
        return NotImplemented
    if isinstance(obj, torch.Tensor):
        if (reduction := _decompose(obj, is_drop_in=is_drop_in)) is not None:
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


def has_own_reducer() -> bool:
    """Returns whether the program has changed how `multiprocessing` pickles every tensor."""
    if (
        _forking_reducers.get(_Tensor, reduce_tensor) is reduce_tensor
        and _forking_reducers.get(Storage) in storages.KNOWN_REDUCERS
    ):
        return False
    _fallbacks.leave_to_torch("all tensors", "the program has replaced torch's reducers")
    return True


def _is_left_alone(obj: object) -> bool:
    """Returns whether a drop-in leaves an object to the reducer that is registered for it."""
    if isinstance(obj, torch.Tensor):
        if registration.registered_reducer(type(obj)) not in (None, reduce_tensor):
            return True
    elif type(obj) is not Storage:
        return True
    return has_own_reducer() or _is_on_other_device(obj)


def _reduce_to_storage(tensor: torch.Tensor) -> transport.Reduction:
    return tensors.view_of, (tensor.untyped_storage(), tensor.dtype, *tensors.geometry(tensor))


def _is_copied(storage: Storage) -> bool:
    """As with torch, an empty storage arrives as a new one, which is private and can grow."""
    return storage.device.type != "cpu" or not (
        storage.nbytes() == 0 or storages.is_sent_by_torch(storage)
    )


def reduce_by_snapshot(obj: Any) -> Any:
    """Reduces one of torch's objects for a loader, whose queues take plain tensors themselves."""
    if _is_left_alone(obj):
        return NotImplemented
    if isinstance(obj, Storage):
        return reduce_by_copy(obj) if _is_copied(obj) else storages.reduce_storage(obj)
    if tensors.is_plain(obj) and not _is_copied(obj.untyped_storage()):
        tensors.check_fits_its_storage(obj)
        return _reduce_to_storage(obj)
    return reduce_by_copy(obj, is_drop_in=True)


def _reduce_in_place(obj: Any) -> Any:
    """Unlike a reducer that is registered for a class, this also sees subclasses."""
    if not storages.is_moving() or _is_left_alone(obj):
        return NotImplemented
    if isinstance(obj, Storage):
        return storages.reduce_storage(obj)
    if obj.is_cuda and not storages.moves_everywhere():
        return NotImplemented
    if not storages.can_swap and obj.is_leaf and tensors.is_plain(obj, allow_autograd=True):
        tensors.check_fits_its_storage(obj)
        # Once the tensor is decomposed, its parts would count as other views of the storage.
        storages.share_for_pickle(obj)
    if (reduction := _decompose(obj, is_drop_in=True)) is not None:
        return reduction
    return cuda.reduce_in_place(obj) if obj.is_cuda else _reduce_to_storage(obj)


def _in_place_types() -> tuple[type, ...]:
    return torch.Tensor, Storage


def _override_forking_pickler() -> None:
    pickling.register_reducer(pickling.IN_PLACE, _in_place_types, _reduce_in_place)
    registration.override_forking_pickler()


def share_in_place_everywhere() -> None:
    """Makes all of `multiprocessing` share tensors in the default domain, in place of torch."""
    storages.move_into_default_domain()
    _override_forking_pickler()


def start_sharing(process: Any) -> None:
    """Starts a process that is not forked, and shares its host tensors in the default domain."""
    _override_forking_pickler()
    outer = transport.local.destination
    try:
        transport.local.destination = _native._default_domain()
        process.start()
    finally:
        transport.local.destination = outer
