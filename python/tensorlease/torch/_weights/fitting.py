# SPDX-License-Identifier: Apache-2.0
"""Checking that a published state dict fits a model, and putting it in."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from tensorlease.torch._weights.snapshot import snapshot

# The attribute of a model's tensor that is in an entry's memory: whether it was trainable before.
_ATTACHED = "_tensorlease_attached"
_KEYS_TO_NAME = 20


class Slot(NamedTuple):
    """Where a model has a parameter or a buffer."""

    key: str
    module: Module
    table: dict[str, Any]
    name: str
    tensor: torch.Tensor

    def is_saved(self) -> bool:
        return self.name not in self.module._non_persistent_buffers_set

    def is_running_statistic(self) -> bool:
        return self.table is self.module._buffers and "track_running_stats" in vars(self.module)


def slots_of(model: Module) -> list[Slot]:
    return [
        Slot(f"{path}.{name}" if path else name, module, table, name, tensor)
        for path, module in model.named_modules(remove_duplicate=False)
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]


def list_some(items: list[str]) -> str:
    more = len(items) - _KEYS_TO_NAME
    return ", ".join(items[:_KEYS_TO_NAME]) + (f" and {more} more" if more > 0 else "")


def _is_trainable(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or getattr(tensor, _ATTACHED, False)


def _loads_as_usual(module: Module) -> bool:
    """Whether assigning its tensors is all that torch's loading would do."""
    kind = type(module)
    return (
        not (module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
        and kind._load_from_state_dict is Module._load_from_state_dict
        and kind.load_state_dict is Module.load_state_dict
        and kind.__setattr__ is Module.__setattr__
    )


def _extra_state_of(model: Module, state: Mapping[str, Any]) -> list[tuple[Module, Any]]:
    """Copies of what `state` has for the modules that take extra state."""
    keys = {
        key: module
        for path, module in model.named_modules()
        if type(module).set_extra_state is not Module.set_extra_state
        and (key := f"{path}._extra_state".removeprefix(".")) in state
    }
    return [(keys[key], value) for key, value in snapshot({k: state[k] for k in keys}).items()]


def _fits(value: object, tensor: torch.Tensor) -> bool:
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


class Fitting:
    """The model's tensors are known by identity, so that ties hold and hooks may rename keys."""

    def __init__(
        self, model: Module, state: Mapping[str, Any], unsaved: Mapping[str, Any], copy: bool
    ) -> None:
        self._model, self._state, self._unsaved, self._copy = model, state, unsaved, copy
        self._slots = slots_of(model)
        self._old = model.state_dict(keep_vars=True)
        registered = {id(slot.tensor) for slot in self._slots}
        # The rest, such as extra state or packed weights, is for the modules to load.
        self._targets: dict[str, torch.Tensor] = {
            key: tensor
            for key, tensor in self._old.items()
            if id(tensor) in registered and key in state
        }
        self._values = {key: state[key] for key in self._targets}
        self._private = {id(slot.tensor) for slot in self._slots if slot.is_running_statistic()}
        self._unfilled: list[str] = []
        saved = set(map(id, self._old.values()))
        for slot in self._slots:
            if not slot.is_saved() and id(slot.tensor) not in saved:
                self._plan_unsaved(slot)

    def _plan_unsaved(self, slot: Slot) -> None:
        """Such a buffer may be scratch space, so a model keeps its own if it can."""
        value = self._unsaved.get(slot.key)
        if value is None:
            if slot.tensor.is_meta:
                self._unfilled.append(slot.key)
        elif slot.tensor.is_meta or (not self._copy and slot.tensor.device != value.device):
            self._targets[slot.key], self._values[slot.key] = slot.tensor, value
            self._private.add(id(slot.tensor))

    def find_problems(self, strict: bool) -> list[str]:
        misfits, untied = [], []
        first_keys: dict[int, str] = {}
        for key, tensor in self._targets.items():
            value = self._values[key]
            if not _fits(value, tensor):
                misfits.append(f"{key!r} is {_describe(value)}, not {_describe(tensor)}")
                continue
            first = first_keys.setdefault(id(tensor), key)
            if value is not self._values[first] and not torch.equal(value, self._values[first]):
                untied.append(f"{first!r} and {key!r}")
        problems = {"in the entry": misfits, "tied in the model, but unequal in the entry": untied}
        if strict:
            problems |= {
                "missing from the entry": [repr(k) for k in self._old if k not in self._state],
                "not in the model": [repr(k) for k in self._state if k not in self._old],
                "non-persistent buffers on the meta device, which only an entry that was "
                "published from a Module has": list(map(repr, self._unfilled)),
            }
        return [f"{what}: {list_some(keys)}" for what, keys in problems.items() if keys]

    def load(self) -> None:
        is_all_tensors = self._old.keys() <= self._targets.keys()
        if not self._copy and is_all_tensors and all(map(_loads_as_usual, self._model.modules())):
            self._replace(self._make_attached())
        else:
            self._load_by_torch()
        if not self._copy:
            self._freeze()

    def _load_by_torch(self) -> None:
        """A module may still refuse its part. Then the model gets back what it had."""
        old_extra_state = _extra_state_of(self._model, self._old)
        try:
            # Copying cannot be undone, so what may be refused is tried first.
            for module, value in _extra_state_of(self._model, self._state) if self._copy else ():
                module.set_extra_state(value)
            replacements = self._make_copies() if self._copy else self._make_attached()
            self._replace(replacements)
            state = self._state_to_load({} if self._copy else replacements)
            self._model.load_state_dict(state, strict=False, assign=not self._copy)
        except BaseException:
            self._replace({})
            for module, value in old_extra_state:
                module.set_extra_state(value)
            raise

    def _replace(self, replacements: Mapping[int, torch.Tensor]) -> None:
        for slot in self._slots:
            slot.table[slot.name] = replacements.get(id(slot.tensor), slot.tensor)

    def _dress(self, values: Mapping[str, torch.Tensor]) -> dict[int, torch.Tensor]:
        """What replaces each of the model's tensors, by its id."""
        parameters: dict[int, Parameter] = {}
        replacements: dict[int, torch.Tensor] = {}
        for key, value in values.items():
            tensor = self._targets[key]
            if isinstance(tensor, Parameter):
                trains = self._copy and tensor.requires_grad
                value = parameters.setdefault(id(value), Parameter(value, trains))
            replacements.setdefault(id(tensor), value)
        return replacements

    def _make_attached(self) -> dict[int, torch.Tensor]:
        private = {k: v for k, v in self._values.items() if id(self._targets[k]) in self._private}
        return self._dress(self._values | snapshot(private))

    def _make_copies(self) -> dict[int, torch.Tensor]:
        """Gives memory of their own to the tensors that have none, or an entry's."""
        needy = {k: t for k, t in self._targets.items() if t.is_meta or hasattr(t, _ATTACHED)}
        copies = snapshot({key: self._values[key] for key in needy})
        for key, tensor in needy.items():
            if hasattr(tensor, _ATTACHED):
                tensor.data = copies[key].to(tensor.device, tensor.dtype)
                tensor.requires_grad_(_is_trainable(tensor))
                delattr(tensor, _ATTACHED)
        return self._dress({k: copies[k].to(t.dtype) for k, t in needy.items() if t.is_meta})

    def _state_to_load(self, replacements: Mapping[int, torch.Tensor]) -> Mapping[str, Any]:
        state = OrderedDict(self._state)
        for key, tensor in self._targets.items():
            if key in state and id(tensor) in replacements:
                state[key] = replacements[id(tensor)]
        # A module keeps such a value as it is given, and may change it.
        others = [key for key in self._old if key in state and key not in self._targets]
        state.update(snapshot({key: state[key] for key in others}))
        # Torch leaves a note in the metadata of a state dict that it has loaded with `assign`.
        state._metadata = {  # type: ignore[attr-defined]
            path: {key: value for key, value in notes.items() if key != "assign_to_params_buffers"}
            for path, notes in getattr(self._state, "_metadata", {}).items()
        }
        return state

    def _freeze(self) -> None:
        for slot in self._slots:
            tensor = getattr(slot.module, slot.name, None)
            if not (tensor is None or tensor is slot.tensor or id(slot.tensor) in self._private):
                setattr(tensor, _ATTACHED, _is_trainable(slot.tensor))
                if tensor.requires_grad:
                    tensor.requires_grad_(False)
