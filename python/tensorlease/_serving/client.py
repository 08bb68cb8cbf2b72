# SPDX-License-Identifier: Apache-2.0
"""One loader for several trainers: a trainer's side. `_serving` describes the topics."""

import queue
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self

from tensorlease import _timeouts
from tensorlease._errors import ClosedError, DeadlineError, ServerError
from tensorlease._native import Domain, Subscription, Topic, _call
from tensorlease._serving import server as _serving
from tensorlease._serving.server import Notice

_SECONDS_FOR_A_SERVER = 60.0


def _read(board: Topic | None) -> tuple[Notice | None, bool]:
    """The latest notice, if there is one yet, and whether its server is still running."""
    if board is None:
        return None, False
    notice = None
    with board.subscribe() as reader:
        while True:
            try:
                notice = Notice(*reader.get_nowait())
            except queue.Empty:
                return notice, True
            except ClosedError:
                return notice, False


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
    """The server's number for the epoch of the latest batch."""

    def __init__(self, domain: Domain, name: str, *, timeout: float | None = None) -> None:
        """Makes a loader for the server of `name` in `domain`. The server may start later.

        A wait of more than `timeout` seconds raises `DeadlineError`, which is a `TimeoutError`. By
        default only the wait for a server to appear has a limit, of 60 seconds.
        """
        _serving.check_address(domain, name)
        _serving.check_seconds(timeout, "timeout")
        self._domain, self._name, self._timeout = domain, name, timeout
        self.epoch = None
        self._board: Topic | None = None
        self._iterator: weakref.ref[_EpochIterator] | None = None
        # These make the server wait for this trainer between epochs.
        self._places: list[Subscription] = []

    def __len__(self) -> int:
        notice = _read(self._board)[0] or self._connect()
        if notice is None:
            raise ServerError(self._explain_end())
        if notice.length is None:
            raise TypeError(f"what is served as {self._name!r} has no len()")
        return notice.length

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
        self._places = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorlease.ServedLoader {self._name!r} in domain {self._domain.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_board": None, "_iterator": None, "_places": []}

    def _leave_epoch(self, cause: str) -> None:
        if self._iterator is not None and (iterator := self._iterator()) is not None:
            iterator.leave(RuntimeError, f"this epoch of {self._name!r} was ended by {cause}")

    def _look_for_server(self) -> Notice | None:
        board = self._domain.find_topic(_serving.board_name(self._name))
        notice, is_running = _read(board)
        if notice is None or not is_running:
            return None
        self._board = board
        return notice

    def _connect(self) -> Notice | None:
        """The notice of a running server. Waits for one, or is None if the last one has ended."""
        timeout = _SECONDS_FOR_A_SERVER if self._timeout is None else self._timeout
        waits = _timeouts.slices(timeout)
        while (notice := self._look_for_server()) is None:
            if self._board is not None:
                return None
            if (seconds := next(waits, None)) is None:
                raise DeadlineError(
                    f"nothing was served as {self._name!r} in domain {self._domain.name!r} "
                    f"within {timeout} s"
                )
            time.sleep(min(seconds, _serving.SECONDS_BETWEEN_LOOKS))
        return notice

    def _explain_end(self) -> str:
        """Says why the server sends no more, and forgets it."""
        notice, is_running = _read(self._board)
        if notice is not None and notice.failure is not None:
            text = f"the server of {self._name!r} failed:\n{notice.failure}"
        elif notice is not None and (is_running or notice.has_returned):
            text = f"the server of {self._name!r} has no epoch left to start"
        else:
            text = f"the server of {self._name!r} died"
        self._board, self._places = None, []
        return text

    def _ask(self) -> tuple[Notice, Subscription] | None:
        """Subscribes to the upcoming epoch, if any, which may start before that is done."""
        while (notice := self._connect()) is not None and notice.epoch is not None:
            names = _serving.epoch_names(self._name, notice.server, notice.epoch)
            batches, roll = map(self._domain.find_topic, names)
            if batches is not None and roll is not None:
                # No handler runs between these, so no traceback can keep a subscription.
                self._places = [_call[roll.subscribe]]
                return notice, _call[batches.subscribe]
        return None


class _EpochIterator:
    """It alone has the subscription, so that a `break` leaves the epoch.

    A signal handler may raise anywhere in `__next__`, so what that receives is kept in the object.
    """

    def __init__(self) -> None:
        self._count = 0
        self._ending: tuple[type[Exception], str] | None = None
        self._message: tuple[Any, ...] | None = None

    def begin(self, loader: ServedLoader) -> None:
        self._loader = loader
        if (asked := loader._ask()) is None:
            raise ServerError(loader._explain_end())
        self._notice, self._batches = asked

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
                self._ask_again()
            elif len(message) == 1:
                self._ending = StopIteration, ""
                loader._places += [self._batches]
                del self._batches
            else:
                self._count += 1
                self._message, loader.epoch = None, self._notice.epoch
                return message[1]
        kind, text = self._ending
        raise kind(text) if text else kind

    def _receive(self) -> Any:
        """None at the end of the stream."""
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
        """Whether the server has gone on to later epochs."""
        notice, is_running = _read(self._loader._board)
        return is_running and notice is not None and notice.epoch != self._notice.epoch

    def _ask_again(self) -> None:
        # The message stays until this is done, so that an interrupted `__next__` comes back here.
        self._batches.close()
        if (asked := self._loader._ask()) is None:
            self._end_with_the_server()
        else:
            (self._notice, self._batches), self._message = asked, None

    def _end_with_the_server(self) -> None:
        self._ending, self._message = (ServerError, self._loader._explain_end()), None
        _call[self._batches.close]
        del self._batches

    def leave(self, kind: type[Exception], text: str) -> None:
        if self._ending is None:
            self._ending, self._message = (kind, text), None
            _call[self._batches.close]
            del self._batches
