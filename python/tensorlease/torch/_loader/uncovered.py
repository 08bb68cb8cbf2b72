# SPDX-License-Identifier: Apache-2.0
"""Notices the loaders whose workers `install` cannot replace, and warns once for each class."""

import inspect
import traceback
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader

from tensorlease import _fallbacks


def report(loader: object, why: str = "it has an iterator of its own") -> None:
    """Enters the loader's class in `status`, with a warning if it is not there yet."""
    what = f"the loader {type(loader).__module__}.{type(loader).__qualname__}"
    if what not in _fallbacks.reasons:
        _fallbacks.leave_to_torch(what, why)
        text = f"tensorlease.torch.install() has no effect on {what}, since {why}"
        warnings.warn(text, RuntimeWarning, stacklevel=_level_of_caller())


def _level_of_caller() -> int:
    """Returns the stack level of the nearest caller that is not in torch or in this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    libraries = "tensorlease", "torch", "torchdata"
    return next((n for n, name in enumerate(packages) if name not in libraries), 1)


def check_built(loader: DataLoader[Any]) -> None:
    """Reports a new loader whose `__iter__` cannot lead to torch's iterator.

    Many subclasses only wrap the inherited iterator, or that of another loader, and are covered.
    """
    overrides = any("__iter__" in vars(base) for base in _subclasses(loader))
    if loader.num_workers and overrides and not _names_a_way_back(loader):
        report(loader)


def check_foreign(loader: DataLoader[Any], iterator: object) -> None:
    """Reports a loader whose `_get_iterator` has just returned without making torch's iterator."""
    # A generator may still make it.
    if not (inspect.isgenerator(iterator) and _names_a_way_back(loader)):
        report(loader)


def _subclasses(loader: object) -> list[type]:
    return [base for base in type(loader).__mro__ if base not in DataLoader.__mro__]


def _names_a_way_back(loader: object) -> bool:
    """Returns whether a method of the subclass names an inherited iterator, or another loader."""
    values = (value for base in _subclasses(loader) for value in vars(base).values())
    functions = map(inspect.unwrap, filter(inspect.isfunction, values))
    names = (name for each in functions for name in _names_in(getattr(each, "__code__", None)))
    return any(name.lower().endswith(("__iter__", "_get_iterator", "loader")) for name in names)


def _names_in(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
