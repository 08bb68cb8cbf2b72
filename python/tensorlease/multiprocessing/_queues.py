# SPDX-License-Identifier: Apache-2.0
"""The standard library's queues, built on native queues, which need no lock or feeder thread."""

import contextlib
import errno
import io
import math
import operator
import os
import threading
import time
import types
import weakref
from multiprocessing import queues, util
from queue import Empty, Full
from typing import Any

from tensorlease import _native
from tensorlease._errors import Error
from tensorlease._native import _call
from tensorlease._serialization import transport
from tensorlease._signals import signal_safe
from tensorlease.multiprocessing._ends import Reader, ReadLock, Writer
from tensorlease.multiprocessing._handle import ChannelHandle
from tensorlease.multiprocessing._watcher import Watcher, wait_until_noticed

# A native queue takes 256 bytes for each message that it can hold. So a queue with a larger
# `maxsize` than this has no native bound, and its senders look this often whether it has room.
_MAX_CAPACITY = 1 << 14
_ROOM_CHECK_SECONDS = 0.005
# This is the `_maxsize` of a standard queue that has no bound.
_UNBOUNDED = (1 << 31) - 1
# A process that has closed one end of a `SimpleQueue` looks this often whether all others have too.
_END_CHECK_SECONDS = 0.1
# Calling the native methods directly saves a Python call for each message.
_put, _get = _native.Queue._put_and_ring, _native.Queue._get


def _new_queue(name: str, capacity: float = 1) -> _native.Queue:
    return _native._default_domain().queue(name, capacity=capacity, temporary=True)


def open_channel(capacity: float) -> _native.Queue:
    """Returns a new native queue that shares in place, and ends with the last handle to it."""
    return _new_queue(transport.unique_name("queue"), capacity)._in_place()


class _Base(ChannelHandle):
    """The methods that all kinds of queue have.

    Each kind also derives from its standard class, for the sake of `isinstance` alone.
    """

    _channel: _native.Queue | None
    _domain: _native.Domain
    _bell: _native.Queue | None = None
    _watcher: Watcher | None = None
    _closed = _is_read_locked = False
    _reserved: list[Any]

    __class_getitem__: Any = classmethod(types.GenericAlias)

    def _create(self, capacity: float) -> None:
        channel = open_channel(capacity)
        _Base.__setstate__(self, (channel, _new_queue(f"{channel.name}-bell")))

    def __getstate__(self) -> Any:
        return self._open(), self._bell

    def __setstate__(self, state: Any) -> None:
        self._channel, self._bell, self._reserved = state[0]._in_place(), state[1], []
        self._domain, self._name = state[0].domain, state[0].name
        _handles[id(self)] = self

    def _open(self) -> _native.Queue:
        if self._channel is None:
            raise ValueError(f"Queue {self!r} is closed")
        return self._channel

    def _send(self, obj: object) -> int:
        """Returns the size of the message in bytes."""
        # `close` drops the bell last, so there is a bell if there is a channel afterwards.
        bell, channel = self._bell, self._channel
        return _call[_put, channel or self._open(), bell, obj, None]  # type: ignore[no-any-return]

    def _receive(self, block: bool, timeout: float | None) -> Any:
        watcher, channel = self._watcher, self._channel
        if watcher is not None:
            return watcher.take(block, timeout)
        return _call[_get, self._open() if channel is None else channel, block, timeout]

    def _fileno(self) -> int:
        if (watcher := self._watcher) is None:
            with signal_safe(_watchers_lock):
                bell, channel = self._bell, self._open()
                assert bell is not None
                watcher = self._watcher = self._watcher or Watcher(channel, bell)
        return watcher.fileno()

    def _close_end(self, end: str) -> None:
        """A `Queue` ignores the closing of its ends."""

    def _is_end_closed(self, end: str) -> bool:
        return self._channel is None

    def _wait_until_noticed(self) -> None:
        bell, channel = self._bell, self._channel
        if bell is not None and channel is not None and self._watcher is None:
            with contextlib.suppress(Error):
                wait_until_noticed(channel, bell)

    @property
    def _reader(self) -> Reader:
        return Reader(self)

    @property
    def _writer(self) -> Writer:
        return Writer(self)

    @property
    def _rlock(self) -> ReadLock:
        return ReadLock(self)

    def close(self) -> None:
        """Ends this process's use of the queue. Other processes can go on using the queue."""
        self._wait_until_noticed()
        self._watcher = None
        super().close()
        self._bell, self._closed = None, True

    _finalize = close


_handles: weakref.WeakValueDictionary[int, _Base] = weakref.WeakValueDictionary()
_watchers_lock = threading.RLock()


def _forget_watchers() -> None:
    """A forked child lacks the watchers' threads."""
    global _watchers_lock
    _watchers_lock = threading.RLock()
    for handle in list(_handles.values()):
        handle._watcher = None


def _wait_until_all_noticed() -> None:
    for reference in _handles.valuerefs():
        if (handle := reference()) is not None:
            handle._wait_until_noticed()


def _wait_at_exit(_: object = None) -> None:
    """Unlike `atexit`, this also works in a child of multiprocessing."""
    util.Finalize(None, _wait_until_all_noticed, exitpriority=-5)


os.register_at_fork(after_in_child=_forget_watchers)
util.register_after_fork(_handles, _wait_at_exit)
_wait_at_exit()


class SimpleQueue(_Base, queues.SimpleQueue):  # type: ignore[type-arg]
    """A replacement for `multiprocessing.SimpleQueue` that shares tensors in place.

    The queue is unbounded, so `put` never waits. Use `Queue(maxsize)` for back-pressure. After
    `close`, the methods that use the queue raise `OSError`.

    Args:
        ctx: It is accepted as in the standard library, and ignored.
    """

    # An unused native queue stands for each end, and lasts while some process has that end open.
    _ends: dict[str, _native.Queue]
    _next_end_check = 0.0

    def __init__(self, *, ctx: object = None) -> None:
        self._create(math.inf)
        self._ends = {end: _new_queue(f"{self._name}-{end}") for end in ("reader", "writer")}

    def __getstate__(self) -> Any:
        return *super().__getstate__(), self._ends

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._ends = dict(state[2])

    def _open(self) -> _native.Queue:
        if self._channel is None:
            raise OSError("handle is closed")
        return self._channel

    def _close_end(self, end: str) -> None:
        self._ends.pop(end, None)

    def _is_end_closed(self, end: str) -> bool:
        return end not in self._ends

    def _is_closed_everywhere(self, end: str) -> bool:
        return self._open().domain.find_queue(f"{self._name}-{end}") is None

    def put(self, obj: object) -> None:
        """Adds an object to the queue, as `Queue.put` does, and raises any error in pickling it."""
        if "reader" not in self._ends and time.monotonic() >= self._next_end_check:
            if self._is_closed_everywhere("reader"):
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
            self._next_end_check = time.monotonic() + _END_CHECK_SECONDS
        self._send(obj)

    def get(self) -> Any:
        """Waits for an object, and removes and returns it, as `Queue.get` does."""
        while "writer" not in self._ends:
            try:
                return self._receive(True, _END_CHECK_SECONDS)
            except Empty:
                if self._is_closed_everywhere("writer") and self.empty():
                    raise EOFError from None
        return self._receive(True, None)

    def empty(self) -> bool:
        """Returns whether the queue is empty at this moment."""
        return self._open().empty()

    def close(self) -> None:
        """Ends this process's use of the queue. Other processes can go on using the queue."""
        super().close()
        self._ends = {}


class Queue(_Base, queues.Queue):  # type: ignore[type-arg]
    """A replacement for `multiprocessing.Queue` that shares tensors in place.

    The queue has no lock and no feeder thread, so a process that is killed in `put` or `get` does
    not block other processes. The queue can be pickled at any time. After `close`, `put` and
    `get` raise `ValueError`.

    Args:
        maxsize: How many objects the queue holds. It is unbounded if `maxsize` is 0 or less. Up to
            16,384, the queue takes 256 bytes for each at once. A larger queue grows as it fills,
            and senders that put at the same moment may each exceed its `maxsize` by one.
        ctx: It is accepted as in the standard library, and ignored.
    """

    _has_put = False

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        self._create(operator.index(maxsize) if 0 < maxsize <= _MAX_CAPACITY else math.inf)
        self._maxsize = _UNBOUNDED if maxsize <= 0 else maxsize

    def __getstate__(self) -> Any:
        return *super().__getstate__(), self._maxsize

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._maxsize = state[2]

    def _find(self) -> _native.Queue | None:
        """Returns the native queue even after `close`, unless it has ended."""
        if (channel := self._channel) is not None:
            return channel
        return self._domain.find_queue(self._name)

    def _wait_for_room(self, timeout: float | None) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._open().qsize() >= self._maxsize:
            if (left := deadline - time.monotonic()) <= 0:
                raise Full
            time.sleep(min(left, _ROOM_CHECK_SECONDS))

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Pickles an object, shares its tensors in place, and adds it to the queue.

        When the call returns, the object is delivered even if this process exits or is killed. A
        storage that is left to torch is an exception: as with torch, it may need its sender alive.

        Args:
            obj: Any picklable object.
            block: Whether to wait for room if the queue is full.
            timeout: How many seconds to wait, or None to wait without limit.

        Raises:
            queue.Full: The queue had no room in time.
            OutOfMemoryError: The default domain has no room for the tensors.
            Exception: Any error in pickling `obj` is raised here, and nothing is sent.
        """
        self._has_put = True
        if not block:
            timeout = 0
        if _MAX_CAPACITY < self._maxsize != _UNBOUNDED:
            self._wait_for_room(timeout)
        # This is `_send`, without the cost of a Python call.
        bell, channel = self._bell, self._channel
        _call[_put, channel or self._open(), bell, obj, timeout]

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
        if not block:
            return self._receive(False, None)
        if self._watcher is None and (channel := self._channel) is not None:
            return _call[_get, channel, True, timeout]  # This saves the usual case a Python call.
        return self._receive(True, timeout)

    def put_nowait(self, obj: object) -> None:
        """Does the same as `put(obj, False)`."""
        self.put(obj, False)

    def get_nowait(self) -> Any:
        """Does the same as `get(False)`."""
        return self.get(False)

    def qsize(self) -> int:
        """Returns the number of objects in the queue at this moment."""
        return 0 if (channel := self._find()) is None else channel.qsize()

    def empty(self) -> bool:
        """Returns whether the queue is empty at this moment."""
        if self._closed and self._has_put:
            # The standard queue raises an `OSError` here. This class is also a `ValueError`.
            raise io.UnsupportedOperation("handle is closed")
        return (channel := self._find()) is None or channel.empty()

    def full(self) -> bool:
        """Returns whether the queue is full at this moment."""
        return self.qsize() >= self._maxsize

    def join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""

    def cancel_join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""
