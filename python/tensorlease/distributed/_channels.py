# SPDX-License-Identifier: Apache-2.0
"""Adapts a queue, a topic or a catalog entry to what a relay needs on either side."""

import abc
import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, Full
from typing import NoReturn

from tensorlease import _timeouts
from tensorlease._errors import ClosedError, InvalidArgumentError
from tensorlease._native import Catalog, Domain, Queue, Subscription, Topic, _RawMessage
from tensorlease._serialization import transport
from tensorlease._threads import Latch
from tensorlease.distributed._frames import FrameType
from tensorlease.distributed._outcome import NO_MEMORY, RelayError

Reader = Iterator[FrameType | _RawMessage]
"""A reader yields a message, or a frame type in its place, at least once per heartbeat."""

_POLL_INTERVAL = 0.05


class _ErrorMarker:
    """A message that tells receivers of a broken relay: unpickling it raises `RelayError`."""

    def __init__(self, reason: str, *queue: str) -> None:
        self._arguments = reason, *queue

    def __reduce__(self) -> transport.Reduction:
        transport.set_flag(transport.IS_RELAY_ERROR)
        return _raise, self._arguments

    def send_with(self, put: Callable[["_ErrorMarker"], object]) -> None:
        """Calls `put` with this marker or, if memory is short, with a smaller marker."""
        try:
            put(self)
        except MemoryError:
            # The queue's name is left out if it is too long. Only one receiver then gets the error.
            try:
                put(_ErrorMarker(NO_MEMORY, *self._arguments[1:]))
            except MemoryError:
                put(_ErrorMarker(NO_MEMORY))


def _raise(reason: str, domain: str | None = None, name: str = "") -> NoReturn:
    # A queue gives the marker to only one receiver, so that receiver puts it back for the next.
    if domain is not None and (queue := Domain.join(domain).find_queue(name)) is not None:
        with contextlib.suppress(Full, ClosedError):
            _ErrorMarker(reason, domain, name).send_with(queue.put_nowait)
    raise RelayError(f"the relay broke: {reason}")


def check_may_leave(message: _RawMessage) -> None:
    """Raises `RelayError` if a message would mean something else in another domain."""
    if message.flags & transport.IS_RELAY_ERROR:
        raise RelayError("the relay before this one broke")
    if message.flags & transport.HAS_HOST_HANDLE:
        raise RelayError(
            "a message has a handle to a domain, queue, topic, catalog or scope, "
            "which cannot leave its host; send its name instead"
        )


class Channel(abc.ABC):
    """The local queue, topic or catalog entry that a relay reads or delivers to."""

    kind: str

    def __init__(self, domain: Domain, name: str) -> None:
        self.domain, self.name = domain, name

    def status_topic_name(self) -> str:
        """Returns the name under which `watch` finds the status topic of an incoming relay."""
        return f"relay-{self.kind}-{hashlib.sha256(os.fsencode(self.name)).hexdigest()[:24]}"

    @abc.abstractmethod
    def reader(self, heartbeat: float) -> Reader:
        """Returns a reader of the messages from now on, for one receiving host."""

    @abc.abstractmethod
    def deliver(self, item: FrameType | _RawMessage, timeout: float) -> None:
        """Delivers what the sending host's reader yielded. Raises `Full` or `ClosedError`."""

    @abc.abstractmethod
    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        """Makes the receivers raise `RelayError` in place of the next message.

        Once `closed` is set, the receivers have `grace` seconds to make room for the error.
        """

    def check_receiving(self) -> None:  # noqa: B027
        """Raises `InvalidArgumentError` if a relay cannot deliver to this channel."""

    def release_senders(self) -> None:  # noqa: B027
        """Ensures that no sender waits for a relay that has stopped taking messages."""


def _read_stream(source: Queue | Subscription, heartbeat: float) -> Reader:
    def take() -> FrameType | _RawMessage:
        try:
            return _RawMessage.get(source, heartbeat) or FrameType.END
        except Empty:
            return FrameType.IDLE

    # Unlike a generator, this iterator keeps no message between calls.
    return iter(take, None)


class _StreamChannel(Channel):
    def __init__(self, stream: Queue | Topic) -> None:
        super().__init__(stream.domain, stream.name)
        self._stream = stream

    def deliver(self, item: FrameType | _RawMessage, timeout: float) -> None:
        if isinstance(item, _RawMessage):
            item.put(self._stream, timeout)
        elif item is FrameType.END:
            self._stream.close()

    def check_receiving(self) -> None:
        try:
            if getattr(self.domain, f"find_{self.kind}")(self.name) is not None:
                getattr(self.domain, self.kind)(self.name, senders=0)
        except InvalidArgumentError:
            raise InvalidArgumentError(
                f"the receiving {self.kind} {self.name!r} has declared senders, so the relay's "
                "death would look like its end; declare them on the sending side only"
            ) from None

    def _put_until_closed(self, error: _ErrorMarker, closed: Latch, grace: float) -> bool:
        """Returns whether `error` could be put by `grace` seconds after `closed` was set."""

        def put(seconds: float) -> bool:
            with contextlib.suppress(Full):
                error.send_with(partial(self._stream.put, timeout=seconds))
                return True
            return False

        while not closed.is_set():
            if put(_POLL_INTERVAL):
                return True
        return any(map(put, _timeouts.slices(grace)))


class QueueChannel(_StreamChannel):
    kind = "queue"
    _stream: Queue

    def reader(self, heartbeat: float) -> Reader:
        return _read_stream(self._stream, heartbeat)

    def release_senders(self) -> None:
        self._stream.close()

    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        error = _ErrorMarker(reason, self.domain.name, self.name)
        with contextlib.suppress(ClosedError):
            while not self._put_until_closed(error, closed, grace):
                # The relay cannot wait any longer for room. Dropping every unread message, and not
                # just one, leaves no gap in the stream.
                with contextlib.suppress(Empty):
                    for _ in range(self._stream.qsize()):
                        _RawMessage.get(self._stream, 0)


class TopicChannel(_StreamChannel):
    kind = "topic"
    _stream: Topic

    def reader(self, heartbeat: float) -> Reader:
        return _read_stream(self._stream.subscribe(), heartbeat)

    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        error = _ErrorMarker(reason)
        with contextlib.suppress(ClosedError):
            # The error is repeated for later subscribers.
            while self._put_until_closed(error, closed, grace):
                if closed.wait(5 * _POLL_INTERVAL):
                    return
                grace = 0
            with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                threading.Thread(target=self._put_when_read, args=(error,), daemon=True).start()

    def _put_when_read(self, error: _ErrorMarker) -> None:
        with contextlib.suppress(ClosedError):
            error.send_with(self._stream.put)


class EntryChannel(Channel):
    kind = "entry"

    def __init__(self, catalog: Catalog, name: str) -> None:
        super().__init__(catalog.domain, name)
        catalog.version(name)  # This checks the name.
        self._catalog = catalog
        self._finishing = False

    def finish(self) -> None:
        """Makes each reader end after the current version."""
        self._finishing = True

    def reader(self, heartbeat: float) -> Reader:
        version, exists, is_last = 0, False, False
        while not is_last:
            is_last = self._finishing
            timeout = 0 if is_last else heartbeat
            if found := _RawMessage.wait(self._catalog, self.name, version, timeout):
                version, exists = found[0], True
                yield found[1]
            elif exists and self.name not in self._catalog:
                exists = False
                yield FrameType.REMOVED
            else:
                yield FrameType.IDLE
            del found
        yield FrameType.END

    def deliver(self, item: FrameType | _RawMessage, timeout: float) -> None:
        if isinstance(item, _RawMessage):
            item.publish(self._catalog, self.name)
        elif item is FrameType.REMOVED:
            self._catalog.remove(self.name)

    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        _ErrorMarker(reason).send_with(partial(self._catalog.publish, self.name))


def channel_of(what: Queue | Topic | Catalog, entry: str | None) -> Channel:
    if isinstance(what, Catalog):
        if entry is None:
            raise TypeError("a catalog is relayed one entry at a time; give the entry's name")
        return EntryChannel(what, os.fsdecode(entry))
    if not isinstance(what, Queue | Topic):
        kind = f"{type(what).__module__}.{type(what).__name__}"
        raise TypeError(f"expected a tensorlease Queue, Topic or Catalog, not a {kind}")
    if entry is not None:
        raise TypeError(f"only a catalog has entries, but {entry!r} was asked of {what.name!r}")
    return QueueChannel(what) if isinstance(what, Queue) else TopicChannel(what)
