# SPDX-License-Identifier: Apache-2.0
"""Turns a state into a snapshot: the pickle that `torch.save` would make, and its storages."""

import ctypes
import functools
import gc
import io
import pickle
import sys
from collections.abc import Callable
from operator import methodcaller
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils.dlpack import from_dlpack

from tensorlease import _fallbacks, _native
from tensorlease._checkpoints.memory import ALIGNMENT, Snapshot
from tensorlease._errors import DeviceError, InvalidArgumentError, OutOfMemoryError
from tensorlease._torch import compat, tensors

_PROTOCOL = 2
"""`torch.load` knows no other protocol under `weights_only`."""
_LARGE_BYTES = 1 << 20

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _without_collections(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """The objects made for each tensor would start full collections, which outlast the copy."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return call


class _StorageId(tuple[Any, ...]):
    """Stands for a storage in a reduction, and has the storage's persistent id."""

    __slots__ = ()


class _Call:
    """An object that unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, but reduces plain tensors itself in a fraction of the time."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.storages: list[tensors.Storage] = []
        self._ids: dict[int, tuple[_StorageId, torch.dtype | None]] = {}
        self._types = {
            dtype: getattr(torch, name) for dtype, name in compat.storage_names().items()
        }
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)

    def _add(
        self, storage: tensors.Storage, dtype: torch.dtype | None
    ) -> tuple[_StorageId, torch.dtype | None]:
        """Returns a storage's id, and the dtype under which it was first added, if it had one."""
        if (known := self._ids.get(storage._cdata)) is not None:
            return known
        size, device = storage.nbytes(), storage.device
        if dtype is None or dtype not in self._types or size % dtype.itemsize:
            kind, dtype = tensors.Storage, None
        else:
            kind, size = self._types[dtype], size // dtype.itemsize
        location = "cpu" if device.type == "cpu" else torch.serialization.location_tag(storage)
        known = _StorageId(("storage", kind, str(len(self.storages)), location, size)), dtype
        self._ids[storage._cdata] = known
        self.storages.append(storage)
        return known

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is int or kind is str or kind is tuple:
            return None
        if kind is _StorageId:
            return tuple(obj)
        if isinstance(obj, tensors.Storage):
            return tuple(self._add(obj, None)[0])
        if isinstance(obj, torch.TypedStorage):
            storage_id, dtype = self._add(obj._untyped_storage, obj.dtype)
            if dtype != obj.dtype:
                raise InvalidArgumentError(
                    f"cannot save a tensor of {obj.dtype} that is not plain, and views the storage "
                    "of a tensor with another dtype; clone it first"
                )
            return tuple(storage_id)
        return None

    def reducer_override(self, obj: Any) -> Any:
        if tensors.is_plain(obj, allow_cuda=True) and not obj.__dict__:
            return self._reduce_tensor(obj)
        if type(obj) is self._ndarray and obj.nbytes >= _LARGE_BYTES and not obj.dtype.hasobject:
            return self._reduce_ndarray(obj)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        storage, dtype = tensor.untyped_storage(), tensor.dtype
        offset, shape, strides = tensors.geometry(tensor)
        if offset or tensor.nbytes > storage.nbytes() or not tensor.is_contiguous():
            tensors.check_fits_its_storage(tensor)
        storage_id, stored_dtype = self._add(storage, dtype)
        arguments = storage_id, offset, shape, strides, False, None
        if stored_dtype is dtype:
            return compat.rebuild_tensor, arguments
        return compat.rebuild_tensor_as, (*arguments, dtype)

    def _reduce_ndarray(self, array: Any) -> Any:
        """Makes a storage of an array's bytes, which this protocol would slowly turn into text."""
        order = "F" if array.flags.fnc else "C"
        flat = array.ravel(order)
        flat = flat if flat.flags.writeable else flat.copy()
        data = _Call(methodcaller("numpy", force=True), torch.from_numpy(flat.view("uint8")))
        return self._ndarray, (array.shape, array.dtype, data, 0, None, order)


class PickledState:
    """A state that has been pickled, and whose storages have yet to be copied."""

    @_without_collections
    def __init__(self, state: object) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(state)
        self._pickle, self._storages = file.getvalue(), pickler.storages
        self._sizes = [*(storage.nbytes() for storage in self._storages), len(self._pickle)]
        self.nbytes = sum(size + -size % ALIGNMENT for size in self._sizes)

    @_without_collections
    def copy_into(self, data: _native.Tensor) -> Snapshot:
        snapshot = Snapshot(data, self._sizes)
        *ranges, pickled = snapshot.ranges()
        start, has_threads = data.data_ptr(), torch.get_num_threads() > 1
        on_host: list[tuple[tensors.Storage, slice]] = []
        on_gpus: list[tuple[tensors.Storage, slice]] = []
        for pair in zip(self._storages, ranges, strict=True):
            (on_gpus if tensors.is_on_cuda(pair[0]) else on_host).append(pair)
        # The host's storages are copied while those of the GPUs are on their way.
        pinned = _pin(data, on_gpus[0][0].device.index) if on_gpus else None
        for storage, where in on_gpus:
            assert pinned is not None
            pinned[where].copy_(tensors.bytes_of(storage), non_blocking=True)
        for storage, where in on_host:
            size = where.stop - where.start
            if storage.device.type != "cpu" or (has_threads and size >= _LARGE_BYTES):
                data.torch()[where].copy_(tensors.bytes_of(storage))
            elif size:
                ctypes.memmove(start + where.start, storage.data_ptr(), size)
        ctypes.memmove(start + pickled.start, self._pickle, len(self._pickle))
        for device in {storage.device for storage, _ in on_gpus}:
            torch.cuda.current_stream(device).synchronize()
        return snapshot


def _pin(data: _native.Tensor, device: int) -> torch.Tensor:
    """Returns the same memory, page-locked. It stays so for the next snapshot that lies there."""
    try:
        return from_dlpack(_native._pin(data, device))
    except (DeviceError, OutOfMemoryError) as error:
        _fallbacks.leave_to_torch("copying to checkpoints that CUDA refuses to pin", str(error))
        return data.torch()
