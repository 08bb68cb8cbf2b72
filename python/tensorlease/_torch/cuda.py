# SPDX-License-Identifier: Apache-2.0
"""Sharing torch's CUDA tensors. Each use of a tensor is ordered on torch's current stream."""

import sys
from collections.abc import Callable
from multiprocessing import util
from typing import Any

import torch

from tensorlease._native import Domain, Tensor, _memory_order
from tensorlease._serialization import transport
from tensorlease._torch import patches, storages, tensors

_used_devices: set[int] = set()
# The domains in which other processes may have blocks of torch's caching allocator open.
_lent_to: set[Domain] = set()


def current_stream(device: int) -> int:
    """Returns the handle of torch's current stream on `device`, for the native module."""
    _used_devices.add(device)
    return int(torch.cuda.current_stream(device).cuda_stream)


def copy_to_pool(tensor: torch.Tensor, domain: Domain) -> torch.Tensor:
    """Copies a tensor into the domain's GPU pool, keeping the order of its dimensions in memory."""
    order = _memory_order(tensor.stride())
    copy = domain.empty([tensor.shape[dim] for dim in order], tensor.dtype, device=tensor.device)
    return copy.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)


def lend(tensor: torch.Tensor, domain: Domain) -> object:
    """Returns a capsule with which the native module keeps torch from reusing a tensor's memory."""
    for patch in () if _lent_to else patches.CUDA_RELEASES:
        patch.wrap(_collecting_first)
    _lent_to.add(domain)
    return torch.to_dlpack(tensor)  # type: ignore[attr-defined]


def _collecting_first(release: Callable[[], Any]) -> Callable[[], Any]:
    """A block must not go back to the driver while another process has it open."""

    def collect_and_release() -> Any:
        for domain in list(_lent_to):
            domain.collect()
        return release()

    return collect_and_release


def reduce_in_place(tensor: torch.Tensor) -> transport.Reduction:
    """Reduces a plain tensor by sharing its whole storage where it is."""
    storage = tensor.untyped_storage()
    data = transport.destination().share(tensors.bytes_of(storage))
    storages.canonical_storage(storage)
    return _rebuild_in_place, (data, tensor.dtype, *tensors.geometry(tensor))


def _rebuild_in_place(data: Tensor, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    # Even if the storage is known already, `torch()` orders this stream after the sender's work.
    storage = storages.canonical_storage(data.torch().untyped_storage())
    return tensors.view_of(storage, dtype, *geometry)


def _synchronize() -> None:
    for device in _used_devices if torch.cuda.is_initialized() else ():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize(device)


def _synchronize_at_exit(_module: object) -> None:
    """A child of multiprocessing ends by `os._exit`, which would lose the fences of its sends."""
    util.Finalize(None, _synchronize, exitpriority=0)


_synchronize_at_exit(None)
util.register_after_fork(sys.modules[__name__], _synchronize_at_exit)
