# SPDX-License-Identifier: Apache-2.0
"""Torch's storages in a domain's memory.

Torch takes memory that it did not allocate for private, and would move it out to share it. So
importing this module, which happens when tensorlease first meets a torch tensor, teaches
`is_shared`, `share_memory_`, `resize_` and the pickler of `multiprocessing` to recognise ours.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage as _reduce_by_torch

from tensorlease import _native
from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Domain, Tensor
from tensorlease._serialization import transport

Storage = torch.UntypedStorage

can_swap = hasattr(Storage, "_swap_data_ptr_")
"""Whether torch can point a storage, and so all its views, at other memory."""

shared_by_torch: Callable[[Storage], bool] = Storage.is_shared
_share_by_torch: Callable[..., Storage] = Storage.share_memory_
_moves_into_default_domain = False
_FEW_BYTES = 64 << 10
_EXPORTED = "_tensorlease_exported"

# The one torch storage of each range of shared bytes, by its address and size.
_storages: weakref.WeakValueDictionary[tuple[int, int], Storage] = weakref.WeakValueDictionary()

# Two threads may send one tensor at once, and must not both move it.
_moving = threading.RLock()
os.register_at_fork(after_in_child=_moving._at_fork_reinit)  # type: ignore[attr-defined]


def exchange_api() -> object:
    """For the native module: the capsule of DLPack's C functions, if torch has one."""
    return getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)


def sample_tensor() -> torch.Tensor:
    """For the native module, which looks at how a tensor's Python object is laid out."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(0)


def _has_other_views(storage: Storage) -> bool:
    # One tensor and the Python object account for two.
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary view of host memory."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and torch._C._has_storage(tensor)
        and not tensor._is_zerotensor()
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def fits_its_storage(tensor: torch.Tensor) -> bool:
    """Whether a strided tensor has all its elements. Torch lets a storage shrink under it."""
    offset, shape, strides = geometry(tensor)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 in shape or (last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()


def check_fits_its_storage(tensor: torch.Tensor) -> None:
    if not fits_its_storage(tensor):
        raise InvalidArgumentError(
            f"a tensor of shape {tuple(tensor.shape)} reaches outside its storage of "
            f"{tensor.untyped_storage().nbytes()} bytes, which has been shrunk or freed"
        )


def check_exportable(tensor: torch.Tensor) -> None:
    """For the native module: raises where `__dlpack__` would describe the wrong elements."""
    if tensor.is_neg():
        raise BufferError("DLPack cannot describe a negated view; call resolve_neg() first")
    if tensor.layout == torch.strided and not tensor.is_nested and torch._C._has_storage(tensor):
        check_fits_its_storage(tensor)


def share_storage(
    storage: Storage,
    domain: Domain | None = None,
    tensor: torch.Tensor | None = None,
    vacated: list[object] | None = None,
) -> bool:
    """Moves a host storage into shared memory, unless it is there. `tensor` is a view of it.

    False if it has to be left to torch: it is empty, other processes may have it by torch's means,
    or it has views that this version of torch cannot move. The old bytes are added to `vacated`
    if another array of the same message could be viewing them.
    """
    address, size = storage.data_ptr(), storage.nbytes()
    if size == 0:
        return False
    if _native._is_lent(address):
        _storages.setdefault((address, size), storage)
        return True
    if shared_by_torch(storage):
        return False

    domain = domain or transport.destination()
    if vacated is None and (sending := transport.local.send_context) is not None:
        vacated = sending.old_buffers
    # Keeping a few bytes for a moment costs less than asking whether anything else has them.
    is_alone = (
        size > _FEW_BYTES
        and tensor is not None
        and tensor._use_count() == 1
        and not _has_other_views(storage)
    )
    if can_swap:
        with _moving:
            if storage.data_ptr() != address:
                return True
            other = domain._copy_bytes(address, size).untyped_storage()
            # An array from `numpy()` makes a storage fixed in size, and points at the old bytes.
            is_exported = not storage.resizable() and _has_other_views(storage)
            if is_exported or hasattr(storage, _EXPORTED):
                vars(storage)["_tensorlease_old_bytes"] = other
            elif vacated is not None and not is_alone:
                vacated.append(other)
            storage._swap_data_ptr_(other)  # type: ignore[attr-defined]
    elif tensor is not None and not _has_other_views(storage):
        old, storage = storage, domain._copy_bytes(address, size).untyped_storage()
        if hasattr(old, _EXPORTED):
            vars(storage)["_tensorlease_old_bytes"] = old
        elif vacated is not None and not is_alone:
            vacated.append(old)
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = view_of(storage, tensor.dtype, *geometry(tensor))
    else:
        return False
    _storages[storage.data_ptr(), size] = storage
    return True


def share_tensor(tensor: torch.Tensor, domain: Domain) -> tuple[int, int, object] | None:
    """For the native module: shares a plain tensor in place, and says where its storage is.

    The third item must be kept until the message is encoded.
    """
    vacated: list[object] = []
    if tensor.numel() == 0 or not share_storage(tensor.untyped_storage(), domain, tensor, vacated):
        return None
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes(), vacated or None


def geometry(tensor: torch.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def view_of(
    storage: Storage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    """A tensor on `storage` that autograd does not take for a view of another."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def _known(address: int, size: int) -> Storage | None:
    storage = _storages.get((address, size))
    if storage is None or storage.data_ptr() != address:
        return None
    storage._fix_weakref()  # type: ignore[attr-defined]
    return storage


def unique(storage: Storage) -> Storage:
    """The first torch storage over the same shared bytes that is still alive."""
    key = storage.data_ptr(), storage.nbytes()
    if (known := _known(*key)) is not None:
        return known
    _storages[key] = storage
    return storage


def rebuild_storage(data: Tensor) -> Storage:
    known = _known(data.data_ptr(), data.nbytes)
    return unique(data.torch().untyped_storage()) if known is None else known


def rebuild_shared_tensor(view: torch.Tensor, address: int, size: int) -> torch.Tensor:
    """For the native module: puts `view` on the torch storage of `size` bytes at `address`."""
    storage = view.untyped_storage()
    start = storage.data_ptr()
    is_whole = start == address and storage.nbytes() == size
    if is_whole and _storages.setdefault((address, size), storage) is storage:
        return view
    data = _native._find_bytes(address, size)
    assert data is not None
    offset = (start - address) // view.element_size()
    return view_of(rebuild_storage(data), view.dtype, offset, view.shape, view.stride())


def _mark_exported_storages() -> None:
    """An array made by DLPack keeps a tensor alive, but not the bytes that its storage leaves."""
    export = torch.Tensor.__dlpack__

    @functools.wraps(export)
    def mark_and_export(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        capsule = export(self, *args, **kwargs)
        if self.is_cpu and torch._C._has_storage(self):
            vars(self.untyped_storage())[_EXPORTED] = True
        return capsule

    torch.Tensor.__dlpack__ = mark_and_export  # type: ignore[method-assign]


def move_into_default_domain() -> None:
    """From now on, `share_memory_` moves private memory into the default domain."""
    global _moves_into_default_domain
    if not _moves_into_default_domain:
        _mark_exported_storages()
    _moves_into_default_domain = True
    if can_swap:
        return
    share_tensor_by_torch = torch.Tensor.share_memory_

    def share_memory_(self: torch.Tensor) -> torch.Tensor:
        if has_plain_storage(self):
            share_storage(self.untyped_storage(), tensor=self)
        return share_tensor_by_torch(self)  # type: ignore[no-any-return,no-untyped-call]

    torch.Tensor.share_memory_ = share_memory_  # type: ignore[method-assign]


def _is_ours(storage: Storage) -> bool:
    return storage.device.type == "cpu" and _native._is_lent(storage.data_ptr())


def _is_shared(self: Storage) -> bool:
    """Whether the storage is in shared memory: torch's, or a tensorlease domain's."""
    return shared_by_torch(self) or _is_ours(self)


def _take(storage: Storage) -> bool:
    """Whether a storage is ours, now that it has been moved if it should be."""
    if not _is_ours(storage) and not (_moves_into_default_domain and storage.device.type == "cpu"):
        return False
    return share_storage(storage)


def _share_memory_(self: Storage, *args: Any, **kwargs: Any) -> Storage:
    """Moves the storage to shared memory, unless it is there already."""
    return self if _take(self) else _share_by_torch(self, *args, **kwargs)


def _reduce(storage: Storage) -> Any:
    if _take(storage):
        return rebuild_storage, (_native._find_bytes(storage.data_ptr(), storage.nbytes()),)
    if storage.nbytes() == 0 and storage.device.type == "cpu":
        return Storage, ()
    return _reduce_by_torch(storage)  # type: ignore[no-untyped-call]


def _keep_shape_on_failure(name: str) -> None:
    """A refused resize leaves a tensor with the larger shape, which would reach other tensors."""
    resize = getattr(torch.Tensor, name)

    @functools.wraps(resize)
    def resize_or_keep(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (has_plain_storage(self) and _is_ours(self.untyped_storage())):
            return resize(self, *args, **kwargs)
        offset, shape, strides = geometry(self)
        try:
            return resize(self, *args, **kwargs)
        except RuntimeError:
            if self.shape != shape:
                self.as_strided_(shape, strides, offset)
            raise

    setattr(torch.Tensor, name, resize_or_keep)


Storage.is_shared = _is_shared  # type: ignore[method-assign,assignment]
Storage.share_memory_ = _share_memory_  # type: ignore[method-assign]
ForkingPickler.register(Storage, _reduce)
_keep_shape_on_failure("resize_")
_keep_shape_on_failure("resize_as_")
