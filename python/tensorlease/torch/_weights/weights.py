# SPDX-License-Identifier: Apache-2.0
"""The public functions that publish a model's state in the catalog and load it.

An entry is an ordinary state dict. Beside torch's `_metadata`, it has an attribute with the
non-persistent buffers, which a state dict leaves out.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Catalog
from tensorlease.torch._weights.loading import StateDictLoader, format_keys, registered_tensors
from tensorlease.torch._weights.snapshot import snapshot

_NON_PERSISTENT = "_non_persistent_buffers"


def publish_state_dict(catalog: Catalog, name: str, model: Module | Mapping[str, Any]) -> int:
    """Publishes a copy of a model's state as a catalog entry.

    The state is always copied, so training never changes a published version. Tied weights and
    views of one storage stay so, and are stored once. CUDA tensors are copied into tensorlease's
    pool on their GPU. `catalog.get(name).value` is an ordinary state dict.

    Args:
        catalog: The catalog to publish in.
        name: The name of the entry. An entry with that name is replaced.
        model: A `torch.nn.Module` or a state dict. The entry of a module also has the module's
            non-persistent buffers.

    Returns:
        The version of the new entry.

    Raises:
        TypeError: `model` is neither a module nor a mapping.
        InvalidArgumentError: A tensor is lazy or on the meta device, and so has no data.
        OutOfMemoryError: The domain has no room for the copy.
    """
    if isinstance(model, Module):
        state: Mapping[str, Any] = model.state_dict(keep_vars=True)
        buffers = {
            item.key: item.tensor
            for item in registered_tensors(model)
            if not (item.is_persistent() or item.tensor.is_meta or item.key in state)
        }
    elif isinstance(model, Mapping):
        state = model
        buffers = getattr(state, _NON_PERSISTENT, {})
    else:
        raise TypeError(f"expected a Module or a state dict, not {type(model).__name__}")
    if empty := [
        repr(key)
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and (is_lazy(value) or value.is_meta)
    ]:
        raise InvalidArgumentError(
            f"cannot publish {name!r}: meta or lazy tensors have no data: {format_keys(empty)}"
        )

    copies = snapshot({**state, **buffers}, catalog.domain.copy, to_send=True)
    entry = OrderedDict((key, copies[key]) for key in state)
    setattr(entry, _NON_PERSISTENT, {key: copies[key] for key in buffers})
    if (metadata := getattr(state, "_metadata", None)) is not None:
        entry._metadata = metadata  # type: ignore[attr-defined]
    return catalog.publish(name, entry)


def load_state_dict(
    catalog: Catalog,
    name: str,
    model: Module,
    *,
    newer_than: int = 0,
    timeout: float | None = 60.0,
    copy: bool = False,
    strict: bool = True,
) -> int:
    """Waits for a version of a published state, and loads it into a model.

    By default the model gets new parameters that lie in the entry's own memory, with the entry's
    dtype and device and with `requires_grad` off. A write to such a parameter or buffer reaches
    every process. The running statistics of normalisation layers, non-persistent buffers and extra
    state stay private. Do not load while another thread runs the model.

    Args:
        catalog: The catalog that has the entry.
        name: The name under which `publish_state_dict` published the entry.
        model: The module to load into. It may be on the meta device.
        newer_than: The call waits for a version above this number.
        timeout: How many seconds to wait, or None to wait without limit.
        copy: Whether to copy the values into private memory, for training. The model then keeps
            its parameter objects, dtypes and devices. A parameter on the meta device is replaced.
        strict: Whether a key that only the entry or only the model has is an error.

    Returns:
        The version that was loaded.

    Raises:
        TypeError: `model` is not a module.
        DeadlineError: No such version was published within `timeout`.
        InvalidArgumentError: The entry is no state dict, or its keys, shapes, kinds of number or
            tied weights do not match the model. The error is a `ValueError` that names the keys,
            and the model is left as it was.
    """
    if not isinstance(model, Module):
        raise TypeError(f"expected a Module to load into, not {type(model).__name__}")
    version, state = catalog.wait(name, newer_than, timeout)
    failure = f"cannot load version {version} of {name!r} into this {type(model).__name__}"
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"{failure}: it is a {type(state).__name__}, not a state dict")
    loader = StateDictLoader(model, state, getattr(state, _NON_PERSISTENT, {}), copy)
    if problems := loader.find_problems(strict):
        raise InvalidArgumentError("\n  ".join([f"{failure}:", *problems]))
    loader.load()
    return version
