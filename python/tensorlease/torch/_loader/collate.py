# SPDX-License-Identifier: Apache-2.0
"""Default collation that writes batches straight into shared memory."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorlease._native import Domain
from tensorlease._torch import compat, patches


def collate_into(domain: Domain) -> None:
    """Makes `default_collate` in this process stack tensors and numpy arrays in `domain`."""
    stock_collate = compat.collate_tensor_fn

    def stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if not first.is_cpu or first.is_nested or first.layout is not torch.strided:
            return stock_collate(batch, collate_fn_map=collate_fn_map)
        try:
            out = domain.empty((len(batch), *first.shape), first.dtype)
        except ValueError:  # Only torch supports this dtype or this number of dimensions.
            return stock_collate(batch, collate_fn_map=collate_fn_map)
        if type(first) is not torch.Tensor:
            # A subclass decides what type its batches have, as it does in torch's collation.
            out = first.new(out.untyped_storage()).resize_(out.shape)
        return torch.stack(batch, out=out)  # type: ignore[arg-type]

    # A function that the program has registered for tensors stays in place.
    if compat.collate_fn_map.get(torch.Tensor) is stock_collate:
        patches.COLLATE_TENSORS.apply(stack)
