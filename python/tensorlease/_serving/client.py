# SPDX-License-Identifier: Apache-2.0
"""A trainer's side of a served loader. `protocol` describes the topics."""

import queue
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self

from tensorlease import _timeouts
from tensorlease._errors import ClosedError, DeadlineError, ServerError
from tensorlease._native import Domain, Subscription, Topic, _call
from tensorlease._serving import protocol
from tensorlease._serving.protocol import ServerStatus

_CONNECT_TIMEOUT = 60.0


def _read_status(status_topic: Topic | None) -> tuple[ServerStatus | None, bool]:
    """Returns the latest status, if there is one yet, and whether its server is still running."""
    if status_topic is None:
        return None, False
    status = None
    with status_topic.subscribe() as reader:
        while True:
            try:
                status = ServerStatus(*reader.get_nowait())
            except queue.Empty:
                return status, True
            except ClosedError:
                return status, False


class ServedLoader:
    """Iterates over the batches that `serve` offers under a name.

    Each `iter()` asks for the next epoch that starts, and yields all of it. Breaking out of an
    epoch, as `next(iter(loader))` does, uses the epoch up. `len()` is that of the served iterable.
    The attribute `epoch` is the server's number for the epoch of the latest batch, or None before
    the first batch. A `with` block closes the loader.

    Every trainer gets the same memory, so treat batches as read-only. Numpy enforces that, but
    torch cannot.

    Iteration raises `ServerError`, after the batches that were sent, if the server has died, has
    raised an exception, or has no epoch left. A later `iter()` uses a restarted server, whose
    epochs count from 0 again. If a signal handler raises inside `next`, the following call gives
    the batch that was due.
    """

    epoch: int | None
    # A loader that release 0.1.0 pickled lacks this attribute, so the class has its default.
    _status_topic: Topic | None = None

    def __init__(self, domain: Domain, name: str, *, timeout: float | None = None) -> None:
        """Makes a loader for the server of `name` in `domain`. The server may start later.

        A wait of more than `timeout` seconds raises `DeadlineError`, which is a `TimeoutError`. By
        default only the wait for a server to appear has a limit, of 60 seconds.
        """
        protocol.check_address(domain, name)
        protocol.check_seconds(timeout, "timeout")
        self._domain, self._name, self._timeout = domain._duplicate(), name, timeout
        self.epoch = None
        self._iterator: weakref.ref[_EpochIterator] | None = None
        # These subscriptions make the server wait for this trainer between epochs.
        self._subscriptions: list[Subscription] = []

    def __len__(self) -> int:
        status = _read_status(self._status_topic)[0] or self._connect()
        if status is None:
            raise ServerError(self._explain_end())
        if status.length is None:
            raise TypeError(f"what is served as {self._name!r} has no len()")
        return status.length

    def __iter__(self) -> Iterator[Any]:
        """Leaves the current epoch, if there is one, and asks for the next epoch that starts."""
        self._leave_epoch("a later iter() of its loader")
        iterator = _EpochIterator()
        reference = weakref.ref(iterator)
        iterator.begin(self)
        self._iterator = reference
        return iterator

    def close(self) -> None:
        """Leaves the current epoch, and tells the server not to wait for this trainer.

        Dropping the loader does the same.
        """
        self._leave_epoch("the closing of its loader")
        self._subscriptions = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorlease.ServedLoader {self._name!r} in domain {self._domain.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_status_topic": None, "_iterator": None, "_subscriptions": []}

    def _leave_epoch(self, cause: str) -> None:
        if self._iterator is not None and (iterator := self._iterator()) is not None:
            iterator.leave(RuntimeError, f"this epoch of {self._name!r} was ended by {cause}")

    def _find_server(self) -> ServerStatus | None:
        status_topic = self._domain.find_topic(protocol.status_topic_name(self._name))
        status, is_running = _read_status(status_topic)
        if status is None or not is_running:
            return None
        self._status_topic = status_topic
        return status

    def _connect(self) -> ServerStatus | None:
        """Waits for a running server and returns its status, or None if the known server ended."""
        timeout = _CONNECT_TIMEOUT if self._timeout is None else self._timeout
        waits = _timeouts.slices(timeout)
        while (status := self._find_server()) is None:
            if self._status_topic is not None:
                return None
            if (seconds := next(waits, None)) is None:
                raise DeadlineError(
                    f"nothing was served as {self._name!r} in domain {self._domain.name!r} "
                    f"within {timeout} s"
                )
            time.sleep(min(seconds, protocol.POLL_INTERVAL))
        return status

    def _explain_end(self) -> str:
        """Returns the reason why the server sends no more, and forgets that server."""
        status, is_running = _read_status(self._status_topic)
        if status is not None and status.failure is not None:
            text = f"the server of {self._name!r} failed:\n{status.failure}"
        elif status is not None and (is_running or status.has_returned):
            text = f"the server of {self._name!r} has no epoch left to start"
        else:
            text = f"the server of {self._name!r} died"
        self._status_topic, self._subscriptions = None, []
        return text

    def _request_epoch(self) -> tuple[ServerStatus, Subscription] | None:
        """Subscribes to the upcoming epoch, if there is one. The epoch may start meanwhile."""
        while (status := self._connect()) is not None and status.epoch is not None:
            names = protocol.epoch_topic_names(self._name, status.server, status.epoch)
            batches, trainers = map(self._domain.find_topic, names)
            if batches is not None and trainers is not None:
                # No handler runs between these calls, so no traceback can keep a subscription.
                self._subscriptions = [_call[trainers.subscribe]]
                return status, _call[batches.subscribe]
        return None


class _EpochIterator:
    """Yields one epoch. Only the iterator has the subscription, so a `break` leaves the epoch.

    A signal handler may raise anywhere in `__next__`, so a received message is kept in the iterator
    until it has been returned.
    """

    def __init__(self) -> None:
        self._count = 0
        self._ending: tuple[type[Exception], str] | None = None
        self._message: tuple[Any, ...] | None = None

    def begin(self, loader: ServedLoader) -> None:
        self._loader = loader
        if (requested := loader._request_epoch()) is None:
            raise ServerError(loader._explain_end())
        self._status, self._batches = requested

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader = self._loader
        while self._ending is None:
            if self._message is None:
                self._message = self._receive()
            message = self._message
            if message is None and (self._count or not self._was_missed()):
                self._end_with_the_server()
            elif message is None or (self._count == 0 and message[0] != 0):
                self._request_again()
            elif len(message) == 1:
                self._ending = StopIteration, ""
                loader._subscriptions += [self._batches]
                del self._batches
            else:
                self._count += 1
                self._message, loader.epoch = None, self._status.epoch
                return message[1]
        kind, text = self._ending
        raise kind(text) if text else kind

    def _receive(self) -> Any:
        """Returns the next message, or None at the end of the stream."""
        timeout = self._loader._timeout
        for seconds in _timeouts.slices(timeout):
            try:
                return self._batches.get(True, seconds)
            except ClosedError:
                return None
            except queue.Empty:
                continue
        awaited = "the next batch did not come" if self._count else "no epoch started"
        raise DeadlineError(f"{self._loader._name!r}: {awaited} within {timeout} s")

    def _was_missed(self) -> bool:
        """Returns whether the server has gone on to later epochs."""
        status, is_running = _read_status(self._loader._status_topic)
        return is_running and status is not None and status.epoch != self._status.epoch

    def _request_again(self) -> None:
        # The message is cleared last, so that an interrupted `__next__` comes back here.
        self._batches.close()
        if (requested := self._loader._request_epoch()) is None:
            self._end_with_the_server()
        else:
            (self._status, self._batches), self._message = requested, None

    def _end_with_the_server(self) -> None:
        self._ending, self._message = (ServerError, self._loader._explain_end()), None
        _call[self._batches.close]
        del self._batches

    def leave(self, kind: type[Exception], text: str) -> None:
        if self._ending is None:
            self._ending, self._message = (kind, text), None
            _call[self._batches.close]
            del self._batches
