# SPDX-License-Identifier: Apache-2.0
"""Copies of a model's tensors that keep what is tied together."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from tensorlease._torch import tensors as sharing


def _is_plain(value: object) -> bool:
    """Whether it is some bytes of a storage, and nothing more."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and (value.is_cpu or value.is_cuda)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
        and value.numel() > 0
        and value.data_ptr() != 0
    )


def _identity(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, sharing.geometry(tensor)


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    offset, shape, strides = sharing.geometry(tensor)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return offset * tensor.element_size(), (last + 1) * tensor.element_size()


def _view(data: torch.Tensor, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    return sharing.view_of(data.untyped_storage(), dtype, *geometry)


class _View:
    """Unpickles as a view of `data`. Sent as tensors, views would get a torch storage each."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Callable[..., torch.Tensor], tuple[Any, ...]]:
        return _view, self._arguments


def _copy_views(
    views: list[torch.Tensor], copy_bytes: Callable[[torch.Tensor], torch.Tensor], to_send: bool
) -> list[Any]:
    """Copies the part of one storage that its views span."""
    starts, ends = zip(*map(_byte_range, views), strict=True)
    if len(views) == 1 and ends[0] - starts[0] > views[0].nbytes:
        return _copy_views([views[0].detach().clone()], copy_bytes, to_send)
    start, end = min(starts), max(ends)
    start -= start % max(view.element_size() for view in views)
    storage = views[ends.index(end)].untyped_storage()
    data = copy_bytes(sharing.view_of(storage, torch.uint8, start, (end - start,), (1,)))
    make = _View if to_send and len(views) > 1 else _view
    return [
        make(data, view.dtype, (first - start) // view.element_size(), *sharing.geometry(view)[1:])
        for view, first in zip(views, starts, strict=True)
    ]


def snapshot(
    values: Mapping[str, Any],
    copy_bytes: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    *,
    to_send: bool = False,
) -> dict[str, Any]:
    """Copies each value. Equal views become one object, and views of a storage share its copy."""
    copies = dict.fromkeys(values)
    storages: dict[Hashable, dict[Hashable, list[str]]] = {}
    memo: dict[int, Any] = {}
    for key, value in values.items():
        if _is_plain(value):
            views = storages.setdefault((value.device, value.untyped_storage().data_ptr()), {})
            views.setdefault(_identity(value), []).append(key)
        elif isinstance(value, torch.Tensor):
            if id(value) not in memo:
                memo[id(value)] = value.detach().clone()
            copies[key] = memo[id(value)]
        else:
            copies[key] = copy.deepcopy(value, memo)
    for views in storages.values():
        originals = [values[keys[0]] for keys in views.values()]
        made = _copy_views(originals, copy_bytes, to_send)
        for keys, view in zip(views.values(), made, strict=True):
            copies.update(dict.fromkeys(keys, view))
    return copies
