# SPDX-License-Identifier: Apache-2.0
"""Chooses the GPU on which a rank receives, without starting CUDA."""

import os

import torch
import torch.distributed as dist

from tensorlease import _native
from tensorlease._torch import compat


def _bound_device(group: dist.ProcessGroup) -> int | None:
    """Returns the `device_id` of the group, or else that of the default group."""
    for candidate in (group, dist.group.WORLD):
        device = getattr(candidate, "bound_device_id", None)
        if device is not None and device.type == "cuda" and device.index is not None:
            return int(device.index)
    return None


def choose_device(group: dist.ProcessGroup) -> int | None:
    """Returns None if there is no GPU. Call it on the user's thread, which has a current device."""
    if (count := _native._device_count()) == 0:
        return None
    bound = _bound_device(group)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        current = torch.cuda.current_device()
        # Device 0 is also current in a program that has never chosen or used it.
        if bound is None or compat.cuda_has_primary_context(current):
            return current
    if bound is not None:
        return bound
    local_rank = os.environ.get("LOCAL_RANK", "")
    return int(local_rank) % count if local_rank.isdecimal() else 0
