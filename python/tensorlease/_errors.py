# SPDX-License-Identifier: Apache-2.0
"""The package's errors. Each is also the built-in exception of the same meaning, if one exists."""

from typing import Any


class Error(Exception):
    """The base class of all of tensorlease's errors."""


class InvalidArgumentError(Error, ValueError):
    """An argument or an environment variable is wrong. Nothing was changed."""


class OutOfMemoryError(Error, MemoryError):
    """Shared memory is exhausted. The text says how much was asked for, and who holds the rest."""


class LimitError(Error):
    """A limit other than memory was reached: members, storages, names, senders or subscribers."""


class DeadlineError(Error, TimeoutError):
    """A member of the domain did not answer in time, or a wait reached its timeout."""

    _is_from_member = False
    """This is true if a stopped member was in the way, so that the same call can succeed later."""


class ClosedError(Error, EOFError):
    """`put` was called on a closed queue or topic, or `get` after the end of the stream."""


class TaskError(Error):
    """A message was taken `max_attempts` times and never finished, so its queue has given it up.

    The queue's next receiver gets this error in the message's place. `task` is the object that was
    sent. If that cannot be unpickled, `task` is None and the reason is the error's `__cause__`.
    """

    task: Any = None


class TicketError(Error):
    """A ticket is damaged, already redeemed, revoked, or from a domain that has ended."""


class DomainError(Error):
    """A domain cannot be created, joined or used."""


class ServerError(Error, RuntimeError):
    """The server of a `ServedLoader` has died, has failed, or has no epoch left.

    `serve` raises this error if its name already has a server.
    """


class LeakError(Error):
    """`Domain.check_no_leaks` found storages that are still held."""


class DeviceError(Error):
    """A GPU cannot be used.

    There is no driver, the device is hidden, a driver call failed, or this process was forked after
    CUDA was initialised.
    """


class NotExportableError(DeviceError):
    """GPU memory is of a kind that the driver cannot share. A copy of it can be shared."""


class ProducerGoneError(DeviceError):
    """A GPU tensor's memory ended with its producer, or a sender died before its work was done."""
