# SPDX-License-Identifier: Apache-2.0
"""Imitations of the pipe ends and the lock of a standard queue.

`multiprocessing.pool.Pool`, `ProcessPoolExecutor` and many programs use these private parts.
"""

from multiprocessing import connection
from queue import Empty
from typing import Any, Protocol

from tensorlease._native import Queue
from tensorlease.multiprocessing._backlog import Backlog

_SECONDS_TO_FINISH_SENDING = 0.25


class _Owner(Protocol):
    """The queue that an end belongs to."""

    _is_read_locked: bool
    _reserved: list[Any]

    def _open(self) -> Queue: ...
    def _send(self, obj: object) -> int: ...
    def _receive(self, block: bool, timeout: float | None) -> Any: ...
    def _fileno(self) -> int: ...
    def _close_end(self, end: str) -> None: ...
    def _is_end_closed(self, end: str) -> bool: ...


class _End:
    """A queue makes an end whenever one is asked for, since a cycle would delay its closing."""

    _name: str

    def __init__(self, owner: _Owner) -> None:
        self._owner = owner

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._owner is self._owner

    def __hash__(self) -> int:
        return id(self._owner)

    @property
    def closed(self) -> bool:
        return self._owner._is_end_closed(self._name)

    def close(self) -> None:
        self._owner._close_end(self._name)


class Reader(_End):
    """The reading end, which `multiprocessing.connection.wait` and `select` accept."""

    _name, readable, writable = "reader", True, False

    def fileno(self) -> int:
        return self._owner._fileno()

    def poll(self, timeout: float | None = 0.0) -> bool:
        owner = self._owner
        if owner._is_read_locked:
            # The lock stops no other process, so the message is taken before another can take it.
            try:
                owner._reserved = owner._reserved or [owner._receive(True, timeout)]
            except Empty:
                return False
            return True
        if timeout is not None and timeout <= 0:
            return not owner._open().empty()
        return bool(connection.wait([self], timeout))  # type: ignore[list-item]

    def recv(self) -> Any:
        owner = self._owner
        if owner._reserved:
            (obj,), owner._reserved = owner._reserved, []
            return obj
        # A message counts before it is complete, and the caller may rely on not having to wait.
        while not owner._open().empty():
            try:
                return owner._receive(True, _SECONDS_TO_FINISH_SENDING)
            except Empty:
                if owner._open().empty():
                    raise OSError("the sender of a message died before it was complete") from None
        return owner._receive(True, None)


class Writer(_End):
    """The writing end. Unlike `SimpleQueue.put`, it waits for a reader that is far behind."""

    _name, readable, writable = "writer", False, True

    def __init__(self, owner: _Owner) -> None:
        super().__init__(owner)
        self._backlog = Backlog()

    def send(self, obj: object) -> None:
        # A pool sends None to each worker as it ends, when they may have stopped reading.
        if obj is not None:
            self._backlog.wait_for_room(self._owner._open())
        self._backlog.add(self._owner._send(obj))


class ReadLock:
    """The readers' lock. While it is held, a message that `Reader.poll` has found is reserved."""

    def __init__(self, owner: _Owner) -> None:
        self._owner = owner

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        self._owner._is_read_locked = True
        return True

    def release(self, *_: object) -> None:
        self._owner._is_read_locked = False

    __enter__, __exit__ = acquire, release
