# SPDX-License-Identifier: Apache-2.0
"""The standard queues, on native ones. They have no lock and no feeder thread."""

import math
import sys
import types
from collections.abc import Callable
from typing import Any

from tensorlease import _native
from tensorlease._native import _call
from tensorlease._serialization import cross_domain, transport
from tensorlease.multiprocessing._selectable import Selectable

# A queue takes 256 bytes for each place in it, so a larger `maxsize` is taken to mean no bound.
_LARGEST_BOUND = 1 << 20
# The native halves of `put` and `get`. Calling them directly saves a Python call for each message.
_put, _get = _native.Queue._put, _native.Queue._get


def open_channel(capacity: float) -> _native.Queue:
    """A native queue that shares in place, and ends with the last handle to it."""
    name = transport.unique_name("queue")
    queue = _native._default_domain().queue(name, capacity=capacity, temporary=True)
    return queue._in_place()


class _Base:
    _channel: _native.Queue | None = None

    __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]

    def _open(self) -> _native.Queue:
        if self._channel is None:
            raise ValueError(f"Queue {self!r} is closed")
        return self._channel

    def empty(self) -> bool:
        return self._open().empty()

    def close(self) -> None:
        """Ends this process's use of the queue. Other processes go on."""
        if self._channel is not None:
            domain, name = self._channel.domain, self._channel.name
            self._channel = None
            cross_domain.channel_dropped(domain, name)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _Base.close(self)

    def __getstate__(self) -> tuple[Any, ...]:
        return (self._open(),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._channel = state[0]._in_place()


class SimpleQueue(_Base):
    """`multiprocessing.SimpleQueue`. It is unbounded, so `put` never waits."""

    _selectable: Selectable | None = None

    def __init__(self, *, ctx: object = None) -> None:
        self._channel = open_channel(math.inf)

    def _open(self) -> _native.Queue:
        if self._channel is None:
            raise OSError("handle is closed")
        return self._channel

    def put(self, obj: object) -> None:
        _call[_put, self._open(), obj, True, None]

    def get(self) -> Any:
        return _call[_get, self._open(), True, None]

    def close(self) -> None:
        super().close()
        self._selectable = None

    @property
    def _reader(self) -> Selectable:
        """What `ProcessPoolExecutor` waits on and reads its results from."""
        if self._selectable is None:
            self._selectable = Selectable(self._open())
        return self._selectable


class Queue(_Base):
    """`multiprocessing.Queue`. When `put` returns, the object no longer depends on its sender."""

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        capacity = maxsize if 0 < maxsize <= _LARGEST_BOUND else math.inf
        self._channel = open_channel(capacity)

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        _call[_put, self._open(), obj, block, timeout]

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return _call[_get, self._open(), block, timeout]

    def put_nowait(self, obj: object) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        return self._open().qsize()

    def full(self) -> bool:
        return self._open().full()

    def join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""
