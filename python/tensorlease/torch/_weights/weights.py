# SPDX-License-Identifier: Apache-2.0
"""A model's state in the catalog.

An entry is an ordinary state dict. Beside torch's `_metadata`, it has an attribute with the
buffers that a state dict leaves out.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Catalog
from tensorlease.torch._weights.fitting import Fitting, list_some, slots_of
from tensorlease.torch._weights.snapshot import snapshot

_UNSAVED = "_non_persistent_buffers"


def publish_state_dict(catalog: Catalog, name: str, model: Module | Mapping[str, Any]) -> int:
    """Publishes a copy of a model's state, or of a state dict, and returns its version.

    Tied weights and views of one storage stay so, and are stored once.
    """
    if isinstance(model, Module):
        state: Mapping[str, Any] = model.state_dict(keep_vars=True)
        unsaved = {
            slot.key: slot.tensor
            for slot in slots_of(model)
            if not (slot.is_saved() or slot.tensor.is_meta or slot.key in state)
        }
    elif isinstance(model, Mapping):
        state = model
        unsaved = getattr(state, _UNSAVED, {})
    else:
        raise TypeError(f"expected a Module or a state dict, not {type(model).__name__}")
    if empty := [
        repr(key)
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and (is_lazy(value) or value.is_meta)
    ]:
        raise InvalidArgumentError(
            f"cannot publish {name!r}: meta or lazy tensors have no data: {list_some(empty)}"
        )

    copies = snapshot({**state, **unsaved}, catalog.domain.copy, to_send=True)
    entry = OrderedDict((key, copies[key]) for key in state)
    setattr(entry, _UNSAVED, {key: copies[key] for key in unsaved})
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
    """Waits for a version above `newer_than`, loads it into `model` and returns its number.

    The model, which may be on the meta device, gets frozen parameters in the entry's own memory.
    With `copy`, the values are copied into the parameters that it has.

    If the entry does not fit, this raises `ValueError` and changes nothing. Without `strict`, keys
    that only one of the two has are passed over.
    """
    if not isinstance(model, Module):
        raise TypeError(f"expected a Module to load into, not {type(model).__name__}")
    version, state = catalog.wait(name, newer_than, timeout)
    failure = f"cannot load version {version} of {name!r} into this {type(model).__name__}"
    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"{failure}: it is a {type(state).__name__}, not a state dict")
    fitting = Fitting(model, state, getattr(state, _UNSAVED, {}), copy)
    if problems := fitting.find_problems(strict):
        raise InvalidArgumentError("\n  ".join([f"{failure}:", *problems]))
    fitting.load()
    return version
