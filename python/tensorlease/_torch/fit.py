# SPDX-License-Identifier: Apache-2.0
"""Checks whether this torch and this Python have the private names that `compat` declares."""

import contextlib
import dis
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from tensorlease._signals import signal_safe
from tensorlease._torch import compat

_MISSING = object()
_STORE_ATTR = dis.opmap["STORE_ATTR"]


def misfits(is_wanted: Callable[[str], bool]) -> list[str]:
    """Returns a clause for each name that is missing or changed, among the wanted paths."""
    return list(dict.fromkeys(_find_misfits(is_wanted)))


def _find_misfits(is_wanted: Callable[[str], bool]) -> Iterator[str]:
    aliases = [path for alias, path in compat.ALIASES.items() if alias not in compat.OPTIONAL]
    for path in filter(is_wanted, [*aliases, *compat.MEMBERS, *compat.SIGNATURES]):
        name = path.replace(":", ".")
        if (value := _resolve(path)) is _MISSING:
            yield f"{name} is missing"
            continue
        for member in compat.MEMBERS.get(path, "").split():
            if member not in compat.OPTIONAL and not has_member(value, member):
                yield f"{name}.{member} is missing"
        if path in compat.SIGNATURES and not has_parameters(value, compat.SIGNATURES[path]):
            yield f"{name} has other parameters"
    if is_wanted("torch:Tensor"):
        yield from _try_native_functions()


def _resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _MISSING


def has_member(owner: Any, name: str) -> bool:
    """An attribute of instances counts as present if a method of the class assigns to it."""
    if hasattr(owner, name):
        return True
    values = [value for base in getattr(owner, "__mro__", ()) for value in vars(base).values()]
    # The search through wrappers is slow, and is seldom needed.
    codes = (code for depth in (1, 3) for value in values for code in _codes_of(value, depth))
    return any(name in code.co_names and name in _assigned_attributes(code) for code in codes)


def _codes_of(function: object, depth: int) -> Iterator[CodeType]:
    """Yields a function's code, and that of the functions which it wraps, as a profiler's does."""
    if not isinstance(function, FunctionType):
        return
    yield function.__code__
    if depth > 1:
        inner = [getattr(function, "__wrapped__", None), *(function.__defaults__ or ())]
        with contextlib.suppress(ValueError):  # A cell may be empty.
            inner += [cell.cell_contents for cell in function.__closure__ or ()]
        inner += [function.__globals__.get(name) for name in function.__code__.co_names]
        for each in inner:
            yield from _codes_of(each, depth - 1)


@functools.cache
def _assigned_attributes(code: CodeType) -> set[str]:
    # `dis.get_instructions` would add tens of milliseconds to the import.
    names, high_bits, steps = set(), 0, code.co_code
    for operation, argument in zip(steps[::2], steps[1::2], strict=True):
        if operation == _STORE_ATTR:
            names.add(code.co_names[high_bits | argument])
        high_bits = (high_bits | argument) << 8 if operation == dis.EXTENDED_ARG else 0
    return names


def has_parameters(function: Any, declared: str) -> bool:
    """Returns whether a function has the parameters of an entry of `compat.SIGNATURES`."""
    if not callable(function):
        return False
    if (parameters := _parameters_of(function)) is None:
        return True
    wanted = declared.removesuffix("...").split()
    first, rest = parameters[: len(wanted)], parameters[len(wanted) :]
    return (
        len(first) == len(wanted)
        and all(
            names in ("_", "self") or parameter.name in names.split("|")
            for parameter, names in zip(first, wanted, strict=True)
        )
        and all(declared.endswith("...") and each.default is not each.empty for each in rest)
    )


def _parameters_of(function: Any) -> list[inspect.Parameter] | None:
    """Returns None for a native function, or for a wrapper that hides what it wraps."""
    for follows in False, True:
        try:
            parameters = inspect.signature(function, follow_wrapped=follows).parameters.values()
        except (TypeError, ValueError):
            return None
        if all(each.kind is not each.VAR_POSITIONAL for each in parameters):
            return [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    return None


def _try_native_functions() -> Iterator[str]:
    """Native functions have no signatures, so those that every send uses are called once."""
    import torch

    def new() -> torch.Tensor:
        return torch.empty(1, device="cpu")

    def counts_views() -> bool:
        tensor = new()
        storage = tensor.untyped_storage()
        return bool(compat.storage_use_count(storage._cdata) == 2 and tensor._use_count() == 1)

    def finds_its_object() -> bool:
        storage = new().untyped_storage()
        return storage._new_with_weak_ptr(storage._cdata) is storage

    def swaps() -> bool:
        first, second = new().untyped_storage(), new().untyped_storage()
        if not hasattr(first, "_swap_data_ptr_"):
            return True
        address = second.data_ptr()
        first._swap_data_ptr_(second)
        return first.data_ptr() == address

    trials: dict[str, Callable[[], object]] = {
        "torch._C._storage_Use_Count": counts_views,
        "torch.UntypedStorage._swap_data_ptr_": swaps,
        "torch.UntypedStorage._new_with_weak_ptr": finds_its_object,
        "torch.Tensor._is_zerotensor": lambda: not new()._is_zerotensor(),
        "torch._C._has_storage": lambda: compat.has_storage(new()),
        "torch._C._functorch.is_functorch_wrapped_tensor": (
            lambda: not compat.is_functorch_wrapped(new())
        ),
    }
    for name, trial in trials.items():
        try:
            with signal_safe(compat.DisableTorchFunction()), compat.DisableTorchDispatch():
                works = trial()
        except ImportError:  # The missing name has been reported.
            continue
        except (AttributeError, RuntimeError, TypeError, ValueError):
            works = False
        if not works:
            yield f"{name} behaves differently"
