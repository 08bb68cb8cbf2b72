# SPDX-License-Identifier: Apache-2.0
"""Sharing torch's CUDA tensors. Each use of a tensor is ordered on torch's current stream."""

import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import util
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from tensorlease import _fallbacks, _native
from tensorlease._errors import NotExportableError
from tensorlease._native import Domain, Tensor, _memory_order
from tensorlease._serialization import transport
from tensorlease._signals import signal_safe
from tensorlease._torch import captures, compat, patches, storages, tensors  # noqa: F401

_SEND_WAIT, _STREAM_WAIT = 60.0, 5.0
_used_devices: set[int] = set()


def current_stream(device: int) -> int:
    """Returns the handle of torch's current stream on `device`, for the native module."""
    if device not in _used_devices:
        torch.cuda.current_stream(device)  # This initialises CUDA, and checks the device.
        _used_devices.add(device)
    return compat.cuda_raw_stream(device)  # type: ignore[no-any-return]


def share_the_gpu_with_torch() -> None:
    """Makes torch ask for our idle memory when it tidies up or runs out."""
    if torch.version.cuda is None:
        return
    for patch in filter(patches.Patch.has_target, patches.CUDA_RELEASES):
        patch.wrap(partial(_preceded_by, _native._give_back_device_memory))
    patches.CUDA_IPC_COLLECT.wrap(partial(_preceded_by, _native._reclaim_keep_alives))
    if not _native._hook_torch_cuda_allocator():
        _fallbacks.leave_to_torch(
            "retries of CUDA allocations",
            "this allocator cannot be hooked, so only empty_cache frees tensorlease's idle memory",
        )


def _preceded_by(give_back: Callable[[], None], release: Callable[[], Any]) -> Callable[[], Any]:
    def give_back_and_release() -> Any:
        give_back()
        return release()

    return give_back_and_release


def empty_cache() -> None:
    torch.cuda.empty_cache()


def copy_to_pool(tensor: torch.Tensor, domain: Domain) -> torch.Tensor:
    """Copies a tensor into the domain's GPU pool, keeping the order of its dimensions in memory."""
    order = _memory_order(tensor.stride())
    copy = domain.empty([tensor.shape[dim] for dim in order], tensor.dtype, device=tensor.device)
    return copy.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)


def prepare_to_lend(tensor: torch.Tensor) -> int:
    """The native module calls this before it replaces the deleter of a tensor's storage.

    Returns the tensor's address. Asking for that gives a lazy clone memory of its own.
    """
    if not (tensor.is_cuda and compat.has_storage(tensor)):
        return 0
    patches.TENSOR_RECORD_STREAM.wrap(_recording_on_leased)
    return tensor.data_ptr()


def _recording_on_leased(record: Callable[..., None]) -> Callable[..., None]:
    """Torch's allocator ignores `record_stream` for a storage with another deleter."""

    def record_stream(self: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        with signal_safe(compat.DisableTorchFunction()), compat.DisableTorchDispatch():
            if self.is_cuda and compat.has_storage(self):
                stand_in = torch.empty(0, device=self.device)
                if _native._stand_in_for_leased(stand_in, self):
                    record(stand_in, *args, **kwargs)
        return record(self, *args, **kwargs)

    return record_stream


def reduce_in_place(tensor: torch.Tensor) -> Any:
    """Reduces a plain tensor by sharing its whole storage where it is."""
    storage = tensor.untyped_storage()
    try:
        data = transport.destination().share(tensors.bytes_of(storage))
    except NotExportableError as error:
        return _reduce_by_torch(tensor, error)
    storages.canonical_storage(storage)
    return _rebuild_in_place, (data, tensor.dtype, *tensors.geometry(tensor))


def _reduce_by_torch(tensor: torch.Tensor, refusal: NotExportableError) -> Any:
    """Torch can share some memory that we cannot, such as segments with only fabric handles."""
    try:
        reduction = reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise refusal from error
    _fallbacks.leave_to_torch("CUDA tensors that tensorlease cannot export", str(refusal))
    return reduction


def _rebuild_in_place(data: Tensor, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    # Even if the storage is known already, `torch()` orders this stream after the sender's work.
    storage = storages.canonical_storage(data.torch().untyped_storage())
    return tensors.view_of(storage, dtype, *geometry)


def _wait_while(is_pending: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while is_pending() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_current_stream_busy() -> bool:
    if torch.cuda.is_current_stream_capturing():
        return False
    return not all(torch.cuda.current_stream(device).query() for device in _used_devices)


def _finish_queued_work() -> None:
    """Waits for the work that others may depend on, but lets no stuck kernel prevent the exit."""
    if _used_devices and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        _wait_while(_native._has_pending_sends, _SEND_WAIT)
        # A receiver's writes in place have no fence.
        _wait_while(_is_current_stream_busy, _STREAM_WAIT)


def _finish_at_exit(_module: object) -> None:
    """A child of multiprocessing ends by `os._exit`, which would lose its queued work."""
    util.Finalize(None, _finish_queued_work, exitpriority=0)


_finish_at_exit(None)
util.register_after_fork(sys.modules[__name__], _finish_at_exit)
