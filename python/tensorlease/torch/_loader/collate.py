# SPDX-License-Identifier: Apache-2.0
"""Default collation that writes batches straight into shared memory.

A batch has the values, the dtype and the type that it has with no workers, and it is contiguous,
as it is with torch's workers.
"""

import functools
import operator
from typing import Any

import torch
from torch.utils.data import default_collate

from tensorlease import _native
from tensorlease._native import Domain
from tensorlease._torch import compat, patches

# A batch of this many bytes will have left the processor's caches by the time that it is used.
_BEYOND_CACHES = 16 << 20
_dtype_of = operator.attrgetter("dtype")


def _has_own_memory(kind: type) -> bool:
    """Returns whether torch's own kernels read the instances of a type."""
    dispatch = torch.Tensor.__torch_dispatch__
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is dispatch


def _allocate(domain: Domain, batch: Any) -> torch.Tensor | None:
    """Returns the tensor to stack `batch` into, or None if torch has to make that tensor."""
    kinds, first = set(map(type, batch)), batch[0]
    if not first.is_cpu or not all(map(_has_own_memory, kinds)):
        return None
    try:
        dtype = functools.reduce(torch.promote_types, set(map(_dtype_of, batch)))
        out: torch.Tensor = domain.empty((len(batch), *first.shape), dtype)
    except (RuntimeError, ValueError):
        # The dtypes have no common one, or DLPack lacks that dtype or this number of dimensions.
        return None
    return out


def collate_into(domain: Domain) -> None:
    """Makes `default_collate` in this process stack tensors and numpy arrays in `domain`."""
    stock_collate = compat.collate_tensor_fn

    def stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
        if (out := domain._stack_small(batch)) is not None:
            return out
        if (out := domain._empty_batch(batch)) is None:
            if batch[0].is_nested or batch[0].layout is not torch.strided:
                # Torch refuses these samples, with messages of its own.
                return stock_collate(batch, collate_fn_map=collate_fn_map)
            out = _allocate(domain, batch)
        if out is not None:
            if out.nbytes >= _BEYOND_CACHES and _native._stack_streaming(batch, out):
                return out
            try:
                return torch.stack(batch, 0, out=out)
            except Exception:
                # Autograd and some subclasses refuse `out`. Any other error comes again below.
                del out
        return torch.stack(batch, 0)

    # A function that the program has registered for tensors stays in place.
    if compat.collate_fn_map.get(torch.Tensor) is stock_collate:
        patches.COLLATE_TENSORS.apply(stack)


def shortcut(collate_fn: Any, domain: Domain) -> Any:
    """Returns a function with the results of `collate_fn`, which is faster for small samples.

    It is native, so that it adds no frame to a traceback. Call this after `collate_into`.
    """
    rules = compat.collate_fn_map
    if (
        collate_fn is not default_collate
        or not all(map(compat.is_torchs_own, (collate_fn, compat.collate_module.collate)))
        # The program may have registered functions of its own.
        or getattr(rules.get(torch.Tensor), "__module__", None) != __name__
        or any(issubclass(container, kind) for kind in rules for container in (dict, tuple))
    ):
        return collate_fn
    return functools.partial(domain._collate_small, collate_fn, rules, rules.copy())
