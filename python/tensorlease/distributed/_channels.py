# SPDX-License-Identifier: Apache-2.0
"""What a relay does with a queue, a topic or a catalog entry, on either side."""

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
from tensorlease._native import Catalog, Domain, Queue, Subscription, Topic, _Raw
from tensorlease._serialization import transport
from tensorlease._threads import Latch
from tensorlease.distributed._outcome import NO_MEMORY, RelayError
from tensorlease.distributed._words import Word

Reader = Iterator[Word | _Raw]
"""Yields a message, or a word in its place, at least once a beat."""

_GLANCE = 0.05


class _Break:
    """Takes the place of what a relay could not bring: unpickling it raises."""

    def __init__(self, reason: str, *queue: str) -> None:
        self._arguments = reason, *queue

    def __reduce__(self) -> transport.Reduction:
        transport.set_flag(transport.IS_RELAY_ERROR)
        return _broke, self._arguments

    def give_to(self, put: Callable[["_Break"], object]) -> None:
        try:
            put(self)
        except MemoryError:
            # Without a queue's name if that is too long, though then only one receiver gets it.
            try:
                put(_Break(NO_MEMORY, *self._arguments[1:]))
            except MemoryError:
                put(_Break(NO_MEMORY))


def _broke(reason: str, domain: str | None = None, name: str = "") -> NoReturn:
    # A queue gives this to one receiver, who leaves it there for the next.
    if domain is not None and (queue := Domain.join(domain).find_queue(name)) is not None:
        with contextlib.suppress(Full, ClosedError):
            _Break(reason, domain, name).give_to(queue.put_nowait)
    raise RelayError(f"the relay broke: {reason}")


def check_may_leave(message: _Raw) -> None:
    """Raises if a message would mean something else in another domain."""
    if message.flags & transport.IS_RELAY_ERROR:
        raise RelayError("the relay before this one broke")
    if message.flags & transport.HAS_HOST_HANDLE:
        raise RelayError(
            "a message has a handle to a domain, queue, topic, catalog or scope, "
            "which cannot leave its host; send its name instead"
        )


class Channel(abc.ABC):
    kind: str

    def __init__(self, domain: Domain, name: str) -> None:
        self.domain, self.name = domain, name

    def board_name(self) -> str:
        """That of the relay into this, for a process that is not one of its ranks."""
        return f"relay-{self.kind}-{hashlib.sha256(os.fsencode(self.name)).hexdigest()[:24]}"

    @abc.abstractmethod
    def reader(self, beat: float) -> Reader:
        """For one receiving host, from now on."""

    @abc.abstractmethod
    def deliver(self, item: Word | _Raw, timeout: float) -> None:
        """Takes what a reader gave. Raises `Full` or `ClosedError`."""

    @abc.abstractmethod
    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        """Has receivers raise in place of the next message.

        Once `closed` is set, they have `grace` seconds to make room for that.
        """

    def check_receiving(self) -> None:  # noqa: B027
        """Raises if a relay cannot deliver to this."""

    def release_senders(self) -> None:  # noqa: B027
        """Sees that nobody waits for a relay that takes no more."""


def _read_stream(source: Queue | Subscription, beat: float) -> Reader:
    def take() -> Word | _Raw:
        try:
            return _Raw.get(source, beat) or Word.END
        except Empty:
            return Word.IDLE

    # Unlike a generator, this keeps no message between calls.
    return iter(take, None)


class _Stream(Channel):
    def __init__(self, stream: Queue | Topic) -> None:
        super().__init__(stream.domain, stream.name)
        self._stream = stream

    def deliver(self, item: Word | _Raw, timeout: float) -> None:
        if isinstance(item, _Raw):
            item.put(self._stream, timeout)
        elif item is Word.END:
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

    def _put_before(self, error: _Break, closed: Latch, grace: float) -> bool:
        def put(seconds: float) -> bool:
            with contextlib.suppress(Full):
                error.give_to(partial(self._stream.put, timeout=seconds))
                return True
            return False

        while not closed.is_set():
            if put(_GLANCE):
                return True
        return any(map(put, _timeouts.slices(grace)))


class QueueChannel(_Stream):
    kind = "queue"
    _stream: Queue

    def reader(self, beat: float) -> Reader:
        return _read_stream(self._stream, beat)

    def release_senders(self) -> None:
        self._stream.close()

    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        error = _Break(reason, self.domain.name, self.name)
        with contextlib.suppress(ClosedError):
            while not self._put_before(error, closed, grace):
                # Nobody will be here to wait for room. Taking all leaves no gap in the stream.
                with contextlib.suppress(Empty):
                    for _ in range(self._stream.qsize()):
                        _Raw.get(self._stream, 0)


class TopicChannel(_Stream):
    kind = "topic"
    _stream: Topic

    def reader(self, beat: float) -> Reader:
        return _read_stream(self._stream.subscribe(), beat)

    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        error = _Break(reason)
        with contextlib.suppress(ClosedError):
            # Again and again, for those who subscribe later.
            while self._put_before(error, closed, grace):
                if closed.wait(5 * _GLANCE):
                    return
                grace = 0
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits
                threading.Thread(target=self._put_when_read, args=(error,), daemon=True).start()

    def _put_when_read(self, error: _Break) -> None:
        with contextlib.suppress(ClosedError):
            error.give_to(self._stream.put)


class EntryChannel(Channel):
    kind = "entry"

    def __init__(self, catalog: Catalog, name: str) -> None:
        super().__init__(catalog.domain, name)
        catalog.version(name)  # checks the name
        self._catalog = catalog
        self._finishing = False

    def finish(self) -> None:
        """Has each reader end, after the version that is current."""
        self._finishing = True

    def reader(self, beat: float) -> Reader:
        version, is_there, is_last = 0, False, False
        while not is_last:
            is_last = self._finishing
            if found := _Raw.wait(self._catalog, self.name, version, 0 if is_last else beat):
                version, is_there = found[0], True
                yield found[1]
            elif is_there and self.name not in self._catalog:
                is_there = False
                yield Word.REMOVED
            else:
                yield Word.IDLE
            del found
        yield Word.END

    def deliver(self, item: Word | _Raw, timeout: float) -> None:
        if isinstance(item, _Raw):
            item.publish(self._catalog, self.name)
        elif item is Word.REMOVED:
            self._catalog.remove(self.name)

    def leave_error(self, reason: str, closed: Latch, grace: float) -> None:
        _Break(reason).give_to(partial(self._catalog.publish, self.name))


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
