# SPDX-License-Identifier: Apache-2.0
"""Torch's tensors and storages in a domain's memory.

Torch treats memory that it did not allocate as private, and would move a storage out of a domain in
order to share it. So importing this module patches `is_shared`, `share_memory_`, `resize_` and the
pickler of `multiprocessing` to recognise a domain's memory. `patches` says when that happens.
"""

import os
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage as _stock_reduce

from tensorlease import _fallbacks, _native
from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Domain, Tensor
from tensorlease._serialization import transport
from tensorlease._torch import compat, patches

Storage = torch.UntypedStorage

ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

can_swap = hasattr(Storage, "_swap_data_ptr_")
"""Whether torch can point a storage, and so all its views, at other memory."""

_stock_is_shared: Callable[[Storage], bool] = Storage.is_shared
_stock_share_memory: Callable[..., Storage] = Storage.share_memory_
_moves_into_default_domain = False
_SMALL_STORAGE_BYTES = 64 << 10
# DLPack either refuses these dtypes or, for the integers of 1 to 7 bits, describes them as bytes.
_NOT_IN_DLPACK = re.compile("bits.*|bcomplex32|float8_e5m3fnu|u?int[1-7]")
OPAQUE_DTYPES = {dtype for name, dtype in vars(torch).items() if _NOT_IN_DLPACK.fullmatch(name)}
# This attribute marks a storage that has been exported by DLPack.
_EXPORTED = "_tensorlease_exported"

# The canonical torch storage of each range of shared bytes, by its address and size.
_storages: weakref.WeakValueDictionary[tuple[int, int], Storage] = weakref.WeakValueDictionary()

# Two threads may send one tensor at once, and must not both move its storage.
_move_lock = compat.RLock()
os.register_at_fork(after_in_child=_move_lock._at_fork_reinit)


def sample_tensor() -> torch.Tensor:
    """Returns a tensor from which the native module learns the layout of the Python object."""
    with compat.DisableTorchFunction(), compat.DisableTorchDispatch():
        return torch.empty(0)


def _is_strided_over_memory(tensor: torch.Tensor) -> bool:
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
        and (value.is_cpu or (allow_cuda and value.is_cuda))
        and _is_strided_over_memory(value)
        and not (value.is_conj() or value.is_neg())
    )


def fits_its_storage(tensor: torch.Tensor) -> bool:
    """Returns whether a strided tensor lies within its storage, which torch allows to shrink."""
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
    """Raises if `__dlpack__`, which the native module is about to call, would be wrong."""
    if tensor.is_neg():
        raise BufferError("DLPack cannot describe a negated view; call resolve_neg() first")
    if tensor.dtype in OPAQUE_DTYPES:
        raise BufferError(
            f"DLPack cannot describe {tensor.dtype}; view the tensor as integers first"
        )
    if tensor.layout == torch.strided and not tensor.is_nested and compat.has_storage(tensor):
        check_fits_its_storage(tensor)


def _has_other_views(storage: Storage) -> bool:
    # One tensor and the storage's Python object account for two references.
    return bool(compat.storage_use_count(storage._cdata) > 2)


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
    if _native._is_lent(address):
        _storages.setdefault((address, size), storage)
        return True
    if _stock_is_shared(storage):
        _fallbacks.leave_to_torch(
            "tensors in torch's own shared memory", "other processes may be using them there"
        )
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
        with _move_lock:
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
    _storages[storage.data_ptr(), size] = storage
    return True


def share_tensor(tensor: torch.Tensor, domain: Domain) -> tuple[int, int, object] | None:
    """Shares a plain tensor in place for the native module. Returns None if that is impossible.

    The result has the address and the size of the storage, and an object that the caller must keep
    until the message is encoded.
    """
    old: list[object] = []
    if tensor.numel() == 0 or not share_storage(tensor.untyped_storage(), domain, tensor, old):
        return None
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes(), old or None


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


def _find_storage(address: int, size: int) -> Storage | None:
    storage = _storages.get((address, size))
    if storage is None or storage.data_ptr() != address:
        return None
    storage._fix_weakref()  # type: ignore[attr-defined]
    return storage


def canonical_storage(storage: Storage) -> Storage:
    """Returns the oldest live torch storage over the same shared bytes, which may be `storage`."""
    key = storage.data_ptr(), storage.nbytes()
    if (known := _find_storage(*key)) is not None:
        return known
    _storages[key] = storage
    return storage


def rebuild_storage(data: Tensor) -> Storage:
    known = _find_storage(data.data_ptr(), data.nbytes)
    return canonical_storage(data.torch().untyped_storage()) if known is None else known


def rebuild_shared_tensor(view: torch.Tensor, address: int, size: int) -> torch.Tensor:
    """Puts a received tensor on the canonical storage of the `size` bytes at `address`."""
    storage = view.untyped_storage()
    start = storage.data_ptr()
    is_whole = start == address and storage.nbytes() == size
    if is_whole and _storages.setdefault((address, size), storage) is storage:
        return view
    data = _native._find_bytes(address, size)
    assert data is not None
    offset = (start - address) // view.element_size()
    return view_of(rebuild_storage(data), view.dtype, offset, view.shape, view.stride())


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
        if is_plain(self, allow_autograd=True):
            share_storage(self.untyped_storage(), tensor=self)
        return share_memory(self)

    return move_and_share


def move_into_default_domain() -> None:
    """Makes `share_memory_` move private memory into the default domain."""
    global _moves_into_default_domain
    patches.TENSOR_DLPACK.wrap(_marking_storage)
    _moves_into_default_domain = True
    if not can_swap:
        patches.TENSOR_SHARE_MEMORY.wrap(_moving_tensor)


def _is_in_domain(storage: Storage) -> bool:
    return storage.device.type == "cpu" and _native._is_lent(storage.data_ptr())


def _is_shared(self: Storage) -> bool:
    """Returns whether the storage is in torch's shared memory or in a tensorlease domain."""
    return _stock_is_shared(self) or _is_in_domain(self)


def _try_sharing(storage: Storage) -> bool:
    """Returns whether a storage is in a domain, after moving it if private storages are moved."""
    may_move = _moves_into_default_domain and storage.device.type == "cpu"
    return (may_move or _is_in_domain(storage)) and share_storage(storage)


def _share_memory_(self: Storage, *args: Any, **kwargs: Any) -> Storage:
    """Moves the storage to shared memory, unless it is there already."""
    return self if _try_sharing(self) else _stock_share_memory(self, *args, **kwargs)


def _reduce_storage(storage: Storage) -> Any:
    if _try_sharing(storage):
        return rebuild_storage, (_native._find_bytes(storage.data_ptr(), storage.nbytes()),)
    if storage.nbytes() == 0 and storage.device.type == "cpu":
        return Storage, ()
    return _stock_reduce(storage)  # type: ignore[no-untyped-call]


def _keeping_shape(resize: Callable[..., Any]) -> Callable[..., Any]:
    """A refused resize leaves a tensor with the larger shape, which would reach other tensors."""

    def resize_or_keep(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A subclass must not see the calls that are made here on its behalf.
        with compat.DisableTorchFunctionSubclass():
            is_on_host = self.is_cpu and _is_strided_over_memory(self)
            is_shared = is_on_host and _is_in_domain(self.untyped_storage())
            before = geometry(self) if is_shared else None
        try:
            return resize(self, *args, **kwargs)
        except RuntimeError:
            with compat.DisableTorchFunctionSubclass():
                if before is not None and geometry(self) != before:
                    offset, shape, strides = before
                    self.as_strided_(shape, strides, offset)
            raise

    return resize_or_keep


compat.resolve_torch_aliases()
patches.STORAGE_IS_SHARED.apply(_is_shared)
patches.STORAGE_SHARE_MEMORY.apply(_share_memory_)
patches.STORAGE_REDUCER.apply(_reduce_storage)
patches.TENSOR_RESIZE.wrap(_keeping_shape)
patches.TENSOR_RESIZE_AS.wrap(_keeping_shape)
