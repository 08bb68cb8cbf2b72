# SPDX-License-Identifier: Apache-2.0
"""The errors. Where Python has an exception for the same thing, ours is one of those too."""


class Error(Exception):
    """The base of tensorlease's errors."""


class InvalidArgumentError(Error, ValueError):
    """An argument or an environment variable is wrong. Nothing was changed."""


class OutOfMemoryError(Error, MemoryError):
    """Shared memory is exhausted. The text says what was asked, and who holds the rest."""


class LimitError(Error):
    """A limit other than memory was reached: members, storages, names, senders or subscribers."""


class DeadlineError(Error, TimeoutError):
    """The members of a domain did not answer in time, or what was awaited did not come."""

    _is_from_member = False
    """Whether a member was in the way, so that the same call can succeed later."""


class ClosedError(Error, EOFError):
    """A put on a closed queue or topic, or a get after the end of its stream."""


class TicketError(Error):
    """A ticket is damaged, already redeemed, revoked, or from a domain that has ended."""


class DomainError(Error):
    """A domain cannot be created, joined or used."""


class ServerError(Error, RuntimeError):
    """A served loader's server died, failed or has no epoch left, or its name has one already."""


class LeakError(Error):
    """`Domain.check_no_leaks` found storages that are still held."""


class DeviceError(Error):
    """A GPU cannot be used: there is no driver, or this process was forked after CUDA started."""


class NotExportableError(DeviceError):
    """GPU memory is of a kind that the driver cannot share. A copy of it can be shared."""


class ProducerGoneError(DeviceError):
    """A GPU tensor's memory ended with its producer, or a sender died before its work was done."""
