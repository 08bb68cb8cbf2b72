# SPDX-License-Identifier: Apache-2.0
"""The server's side of a served loader. `protocol` describes the topics."""

import operator
import os
import queue
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from tensorlease import _timeouts
from tensorlease._errors import DeadlineError, InvalidArgumentError, ServerError
from tensorlease._native import Domain, Queue, Subscription, Topic, _call, _RawMessage
from tensorlease._serving import protocol

_BATCHES_AHEAD = 4
_PATIENCE_AFTER_BREAK = 1.0

served_domain: ContextVar[Domain | None] = ContextVar("served_domain", default=None)
"""A `DataLoader` that starts its workers under `serve` collates in this domain, to save a copy."""


def _lock(domain: Domain, name: str) -> Subscription:
    """Returns the subscription that keeps other servers from using `name`.

    The lock is a subscription and not a handle, because forked workers would keep a handle alive.
    """
    lock_topic = domain.topic(f"{name}/server", capacity=1, temporary=True)
    # Two servers that start at once may each see the other, and a killed server takes time to end.
    for _ in range(20):
        # No handler runs between these calls, so no traceback can keep the lock.
        lock: Subscription = _call[lock_topic.subscribe]
        if _call[lock_topic.subscribers] == 1:
            return lock
        lock.close()
        time.sleep(os.urandom(1)[0] / 10_000)
    raise ServerError(f"{name!r} has a server already in domain {domain.name!r}")


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


class _Epoch:
    """The topics of one epoch."""

    def __init__(self, domain: Domain, names: tuple[str, str], outbox: Queue | None) -> None:
        self._outbox = outbox
        self.batches = domain.topic(names[0], capacity=_BATCHES_AHEAD, senders=1, temporary=True)
        self.batches.begin_sending()
        self.trainers = domain.topic(names[1], capacity=1, temporary=True)
        self.is_complete = False

    def send(self, batches: Iterable[object], timeout: float | None) -> None:
        """Sends every batch, unless all the trainers leave."""
        count = 0
        for batch in batches:
            self._put((count, batch), timeout)
            del batch
            count += 1  # noqa: SIM113  (`enumerate` would hold the batch while the next loads)
            if self.batches.subscribers() == 0:
                break
        else:
            self._put((count,), timeout)
            self.is_complete = True
        self.batches.close()

    def _put(self, message: object, timeout: float | None) -> None:
        if self._outbox is None:
            self.batches.put(message)
            return
        # The outbox encodes the message once, however many slices the wait has.
        self._outbox.put(message)
        encoded = _RawMessage.get(self._outbox, 0)
        assert encoded is not None
        for seconds in _timeouts.slices(timeout):
            try:
                return encoded.put(self.batches, seconds)
            except queue.Full:
                continue
        del encoded
        raise DeadlineError(f"the slowest trainer took no batch for {timeout} s")

    def wait_for_trainers_to_return(self, patience: float) -> None:
        """Waits until the trainers of this epoch have asked for the next epoch, or have left.

        A trainer that broke out of an epoch which the others finished is waited for only briefly.
        """
        break_waits = _timeouts.slices(_PATIENCE_AFTER_BREAK)
        for seconds in _timeouts.slices(patience):
            has_waited_for_breaks = next(break_waits, None) is None
            only_breaks = self.is_complete and self.batches.subscribers() == 0
            if self.trainers.subscribers() == 0 or (only_breaks and has_waited_for_breaks):
                return
            time.sleep(min(seconds, protocol.POLL_INTERVAL))


class _Server:
    """The state of one call of `serve`."""

    def __init__(self, domain: Domain, name: str, timeout: float | None) -> None:
        self._domain, self._name, self._timeout = domain, name, timeout
        self._status = protocol.ServerStatus(os.urandom(6).hex(), None, None)
        self.current: _Epoch | None = None
        self.upcoming: _Epoch | None = None
        self.status_topic: Topic | None = None
        self._outbox = None
        if timeout is not None:
            outbox = f"{name}/{self._status.server}/outbox"
            self._outbox = domain.queue(outbox, capacity=1, temporary=True)

    def open_status_topic(self) -> None:
        name = protocol.status_topic_name(self._name)
        # The trainers of an earlier server may still have its status topic.
        self._domain.remove_topic(name)
        self.status_topic = self._domain.topic(name, policy="latest", senders=1, temporary=True)

    def announce(self, epoch: int | None, length: int | None) -> None:
        """Makes the upcoming epoch the current one, and lets trainers ask for `epoch`."""
        assert self.status_topic is not None
        self.current, self.upcoming = self.upcoming, None
        if epoch is not None:
            names = protocol.epoch_topic_names(self._name, self._status.server, epoch)
            self.upcoming = _Epoch(self._domain, names, self._outbox)
        self._status = self._status._replace(epoch=epoch, length=length)
        self.status_topic.put(tuple(self._status))

    def wait_for_trainers(self, trainers: int, patience: float) -> None:
        """Waits until the upcoming epoch may start."""
        assert self.upcoming is not None
        asking = self.upcoming.batches
        wait = partial(asking.wait_for_subscribers, trainers)
        while any(map(wait, _timeouts.slices(self._timeout))):
            if self.current is not None:
                self.current.wait_for_trainers_to_return(patience)
            if asking.subscribers():
                return
        raise DeadlineError(
            f"{asking.subscribers()} of {trainers} trainers asked for epoch {self._status.epoch} "
            f"of {self._name!r} within {self._timeout} s"
        )

    def send(self, batches: Iterable[object]) -> None:
        assert self.current is not None
        self.current.send(batches, self._timeout)

    def announce_end(self, failure: str | None) -> None:
        if self.status_topic is not None:
            last = self._status._replace(epoch=None, has_returned=True, failure=failure)
            self.status_topic.put(tuple(last))


def serve(
    domain: Domain,
    name: str,
    batches: Iterable[object],
    *,
    trainers: int = 1,
    epochs: int | None = None,
    set_epoch: Callable[[int], object] | None = None,
    patience: float = 30.0,
    timeout: float | None = None,
) -> None:
    """Iterates over `batches` once per epoch, and gives each batch to every `ServedLoader`.

    `batches` is any iterable of picklable objects. It is iterated only when a trainer asks for an
    epoch, and about 4 batches ahead of the slowest trainer. Arrays in `domain` are not copied,
    which includes the batches of a `tensorlease.torch.DataLoader` whose workers start during this
    call. Other arrays are copied once, however many trainers there are.

    - `name` is what the trainers ask for, and has 1 to 150 bytes. Topics and queues whose names
      start with it and a "/" belong to the server.
    - `trainers` is how many trainers must be asking for the first epoch before it starts. A trainer
      that has died does not count.
    - `epochs` is the number of epochs after which this call returns. By default it never returns.
      An iterator, such as a generator, has only one epoch.
    - `set_epoch`, such as a sampler's method of that name, is called with each epoch's number
      before the epoch starts.
    - `patience` is how many seconds to wait for the other trainers of the last epoch, once one
      trainer has asked for the next. Raise it if their validation times differ by more.
    - `timeout` is how many seconds to wait for trainers to ask for an epoch or to take a batch.
      After that, this raises `DeadlineError`, which is a `TimeoutError`.

    Both limits count only the time in which this process ran. Raises `ServerError` if the name
    already has a server. After any exception, the trainers get a `ServerError` that quotes it, and
    `serve` can be called again.
    """
    protocol.check_address(domain, name)
    protocol.check_seconds(patience, "patience")
    protocol.check_seconds(timeout, "timeout")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"expected an iterable of batches, not {type(batches).__name__}")
    if set_epoch is not None and not callable(set_epoch):
        raise TypeError(f"set_epoch must be a function, not {type(set_epoch).__name__}")
    for what, count in ("trainers", trainers), ("epochs", epochs):
        if count is not None and operator.index(count) < 1:
            raise InvalidArgumentError(f"{what} is {count}, but must be at least 1")
    if isinstance(batches, Iterator):
        if epochs not in (None, 1):
            raise InvalidArgumentError(
                f"epochs is {epochs}, but an iterator such as this {type(batches).__name__} has "
                "only one. Serve an object whose __iter__ starts again"
            )
        epochs = 1

    domain = domain._duplicate()  # Another thread may close the caller's object.
    server, outer = _Server(domain, name, timeout), served_domain.get()

    # On Python 3.13, a `try` does not cover the jump back of a loop directly inside it, where a
    # signal handler may raise.
    def serve_epochs() -> None:
        epoch = 0
        while epoch != epochs:
            server.wait_for_trainers(trainers if epoch == 0 else 1, patience)
            if set_epoch is not None:
                set_epoch(epoch)
            epoch += 1
            server.announce(None if epoch == epochs else epoch, _length(batches))
            server.send(batches)

    with _lock(domain, name):
        try:
            served_domain.set(domain)
            server.open_status_topic()
            server.announce(0, _length(batches))
            serve_epochs()
            server.announce_end(None)
        except BaseException:
            server.announce_end(traceback.format_exc().rstrip())
            raise
        finally:
            # No handler can run in this block, so no trainer is left waiting.
            _call[served_domain.set, outer]
            if server.status_topic is not None:
                _call[server.status_topic.close]
            if server.current is not None:
                _call[server.current.batches.close]
            if server.upcoming is not None:
                _call[server.upcoming.batches.close]
            # A traceback may keep the server object, which must then keep no topic.
            server.status_topic = server.current = server.upcoming = None
