# SPDX-License-Identifier: Apache-2.0
"""Pinning a batch where it lies in shared memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack

from tensorlease import _fallbacks, _native
from tensorlease._errors import DeviceError, OutOfMemoryError
from tensorlease._torch import compat, tensors


class _PinInPlace(TorchFunctionMode):
    """Takes over `Tensor.pin_memory` on this thread, also inside a batch's own `pin_memory`."""

    def __init__(self, device: int) -> None:
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The pinned tensor is made through DLPack, so torch must copy a dtype that DLPack lacks.
        can_pin = func is torch.Tensor.pin_memory and args[0].dtype not in tensors.OPAQUE_DTYPES
        if can_pin and tensors.is_plain(args[0]) and _native._is_lent(args[0].data_ptr()):
            try:
                return from_dlpack(_native._pin(args[0], self._device))
            except (DeviceError, OutOfMemoryError) as error:
                _fallbacks.leave_to_torch("pinning the batches that CUDA refuses", str(error))
        return func(*args, **(kwargs or {}))


def pin(batch: Any, device: str | None = None) -> Any:
    """Pins the tensors that torch would pin, and copies only those that are not plain or shared."""
    is_for_cuda = (device or "cuda").startswith("cuda") and torch.version.cuda is not None
    if is_for_cuda and torch.cuda.is_available():
        mode = _PinInPlace(torch.cuda.current_device())
        # A signal handler could raise inside a `with` statement's calls, and leave the mode on. It
        # could also raise while an alias is resolved, so both are resolved before the mode is on.
        push, pop = compat.push_function_mode, compat.pop_function_mode
        try:
            push(mode)
            return compat.pin_memory(batch, device)
        finally:
            pop()
    return compat.pin_memory(batch, device)
