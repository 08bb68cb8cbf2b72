# SPDX-License-Identifier: Apache-2.0
"""Copying a model's tensors so that tied weights and views of one storage stay that way.

`tensorlease.torch` must be importable on a torch that lacks the private names that `tensors` needs.
So this module imports `tensors` at the first use.
"""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from tensorlease import _native


def _view(data: torch.Tensor, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    from tensorlease._torch import tensors

    return tensors.view_of(data.untyped_storage(), dtype, *geometry)


class _View:
    """An object that unpickles as a view. Views sent as tensors would each get a torch storage."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Callable[..., torch.Tensor], tuple[Any, ...]]:
        return _view, self._arguments


def _copy_views(
    views: list[torch.Tensor], copy_bytes: Callable[[torch.Tensor], torch.Tensor], to_send: bool
) -> list[Any]:
    """Copies distinct views of one storage, as the native layout planner directs."""
    from tensorlease._torch import tensors

    geometries = [(view.element_size(), *tensors.geometry(view)) for view in views]
    begin, end, last, is_compacted = _native._plan_storage_copy(geometries)
    if is_compacted:
        return _copy_views([views[0].detach().clone()], copy_bytes, to_send)
    # Torch storages at one address can differ in size, so this takes one that has the whole range.
    storage = views[last].untyped_storage()
    data = copy_bytes(tensors.view_of(storage, torch.uint8, begin, (end - begin,), (1,)))
    make = _View if to_send and len(views) > 1 else _view
    return [
        make(data, view.dtype, offset - begin // view.element_size(), shape, strides)
        for view, (_, offset, shape, strides) in zip(views, geometries, strict=True)
    ]


def snapshot(
    values: Mapping[str, Any],
    copy_bytes: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    *,
    to_send: bool = False,
) -> dict[str, Any]:
    """Copies each value. Equal views become one object, and views of a storage share its copy.

    `copy_bytes` copies a row of bytes. With `to_send`, the result is only good for pickling.
    """
    from tensorlease._torch import tensors

    copies = dict.fromkeys(values)
    storages: dict[Hashable, dict[Hashable, list[str]]] = {}
    memo: dict[int, Any] = {}
    for key, value in values.items():
        is_plain = tensors.is_plain(value, allow_autograd=True, allow_cuda=True)
        if is_plain and value.numel() > 0 and value.data_ptr() != 0:
            views = storages.setdefault((value.device, value.untyped_storage().data_ptr()), {})
            views.setdefault((value.dtype, tensors.geometry(value)), []).append(key)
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
