# SPDX-License-Identifier: Apache-2.0
"""How a relay ended, and how the other processes of its host learn that."""

import queue
from typing import NamedTuple

from tensorlease._errors import ClosedError, Error
from tensorlease._native import Domain, Subscription, Topic


class RelayError(Error, ConnectionError):
    """A relay could not start, or broke before the end of its stream."""

    __module__ = "tensorlease.distributed"


class Outcome(NamedTuple):
    """Without an error, the stream has crossed to its end or its receivers have left."""

    ended: bool
    error: str | None = None


ENDED = Outcome(True)
LEFT = Outcome(False)
NO_MEMORY = "this host is out of shared memory"
"""Short enough for a message that needs no storage."""


def open_board(domain: Domain, name: str) -> Topic:
    """Where a relay posts its outcome. If its process dies first, the board ends without one."""
    return domain.topic(name, policy="latest", senders=1, temporary=True)


def post(board: Topic, outcome: Outcome) -> None:
    try:
        board.put(tuple(outcome))
    except MemoryError:
        board.put((False, NO_MEMORY))
    board.close()


def read(board: Subscription, timeout: float) -> Outcome | None:
    """None while the relay goes on."""
    try:
        return Outcome(*board.get(timeout=timeout))
    except queue.Empty:
        return None
    except ClosedError:
        return Outcome(False, "the process that relayed for this host died")
