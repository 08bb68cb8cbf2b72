# SPDX-License-Identifier: Apache-2.0
"""Torch's storages in a domain's memory.

Torch treats memory that it did not allocate as private, and would move a storage out of a domain in
order to share it. So importing this module patches `is_shared`, `share_memory_`, `resize_` and the
pickler of `multiprocessing` to recognise a domain's memory. `patches` says when that happens.
"""

import os
import sys
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch.multiprocessing import get_sharing_strategy
from torch.multiprocessing.reductions import reduce_storage as _stock_reduce

from tensorlease import _fallbacks, _native
from tensorlease._native import Domain, Tensor
from tensorlease._serialization import ndarrays, transport
from tensorlease._signals import signal_safe
from tensorlease._torch import compat, patches
from tensorlease._torch.tensors import (
    Storage,
    geometry,
    is_plain,
    is_strided_over_memory,
    sample_tensor,
    view_of,
)

can_swap = hasattr(Storage, "_swap_data_ptr_")
"""Whether torch can point a storage, and so all its views, at other memory."""

_stock_is_shared: Callable[[Storage], bool] = Storage.is_shared
_stock_share_memory: Callable[..., Storage] = Storage.share_memory_
_moves_into_default_domain = False
_SMALL_STORAGE_BYTES = 64 << 10
# This attribute marks a storage that has been exported by DLPack.
_EXPORTED = "_tensorlease_exported"

# Two threads may send one tensor at once, and must not both move its storage.
_move_lock = compat.RLock()
os.register_at_fork(after_in_child=_move_lock._at_fork_reinit)


def _has_other_views(storage: Storage) -> bool:
    # One tensor and the storage's Python object account for two references.
    return bool(compat.storage_use_count(storage._cdata) > 2)


def _count_storage_references(tensor: torch.Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


_LONE_STORAGE_REFERENCES = _count_storage_references(sample_tensor())


def share_storage_of(
    tensor: torch.Tensor, domain: Domain | None = None, old_buffers: list[object] | None = None
) -> bool:
    """Does `share_storage` for a plain tensor. The caller must not hold the storage's object."""
    if can_swap:
        return share_storage(tensor.untyped_storage(), domain, tensor, old_buffers)
    with signal_safe(_move_lock):
        # Only the tensor would move, and not a storage object that the program holds.
        is_held = _count_storage_references(tensor) > _LONE_STORAGE_REFERENCES
        view = None if is_held else tensor
        return share_storage(tensor.untyped_storage(), domain, view, old_buffers)


def share_storage(
    storage: Storage,
    domain: Domain | None = None,
    tensor: torch.Tensor | None = None,
    old_buffers: list[object] | None = None,
) -> bool:
    """Moves a host storage into a domain, unless it is in one. `tensor` is a view of the storage.

    Returns False if the storage has to be left to torch: it is empty, torch may have shared it with
    other processes, or it has views that this version of torch cannot move. The old bytes are added
    to `old_buffers` if another array of the same message could be viewing them.
    """
    address, size = storage.data_ptr(), storage.nbytes()
    if size == 0:
        return False
    if _native._is_born_shared(address) and not _is_over_a_value(storage):
        _native._share_block(address)
    if _native._is_lent(address) and not _is_over_a_value(storage):
        _native._canonical_storage(storage, address, size)
        return True
    if _stock_is_shared(storage):
        _note_shared_by_torch()
        return False

    domain = domain or transport.destination()
    if old_buffers is None and (context := transport.local.send_context) is not None:
        old_buffers = context.old_buffers
    # Keeping a small storage for a moment costs less than asking whether anything else views it.
    is_only_view = (
        size > _SMALL_STORAGE_BYTES
        and tensor is not None
        and tensor._use_count() == 1
        and not _has_other_views(storage)
    )
    if can_swap:
        with signal_safe(_move_lock):
            if storage.data_ptr() != address:
                return True
            other = domain._copy_bytes(address, size).untyped_storage()
            # An array from `numpy()` makes a storage fixed in size, and points at the old bytes.
            is_exported = not storage.resizable() and _has_other_views(storage)
            if is_exported or hasattr(storage, _EXPORTED):
                vars(storage)["_tensorlease_old_bytes"] = other
            elif old_buffers is not None and not is_only_view:
                old_buffers.append(other)
            # After the swap, `other` owns the old bytes.
            storage._swap_data_ptr_(other)  # type: ignore[attr-defined]
    elif tensor is not None and not _has_other_views(storage):
        old, storage = storage, domain._copy_bytes(address, size).untyped_storage()
        if hasattr(old, _EXPORTED):
            vars(storage)["_tensorlease_old_bytes"] = old
        elif old_buffers is not None and not is_only_view:
            old_buffers.append(old)
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = view_of(storage, tensor.dtype, *geometry(tensor))
    else:
        _fallbacks.leave_to_torch(
            "private storages that are reached by more than one tensor",
            f"torch {torch.__version__} cannot move a storage together with its views",
        )
        return False
    _native._canonical_storage(storage, storage.data_ptr(), size)
    return True


def share_tensor(tensor: torch.Tensor, domain: Domain) -> list[object] | None:
    """Shares a plain tensor in place for the native module. Returns None if that is impossible.

    The caller must keep the result until the message is encoded.
    """
    old: list[object] = []
    if can_swap:  # This saves the usual case a Python call.
        return old if share_storage(tensor.untyped_storage(), domain, tensor, old) else None
    return old if share_storage_of(tensor, domain, old) else None


def canonical_storage(storage: Storage) -> Storage:
    """Returns the oldest live torch storage over the same shared bytes, which may be `storage`."""
    return _native._canonical_storage(storage, storage.data_ptr(), storage.nbytes())


def rebuild_storage(data: Tensor) -> Storage:
    known: Storage | None = _native._find_canonical_storage(data.data_ptr(), data.nbytes)
    return canonical_storage(data.torch().untyped_storage()) if known is None else known


def _marking_storage(export: Callable[..., Any]) -> Callable[..., Any]:
    """An array made by DLPack keeps its tensor alive, but not the bytes that the storage leaves."""

    def export_and_mark(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        capsule = export(self, *args, **kwargs)
        if self.is_cpu and compat.has_storage(self):
            vars(self.untyped_storage())[_EXPORTED] = True
        return capsule

    return export_and_mark


def _moving_tensor(share_memory: Callable[..., Any]) -> Callable[..., Any]:
    """Without a swap, a storage can be moved only by pointing its one tensor at a new storage."""

    def move_and_share(self: torch.Tensor) -> Any:
        if is_moving() and is_plain(self, allow_autograd=True):
            share_storage_of(self)
        return share_memory(self)

    return move_and_share


def _patch_for_moving() -> None:
    patches.TENSOR_DLPACK.wrap(_marking_storage)
    if not can_swap:
        patches.TENSOR_SHARE_MEMORY.wrap(_moving_tensor)


def move_into_default_domain() -> None:
    """Makes `share_memory_` and the pickler move private memory into the default domain."""
    global _moves_into_default_domain
    _patch_for_moving()
    _moves_into_default_domain = True


def share_through(domain: Domain) -> None:
    """Makes the shared memory that this thread asks torch for come from `domain`.

    A loader's worker calls this. Each batch in torch's own shared memory would cost a descriptor.
    """
    stock_new_shared = Storage._new_shared

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        if size == 0 or torch.device(device).type != "cpu":
            return stock_new_shared(size, device=device)  # type: ignore[no-untyped-call]
        # Torch's new shared memory is cleared, and a collate function may rely on that for padding.
        return domain.zeros(size, torch.uint8).untyped_storage()

    _patch_for_moving()
    patches.STORAGE_NEW_SHARED.apply(staticmethod(new_shared))
    transport.local.destination = domain


def moves_everywhere() -> bool:
    return _moves_into_default_domain


def is_moving() -> bool:
    """Returns whether private storages are moved into a domain when this thread shares them."""
    return _moves_into_default_domain or transport.local.destination is not None


def _note_shared_by_torch() -> None:
    _fallbacks.leave_to_torch(
        "tensors in torch's own shared memory", "other processes may be using them there"
    )


def is_sent_by_torch(storage: Storage) -> bool:
    """Torch also counts a mapped file as shared, but has no descriptor of it to send."""
    if is_sent := _stock_is_shared(storage) and storage.filename is None:
        _note_shared_by_torch()
    return is_sent


def _is_over_a_value(storage: Storage) -> bool:
    """Torch treats a tensor from `from_numpy` as private, even if the array views a shared one."""
    array = _native._ndarray_under(storage._cdata)
    return array is not None and not ndarrays.is_domain_array(array)


def _has_lent_bytes(storage: Storage) -> bool:
    return storage.device.type == "cpu" and _native._is_lent(storage.data_ptr())


def is_in_domain(storage: Storage) -> bool:
    return _has_lent_bytes(storage) and not _is_over_a_value(storage)


def _is_shared(self: Storage) -> bool:
    """Returns whether the storage is in torch's shared memory or in a tensorlease domain."""
    return _stock_is_shared(self) or is_in_domain(self)


def _try_sharing(storage: Storage) -> bool:
    """Returns whether a storage is in a domain, after moving it if private storages are moved."""
    may_move = is_moving() and storage.device.type == "cpu"
    return (may_move or is_in_domain(storage)) and share_storage(storage)


def _share_memory_(self: Storage, *args: Any, **kwargs: Any) -> Storage:
    """Moves the storage to shared memory, unless it is there already."""
    return self if _try_sharing(self) else _stock_share_memory(self, *args, **kwargs)


def _must_outlive_sender() -> bool:
    """Under torch's file_system strategy, even a standard queue delivers after its sender ends."""
    return (
        transport.local.send_context is None
        and get_spawning_popen() is None
        and get_sharing_strategy() == "file_system"  # type: ignore[no-untyped-call]
    )


def _may_move_for_pickle() -> bool:
    if _native._has_default_domain() or not _must_outlive_sender():
        return True
    _fallbacks.leave_to_torch(
        "tensors for a standard queue, under the file_system strategy",
        "a domain that only their sender has opened would end with it",
    )
    return False


def share_for_pickle(tensor: torch.Tensor) -> None:
    """Moves a plain tensor's storage, where torch can do that only by way of the tensor."""
    if _may_move_for_pickle():
        share_storage_of(tensor)


def reduce_storage(storage: Storage) -> Any:
    """Reduces a storage by reference, for the pickler of `multiprocessing`."""
    may_share = is_in_domain(storage) or (is_moving() and _may_move_for_pickle())
    if may_share and _try_sharing(storage):
        data = _native._find_bytes(storage.data_ptr(), storage.nbytes())
        assert data is not None
        if _must_outlive_sender():
            return _redeem_storage, (data.domain, data.domain.ticket(data))
        return rebuild_storage, (data,)
    if storage.nbytes() == 0 and storage.device.type == "cpu":
        return Storage, ()
    return transport.rebuilding_once(_stock_reduce(storage))  # type: ignore[no-untyped-call]


def _redeem_storage(_domain: Domain, ticket: bytes) -> Storage:
    return rebuild_storage(_native.redeem(ticket))


KNOWN_REDUCERS = (reduce_storage, _stock_reduce)
"""Any other reducer of storages is the program's own."""


def _keeping_shape(resize: Callable[..., Any]) -> Callable[..., Any]:
    """A refused resize leaves a tensor with the larger shape, which would reach other tensors."""
    is_finalizing = sys.is_finalizing

    def resize_or_keep(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Late in Python's exit, the globals of this module may be gone.
        if is_finalizing():
            return resize(self, *args, **kwargs)
        # A subclass must not see the calls that are made here on its behalf.
        with signal_safe(compat.DisableTorchFunctionSubclass()):
            is_on_host = self.is_cpu and is_strided_over_memory(self)
            is_shared = is_on_host and _has_lent_bytes(self.untyped_storage())
            before = geometry(self) if is_shared else None
        try:
            return resize(self, *args, **kwargs)
        except RuntimeError:
            with signal_safe(compat.DisableTorchFunctionSubclass()):
                if before is not None and geometry(self) != before:
                    offset, shape, strides = before
                    self.as_strided_(shape, strides, offset)
            raise

    return resize_or_keep


compat.resolve_torch_aliases()
patches.STORAGE_IS_SHARED.apply(_is_shared)
patches.STORAGE_SHARE_MEMORY.apply(_share_memory_)
patches.STORAGE_REDUCER.apply(reduce_storage)
patches.TENSOR_RESIZE.wrap(_keeping_shape)
patches.TENSOR_RESIZE_AS.wrap(_keeping_shape)
