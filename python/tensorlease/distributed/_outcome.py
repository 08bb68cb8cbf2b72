# SPDX-License-Identifier: Apache-2.0
"""How a relay ended, and the status topic from which the other processes of its host learn that."""

import queue
from typing import NamedTuple

from tensorlease._errors import ClosedError, Error
from tensorlease._native import Domain, Subscription, Topic


class RelayError(Error, ConnectionError):
    """A relay could not start, or broke before the end of its stream."""

    __module__ = "tensorlease.distributed"


def describe_error(error: BaseException) -> str:
    """Returns the text with which other processes are told of an error."""
    if isinstance(error, RelayError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class Outcome(NamedTuple):
    """How a relay ended.

    `ended` is true if the stream was relayed to its end. If it is false and there is no `error`,
    the receivers have left.
    """

    ended: bool
    error: str | None = None


ENDED = Outcome(True)
LEFT = Outcome(False)
NO_MEMORY = "this host is out of shared memory"
"""This text is short enough for a message that needs no storage."""


def open_status_topic(domain: Domain, name: str) -> Topic:
    """Opens the topic for a relay's outcome. If the relay dies, the topic ends without one."""
    return domain.topic(name, policy="latest", senders=1, temporary=True)


def publish(status: Topic, outcome: Outcome) -> None:
    try:
        status.put(tuple(outcome))
    except MemoryError:
        status.put((False, NO_MEMORY))
    status.close()


def read(status: Subscription, timeout: float) -> Outcome | None:
    """Returns the outcome from a status topic, or None while the relay is running."""
    try:
        return Outcome(*status.get(timeout=timeout))
    except queue.Empty:
        return None
    except ClosedError:
        return Outcome(False, "the process that relayed for this host died")
