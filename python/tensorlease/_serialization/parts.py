# SPDX-License-Identifier: Apache-2.0
"""Reading a pickle that lies in several buffers, without joining them."""

from collections.abc import Iterable
from typing import Any


class PartsReader:
    """A file for `pickle.load`. The parts are what a pickler wrote, one for each of its writes."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._parts = (memoryview(part) for part in parts)
        self._rest = memoryview(b"")

    def read(self, size: int) -> memoryview:
        """A pickler splits no frame and no value between writes, so this stays within one part."""
        if size and not self._rest:
            self._rest = next(self._parts, self._rest)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def readinto(self, target: memoryview) -> int:
        taken = self.read(len(target))
        target[: len(taken)] = taken
        return len(taken)

    def readline(self) -> bytes:
        """The opcodes that end in a newline are those of protocols before 4."""
        return b""
