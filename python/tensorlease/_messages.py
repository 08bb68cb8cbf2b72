# SPDX-License-Identifier: Apache-2.0
"""The containers in which the native module returns a message of C++ and a catalog entry."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Message(dict[str, Any]):
    """A dict of named tensors with a `payload` of bytes, as C++ sends and receives them.

    A message from C++ arrives as a `Message` of `Tensor`s. Putting a `Message` sends its arrays and
    its payload with nothing of Python's added. Its keys must then be strings, and its values arrays
    that need no pickling, or else `put` raises `TypeError`.
    """

    payload: bytes

    def __init__(
        self, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), payload: bytes = b""
    ) -> None:
        """Takes `tensors` as `dict` does, and keeps `payload` as an attribute."""
        super().__init__(tensors)
        self.payload = payload

    def __repr__(self) -> str:
        return f"tensorlease.Message({super().__repr__()}, payload={self.payload!r})"


class CatalogEntry(NamedTuple):
    """What the catalog has under a name.

    - `version` is above 0, and rises by one with each replacement. It never repeats for a name, so
      after a removal it may start higher than it left off.
    - `value` is the object that was published.
    """

    version: int
    value: Any
