# SPDX-License-Identifier: Apache-2.0
"""Torch's CUDA tensors. Each use is ordered on torch's current stream."""

import functools
import sys
from collections.abc import Callable
from multiprocessing import util
from typing import Any

import torch

from tensorlease._native import Domain, Tensor, _memory_order
from tensorlease._serialization import transport
from tensorlease._torch import tensors as sharing

_used_devices: set[int] = set()
# The domains in which other processes may have blocks of torch's caching allocator open.
_borrowers: set[Domain] = set()


def current_stream(device: int) -> int:
    """For the native module."""
    _used_devices.add(device)
    return int(torch.cuda.current_stream(device).cuda_stream)


def copy_to_pool(tensor: torch.Tensor, domain: Domain) -> torch.Tensor:
    """For the native module: a copy that keeps the order of the dimensions in memory."""
    order = _memory_order(tensor.stride())
    copy = domain.empty([tensor.shape[dim] for dim in order], tensor.dtype, device=tensor.device)
    return copy.permute([order.index(dim) for dim in range(tensor.ndim)]).copy_(tensor)


def lend(tensor: torch.Tensor, domain: Domain) -> object:
    """For the native module: a capsule that keeps a tensor's memory from being reused."""
    if not _borrowers:
        torch.cuda.empty_cache = _after_collecting(torch.cuda.empty_cache)
        torch.cuda.memory.empty_cache = _after_collecting(torch.cuda.memory.empty_cache)
        torch.cuda.ipc_collect = _after_collecting(torch.cuda.ipc_collect)
    _borrowers.add(domain)
    return torch._C._to_dlpack(tensor)


def _after_collecting(function: Callable[[], Any]) -> Callable[[], Any]:
    """A block must not go back to the driver while another process has it open."""

    @functools.wraps(function)
    def collect_first() -> Any:
        for domain in list(_borrowers):
            domain.collect()
        return function()

    return collect_first


def reduce_empty(tensor: torch.Tensor) -> transport.Reduction:
    return _rebuild_empty, (tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def _rebuild_empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def reduce_in_place(tensor: torch.Tensor) -> transport.Reduction:
    """Shares a plain tensor's whole storage where it is."""
    storage = tensor.untyped_storage()
    whole = sharing.view_of(storage, torch.uint8, 0, (storage.nbytes(),), (1,))
    data = transport.destination().share(whole)
    sharing.unique(storage)
    return _rebuild_in_place, (data, tensor.dtype, *sharing.geometry(tensor))


def _rebuild_in_place(data: Tensor, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    # Even if the storage is known already, `torch()` orders this stream after the sender's work.
    return sharing.view_of(sharing.unique(data.torch().untyped_storage()), dtype, *geometry)


def _finish_work() -> None:
    for device in _used_devices if torch.cuda.is_initialized() else ():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize(device)


def _finish_work_at_exit(_module: object) -> None:
    """A child of multiprocessing ends by `os._exit`, which would lose the fences of its sends."""
    util.Finalize(None, _finish_work, exitpriority=0)


_finish_work_at_exit(None)
util.register_after_fork(sys.modules[__name__], _finish_work_at_exit)
