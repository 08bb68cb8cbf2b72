# SPDX-License-Identifier: Apache-2.0
"""Pinning a batch where it lies in shared memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.dlpack import from_dlpack

from tensorlease import _native


def _devices_in_use() -> list[int]:
    """The NVIDIA GPUs to which this process may upload. The current one is last."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return []
    current = torch.cuda.current_device()
    others = (device for device in range(torch.cuda.device_count()) if device != current)
    return [*filter(torch._C._cuda_hasPrimaryContext, others), current]


def _is_plain_and_shared(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and tensor.is_cpu
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and _native._is_lent(tensor.data_ptr())
    )


class _InPlace(TorchFunctionMode):
    """Takes over `Tensor.pin_memory` on this thread, also inside a batch's own `pin_memory`."""

    def __init__(self, devices: list[int]) -> None:
        self._devices = devices

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.pin_memory and _is_plain_and_shared(args[0]):
            return from_dlpack(_native._pin(args[0], self._devices))
        return func(*args, **(kwargs or {}))


def pin(batch: Any) -> Any:
    """Pins what torch would. It copies only what cannot be pinned in place."""
    if devices := _devices_in_use():
        mode = _InPlace(devices)
        # A signal handler could raise inside a `with` statement's calls, and leave the mode on.
        try:
            torch._C._push_on_torch_function_stack(mode)
            return pin_memory(batch)  # type: ignore[no-untyped-call]
        finally:
            torch._C._pop_torch_function_stack()
    return pin_memory(batch)  # type: ignore[no-untyped-call]
