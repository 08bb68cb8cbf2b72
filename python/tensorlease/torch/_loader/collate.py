# SPDX-License-Identifier: Apache-2.0
"""Default collation, straight into shared memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate

from tensorlease._native import Domain


def collate_into(domain: Domain) -> None:
    """Makes `default_collate` in this process stack tensors and numpy arrays in `domain`."""
    by_torch = collate.collate_tensor_fn

    def stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if not first.is_cpu or first.is_nested or first.layout is not torch.strided:
            return by_torch(batch, collate_fn_map=collate_fn_map)
        try:
            out = domain.empty((len(batch), *first.shape), first.dtype)
        except ValueError:  # a dtype or a number of dimensions that only torch has
            return by_torch(batch, collate_fn_map=collate_fn_map)
        if type(first) is not torch.Tensor:
            # A subclass decides, as it does for torch, what type its batches have.
            out = first.new(out.untyped_storage()).resize_(out.shape)
        return torch.stack(batch, out=out)  # type: ignore[arg-type]

    if collate.default_collate_fn_map.get(torch.Tensor) is by_torch:
        collate.default_collate_fn_map[torch.Tensor] = stack
