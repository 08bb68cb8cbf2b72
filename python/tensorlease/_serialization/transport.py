# SPDX-License-Identifier: Apache-2.0
"""Where the current thread is pickling to, for the reducers that need to know."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tensorlease import _native
from tensorlease._errors import TicketError
from tensorlease._native import Domain, Scope, Tensor

_T = TypeVar("_T")

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]


class Sending:
    """One object on its way into a queue or a pipe of `domain`."""

    def __init__(self, domain: Domain, channel: str | None, scope: Scope | None = None) -> None:
        self.domain = domain
        self.channel = channel
        """The name of the queue, or of the pipe's scope, if it is known."""
        self.scope = scope
        """A pipe's. Its tickets end with it."""
        self.tickets: list[bytes] = []
        self.vacated: list[object] = []
        """The bytes that torch storages have left. Another array may still view them."""
        self.note = b""
        """What a relay must find in the payload, where a large pickle is not."""
        self.undo_steps: list[Callable[[], None]] = []
        """What `take_back` does besides revoking the tickets."""

    def run(self, work: Callable[[Any], _T], obj: object) -> _T:
        """Returns `work(obj)`, which pickles. If that raises, its tickets are taken back."""
        # A context manager would let a signal handler raise between its steps.
        outer = local.sending
        try:
            local.sending = self
            return work(obj)
        except BaseException:
            local.sending = outer
            self.take_back()
            raise
        finally:
            local.sending, self.vacated = outer, []

    def take_back(self) -> None:
        """Revokes the tickets of an object that was not sent after all."""
        for ticket in self.tickets:
            revoke(ticket)
        for step in self.undo_steps:
            step()

    def issue(self, tensor: Tensor, scope: Scope | None) -> bytes:
        """A ticket that `run` answers for."""
        # No signal handler can run between making the ticket and recording it.
        self.tickets.extend(map(tensor.domain._ticket, [tensor], [scope]))
        return self.tickets[-1]


class _Local(threading.local):
    sending: Sending | None = None


local = _Local()


def revoke(ticket: bytes) -> None:
    with contextlib.suppress(TicketError):
        _native.redeem(ticket)
