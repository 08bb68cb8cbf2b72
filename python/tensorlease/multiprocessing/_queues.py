# SPDX-License-Identifier: Apache-2.0
"""The standard library's queues, built on native queues, which need no lock or feeder thread."""

import math
import types
from typing import Any

from tensorlease import _native
from tensorlease._native import _call
from tensorlease._serialization import transport
from tensorlease.multiprocessing._handle import ChannelHandle
from tensorlease.multiprocessing._selectable import Selectable

# A queue takes 256 bytes for each message that it can hold, so a larger `maxsize` means no bound.
_MAX_CAPACITY = 1 << 20
# Calling the native methods directly saves a Python call for each message.
_put, _get = _native.Queue._put, _native.Queue._get


def _open_channel(capacity: float) -> _native.Queue:
    """Returns a new native queue that shares in place, and ends with the last handle to it."""
    name = transport.unique_name("queue")
    queue = _native._default_domain().queue(name, capacity=capacity, temporary=True)
    return queue._in_place()


class _Base(ChannelHandle):
    """The methods that all kinds of queue have."""

    _channel: _native.Queue | None

    __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]

    def _open(self) -> _native.Queue:
        if self._channel is None:
            raise ValueError(f"Queue {self!r} is closed")
        return self._channel

    def empty(self) -> bool:
        """Returns whether the queue is empty at this moment."""
        return self._open().empty()

    def __getstate__(self) -> tuple[Any, ...]:
        return (self._open(),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._channel = state[0]._in_place()


class SimpleQueue(_Base):
    """A replacement for `multiprocessing.SimpleQueue` that shares tensors in place.

    The queue is unbounded, so `put` never waits. Use `Queue(maxsize)` for back-pressure. After
    `close`, the methods that use the queue raise `OSError`.

    Args:
        ctx: It is accepted as in the standard library, and ignored.
    """

    _selectable: Selectable | None = None

    def __init__(self, *, ctx: object = None) -> None:
        self._channel = _open_channel(math.inf)

    def _open(self) -> _native.Queue:
        if self._channel is None:
            raise OSError("handle is closed")
        return self._channel

    def put(self, obj: object) -> None:
        """Adds an object to the queue, as `Queue.put` does, and raises any error in pickling it."""
        _call[_put, self._open(), obj, True, None]

    def get(self) -> Any:
        """Waits for an object, and removes and returns it, as `Queue.get` does."""
        return _call[_get, self._open(), True, None]

    def close(self) -> None:
        """Ends this process's use of the queue. Other processes can go on using the queue."""
        super().close()
        self._selectable = None

    @property
    def _reader(self) -> Selectable:
        """`ProcessPoolExecutor` waits on this reader, which then takes every message."""
        if self._selectable is None:
            self._selectable = Selectable(self._open())
        return self._selectable


class Queue(_Base):
    """A replacement for `multiprocessing.Queue` that shares tensors in place.

    The queue has no lock and no feeder thread, so a process that is killed in `put` or `get` does
    not block other processes. The queue can be pickled at any time. After `close`, the methods
    that use the queue raise `ValueError`.

    Args:
        maxsize: How many objects the queue holds. It is unbounded if `maxsize` is 0 or less, or
            above 1,048,576. A bounded queue takes 256 bytes for each object that it can hold.
        ctx: It is accepted as in the standard library, and ignored.
    """

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        self._channel = _open_channel(maxsize if 0 < maxsize <= _MAX_CAPACITY else math.inf)

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Pickles an object, shares its tensors in place, and adds it to the queue.

        When the call returns, the object is delivered even if this process exits or is killed.

        Args:
            obj: Any picklable object.
            block: Whether to wait for room if the queue is full.
            timeout: How many seconds to wait, or None to wait without limit.

        Raises:
            queue.Full: The queue had no room in time.
            OutOfMemoryError: The default domain has no room for the tensors.
            Exception: Any error in pickling `obj` is raised here, and nothing is sent.
        """
        _call[_put, self._open(), obj, block, timeout]

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Removes and returns the oldest object. A signal handler that raises loses no object.

        Args:
            block: Whether to wait for an object if the queue is empty.
            timeout: How many seconds to wait, or None to wait without limit.

        Raises:
            queue.Empty: No object arrived in time.
            ProducerGoneError: The sender of a CUDA tensor ended before the tensor was received.
            TicketError: A tensor belongs to another domain, which has ended, and has no copy.
        """
        return _call[_get, self._open(), block, timeout]

    def put_nowait(self, obj: object) -> None:
        """Does the same as `put(obj, False)`."""
        self.put(obj, False)

    def get_nowait(self) -> Any:
        """Does the same as `get(False)`."""
        return self.get(False)

    def qsize(self) -> int:
        """Returns the number of objects in the queue at this moment."""
        return self._open().qsize()

    def full(self) -> bool:
        """Returns whether the queue is full at this moment."""
        return self._open().full()

    def join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""
