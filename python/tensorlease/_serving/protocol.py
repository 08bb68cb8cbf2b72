# SPDX-License-Identifier: Apache-2.0
"""The topics through which a server and its trainers talk, and the checks of their arguments.

All the topics are temporary, and the server is the one declared sender of those that carry
messages. So the server's death ends their streams and leaves nothing behind.

- Each name has a lock topic. The server's subscription to it keeps other servers out.
- Each name has a status topic, whose latest message is a `ServerStatus`.
- Each epoch has a batches topic, to which a trainer subscribes to ask for the epoch. The topic
  carries (index, batch) for each batch, and then (count,).
- Each epoch has a trainers topic, which carries nothing. A trainer stays subscribed until it has
  asked for another epoch, even if it breaks out of this epoch.
"""

import os
from typing import NamedTuple

from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Domain

POLL_INTERVAL = 0.01
_LONGEST_NAME = 150


class ServerStatus(NamedTuple):
    server: str
    """This random name differs for each call of `serve`."""
    length: int | None
    epoch: int | None
    """This is the epoch to ask for, or None if there will be no more."""
    has_returned: bool = False
    failure: str | None = None


def check_address(domain: Domain, name: str) -> None:
    if not isinstance(domain, Domain):
        raise TypeError(f"expected a Domain, not {type(domain).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"a served loader's name is a string, not {type(name).__name__}")
    if not 1 <= (size := len(os.fsencode(name))) <= _LONGEST_NAME:
        raise InvalidArgumentError(f"the name has {size} bytes, but must have 1 to {_LONGEST_NAME}")


def check_seconds(seconds: float | None, what: str) -> None:
    if seconds is not None and not seconds >= 0:
        raise InvalidArgumentError(f"the {what} is {seconds}, but must be 0 or more seconds")


def status_topic_name(name: str) -> str:
    return f"{name}/served"


def epoch_topic_names(name: str, server: str, epoch: int) -> tuple[str, str]:
    """Returns the names of an epoch's batches topic and of its trainers topic."""
    return f"{name}/{server}/{epoch}/batches", f"{name}/{server}/{epoch}/trainers"
