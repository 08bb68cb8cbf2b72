# SPDX-License-Identifier: Apache-2.0
"""Carries a worker's exception to the main process, even if its class cannot be pickled.

Torch sends the exception's class and its traceback as text. Pickle cannot name a local class, and
the main process may lack a class that a worker has defined or imported.
"""

import contextlib
import pickle
from typing import Any

from tensorlease._signals import is_interrupted
from tensorlease._torch import compat

# A class's qualified name, its address, and its pickle if it has one.
_ClassReference = tuple[str, int, bytes | None]


def _refer_to(kind: type) -> _ClassReference:
    data = None
    with contextlib.suppress(Exception):
        data = pickle.dumps(kind)
    return kind.__qualname__, id(kind), data


def _find_inherited(name: str, address: int) -> type | None:
    """Returns the exception class that a forked worker has inherited at the same address."""
    kinds: list[type] = [BaseException]
    for kind in kinds:
        if id(kind) == address and kind.__qualname__ == name:
            return kind
        kinds += type.__subclasses__(kind)
    return None


def _find(name: str, address: int, data: bytes | None) -> Any:
    try:
        return _find_inherited(name, address) if data is None else pickle.loads(data)
    except Exception:
        if is_interrupted():
            raise
        return None


class WorkerError(compat.ExceptionWrapper):  # type: ignore[misc]
    """Takes the place of one of torch's wrappers, and can always be pickled and unpickled."""

    def __init__(self, wrapper: Any) -> None:
        self.exc_msg, self.where = wrapper.exc_msg, wrapper.where
        self._name = wrapper.exc_type.__name__
        bases = (kind for kind in wrapper.exc_type.__mro__ if issubclass(kind, BaseException))
        self._classes = [*map(_refer_to, bases)]

    def _find_class(self) -> Any:
        """Returns the exception's class, or else a namesake under its nearest known base."""
        if (kind := _find(*self._classes[0])) is not None:
            return kind
        base = next(filter(None, (_find(*each) for each in self._classes[1:])), Exception)
        return type(self._name, (RuntimeError if base is Exception else base,), {})

    def reraise(self) -> None:
        """Raises the exception as torch does, or a `RuntimeError` if it cannot be constructed."""
        self.exc_type = None
        try:
            self.exc_type = self._find_class()
            super().reraise()
        except Exception as error:
            is_intact = type(error) is self.exc_type or self.exc_msg in str(error)
            if is_intact or is_interrupted():
                raise
        raise RuntimeError(f"Caught {self._name} {self.where}.\nOriginal {self.exc_msg}")
