# SPDX-License-Identifier: Apache-2.0
"""Reading a pickle that lies in several buffers, without joining them."""

from collections.abc import Iterable
from typing import Any


class FragmentReader:
    """A file for `pickle.load`. Each fragment is the data of one of the pickler's writes."""

    def __init__(self, fragments: Iterable[Any]) -> None:
        self._fragments = (memoryview(fragment) for fragment in fragments)
        self._rest = memoryview(b"")

    def read(self, size: int) -> memoryview:
        """Reads within one fragment, since a pickler never splits a frame or a value."""
        if size and not self._rest:
            self._rest = next(self._fragments, self._rest)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def readinto(self, target: memoryview) -> int:
        taken = self.read(len(target))
        target[: len(taken)] = taken
        return len(taken)

    def readline(self) -> bytes:
        """Returns no data, since only protocols before 4 have opcodes that end in a newline."""
        return b""
