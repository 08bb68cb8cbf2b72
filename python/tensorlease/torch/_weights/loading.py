# SPDX-License-Identifier: Apache-2.0
"""Checking that a published state dict matches a model, and loading it into the model."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from tensorlease.torch._weights.snapshot import snapshot

# This attribute marks a model's tensor that lies in an entry's memory. Its value says whether the
# tensor was trainable before.
_ATTACHED = "_tensorlease_attached"
_MAX_LISTED_KEYS = 20


class RegisteredTensor(NamedTuple):
    """A parameter or a buffer of a model, and the module that it is registered with."""

    key: str
    module: Module
    table: dict[str, Any]
    name: str
    tensor: torch.Tensor

    def is_persistent(self) -> bool:
        return self.name not in self.module._non_persistent_buffers_set

    def is_running_statistic(self) -> bool:
        return self.table is self.module._buffers and "track_running_stats" in vars(self.module)


def registered_tensors(model: Module) -> list[RegisteredTensor]:
    return [
        RegisteredTensor(f"{path}.{name}" if path else name, module, table, name, tensor)
        for path, module in model.named_modules(remove_duplicate=False)
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]


def format_keys(items: list[str]) -> str:
    more = len(items) - _MAX_LISTED_KEYS
    return ", ".join(items[:_MAX_LISTED_KEYS]) + (f" and {more} more" if more > 0 else "")


def _is_trainable(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or getattr(tensor, _ATTACHED, False)


def _has_stock_load(module: Module) -> bool:
    """Returns whether torch's loading would do no more than assign the module's tensors."""
    kind = type(module)
    return (
        not (module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
        and kind._load_from_state_dict is Module._load_from_state_dict
        and kind.load_state_dict is Module.load_state_dict
        and kind.__setattr__ is Module.__setattr__
    )


def _extra_state_of(model: Module, state: Mapping[str, Any]) -> list[tuple[Module, Any]]:
    """Returns each module that takes extra state, with a copy of its value in `state`."""
    keys = {
        key: module
        for path, module in model.named_modules()
        if type(module).set_extra_state is not Module.set_extra_state
        and (key := f"{path}._extra_state".removeprefix(".")) in state
    }
    return [(keys[key], value) for key, value in snapshot({k: state[k] for k in keys}).items()]


def _is_compatible(value: object, tensor: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and (
        is_lazy(tensor)
        or (
            value.shape == tensor.shape
            and value.layout == tensor.layout
            and value.is_floating_point() == tensor.is_floating_point()
            and value.is_complex() == tensor.is_complex()
        )
    )


def _describe(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    if is_lazy(value):
        return "a lazy tensor"
    layout = "" if value.layout == torch.strided else f" {value.layout}"
    return f"{value.dtype}{list(value.shape)}{layout}".replace("torch.", "")


class StateDictLoader:
    """Loads one state dict into one model. `buffers` has the non-persistent buffers.

    The model's tensors are tracked by identity, so that ties are kept and hooks may rename keys.
    """

    def __init__(
        self, model: Module, state: Mapping[str, Any], buffers: Mapping[str, Any], copy: bool
    ) -> None:
        self._model, self._state, self._copy = model, state, copy
        self._items = registered_tensors(model)
        self._old = model.state_dict(keep_vars=True)
        registered = {id(item.tensor) for item in self._items}
        # The modules load all other values themselves, such as extra state or packed weights.
        self._targets: dict[str, torch.Tensor] = {
            key: tensor
            for key, tensor in self._old.items()
            if id(tensor) in registered and key in state
        }
        self._values = {key: state[key] for key in self._targets}
        # These are the ids of the tensors that must not lie in the entry's memory.
        self._private = {id(item.tensor) for item in self._items if item.is_running_statistic()}
        self._unfilled: list[str] = []
        saved = set(map(id, self._old.values()))
        for item in self._items:
            if not item.is_persistent() and id(item.tensor) not in saved:
                self._plan_buffer(item, buffers.get(item.key))

    def _plan_buffer(self, item: RegisteredTensor, value: torch.Tensor | None) -> None:
        """A non-persistent buffer may be scratch space, so the model keeps its own if it can."""
        if value is None:
            if item.tensor.is_meta:
                self._unfilled.append(item.key)
        elif item.tensor.is_meta or (not self._copy and item.tensor.device != value.device):
            self._targets[item.key], self._values[item.key] = item.tensor, value
            self._private.add(id(item.tensor))

    def find_problems(self, strict: bool) -> list[str]:
        """Returns one line for each kind of mismatch between the state dict and the model."""
        wrong, untied = [], []
        first_keys: dict[int, str] = {}
        for key, tensor in self._targets.items():
            value = self._values[key]
            if not _is_compatible(value, tensor):
                wrong.append(f"{key!r} is {_describe(value)}, not {_describe(tensor)}")
                continue
            first = first_keys.setdefault(id(tensor), key)
            if value is not self._values[first] and not torch.equal(value, self._values[first]):
                untied.append(f"{first!r} and {key!r}")
        problems = {"in the entry": wrong, "tied in the model, but unequal in the entry": untied}
        if strict:
            problems |= {
                "missing from the entry": [repr(k) for k in self._old if k not in self._state],
                "not in the model": [repr(k) for k in self._state if k not in self._old],
                "non-persistent buffers on the meta device, which only an entry that was "
                "published from a Module has": list(map(repr, self._unfilled)),
            }
        return [f"{what}: {format_keys(keys)}" for what, keys in problems.items() if keys]

    def load(self) -> None:
        is_all_tensors = self._old.keys() <= self._targets.keys()
        if not self._copy and is_all_tensors and all(map(_has_stock_load, self._model.modules())):
            self._assign(self._make_attached())
        else:
            self._load_by_torch()
        if not self._copy:
            self._freeze()

    def _load_by_torch(self) -> None:
        """Loads with torch's own method. If a module raises, the model gets its old state back."""
        old_extra_state = _extra_state_of(self._model, self._old)
        try:
            # Copying cannot be undone, so the extra state, which may be refused, is set first.
            for module, value in _extra_state_of(self._model, self._state) if self._copy else ():
                module.set_extra_state(value)
            replacements = self._make_copies() if self._copy else self._make_attached()
            self._assign(replacements)
            state = self._state_to_load({} if self._copy else replacements)
            self._model.load_state_dict(state, strict=False, assign=not self._copy)
        except BaseException:
            self._assign({})
            for module, value in old_extra_state:
                module.set_extra_state(value)
            raise

    def _assign(self, replacements: Mapping[int, torch.Tensor]) -> None:
        for item in self._items:
            item.table[item.name] = replacements.get(id(item.tensor), item.tensor)

    def _wrap_parameters(self, values: Mapping[str, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns the replacement of each model tensor by its id, as a `Parameter` if needed."""
        parameters: dict[int, Parameter] = {}
        replacements: dict[int, torch.Tensor] = {}
        for key, value in values.items():
            tensor = self._targets[key]
            if isinstance(tensor, Parameter):
                is_trainable = self._copy and tensor.requires_grad
                value = parameters.setdefault(id(value), Parameter(value, is_trainable))
            replacements.setdefault(id(tensor), value)
        return replacements

    def _make_attached(self) -> dict[int, torch.Tensor]:
        """Returns replacements in the entry's memory, and copies for the private tensors."""
        private = {k: v for k, v in self._values.items() if id(self._targets[k]) in self._private}
        return self._wrap_parameters(self._values | snapshot(private))

    def _make_copies(self) -> dict[int, torch.Tensor]:
        """Gives private memory to the tensors that are on the meta device or in an entry."""
        targets = self._targets.items()
        needs_storage = {k: t for k, t in targets if t.is_meta or hasattr(t, _ATTACHED)}
        copies = snapshot({key: self._values[key] for key in needs_storage})
        for key, tensor in needs_storage.items():
            if hasattr(tensor, _ATTACHED):
                tensor.data = copies[key].to(tensor.device, tensor.dtype)
                tensor.requires_grad_(_is_trainable(tensor))
                delattr(tensor, _ATTACHED)
        return self._wrap_parameters({k: copies[k].to(t.dtype) for k, t in targets if t.is_meta})

    def _state_to_load(self, replacements: Mapping[int, torch.Tensor]) -> Mapping[str, Any]:
        state = OrderedDict(self._state)
        for key, tensor in self._targets.items():
            if key in state and id(tensor) in replacements:
                state[key] = replacements[id(tensor)]
        # A module keeps a value that is no registered tensor without copying it, and may change it.
        others = [key for key in self._old if key in state and key not in self._targets]
        state.update(snapshot({key: state[key] for key in others}))
        # Torch leaves a note in the metadata of a state dict that it has loaded with `assign`.
        state._metadata = {  # type: ignore[attr-defined]
            path: {key: value for key, value in notes.items() if key != "assign_to_params_buffers"}
            for path, notes in getattr(self._state, "_metadata", {}).items()
        }
        return state

    def _freeze(self) -> None:
        """Marks the model's tensors that lie in the entry, and turns their gradients off."""
        for item in self._items:
            tensor = getattr(item.module, item.name, None)
            if not (tensor is None or tensor is item.tensor or id(item.tensor) in self._private):
                setattr(tensor, _ATTACHED, _is_trainable(item.tensor))
                if tensor.requires_grad:
                    tensor.requires_grad_(False)
