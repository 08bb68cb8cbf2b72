# SPDX-License-Identifier: Apache-2.0
"""Tensors of another domain, on the queues and pipes of `tensorlease.multiprocessing`.

A message holds storages of its own domain only. Any other tensor is lent: it goes as a ticket with
no scope, so that it outlives its sender and stays the same memory. Two things go with the ticket.

- The tensor's domain may end with the sender, so the message has a spare copy. The receiver takes
  that only if the domain has ended, when no process is left to notice that it is a copy.
- Nobody may ever read the message, so the ticket is also in a ledger: a queue beside the channel.
  The receiver takes it out. What is left when the channel has ended is revoked.
"""

import contextlib
import math
import os
import threading
from functools import partial
from queue import Empty
from typing import Any

from tensorlease import _native
from tensorlease._errors import Error, TicketError
from tensorlease._native import Domain, Queue, Tensor
from tensorlease._serialization.transport import Reduction, Sending, revoke

_LEDGER = "loans-of-"
# Up to this size, copying a tensor costs less than finding out whether it needs a spare.
_ALWAYS_SPARED = 1 << 20

# A lender stays in the domains that it has lent from.
_lent_from: set[Domain] = set()

_ClaimKey = tuple[str | None, bytes]

claimed: dict[_ClaimKey, dict[bytes, Any]] = {}
"""What each message that is being decoded has taken so far, by channel and first ticket.

A ticket works once, as does a pipe's descriptor, and a message whose decoding was interrupted is
decoded again.
"""
os.register_at_fork(after_in_child=claimed.clear)


class _Receiving(threading.local):
    claims: list[_ClaimKey] | None = None
    """While this thread decodes a queue's message: its key in `claimed`, once for each loan."""


receiving = _Receiving()


def _lineage(pid: int) -> set[int]:
    """A process and its ancestors."""
    pids = set()
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        while pid > 0 and pid not in pids:
            pids.add(pid)
            with open(f"/proc/{pid}/stat", "rb") as status:
                pid = int(status.read().rpartition(b")")[2].split()[1])
    return pids


def _outlasts(home: Domain, carrier: Domain) -> bool:
    """Whether every process that may receive is a member of `home`, or descends from one."""
    members = {member.pid for member in home.stats().members}
    return all(
        member.pid in members or not members.isdisjoint(_lineage(member.pid))
        for member in carrier.stats().members
    )


def lend(tensor: Tensor, sending: Sending) -> Reduction:
    """Reduces a tensor that is not of `sending.domain`."""
    home, carrier = tensor.domain, sending.domain
    # Opening it makes a forked child admit the receiver, should all others be gone.
    _lent_from.add(Domain(home.name))
    needs_spare = tensor.device == "cpu" and (
        tensor.nbytes <= _ALWAYS_SPARED or not _outlasts(home, carrier)
    )
    spare = carrier.copy(tensor) if needs_spare else None
    ticket = sending.issue(tensor, None)
    if sending.channel is not None:
        sending.undo_steps.append(partial(_strike_off, carrier, sending.channel, ticket))
        _open_ledger(carrier, sending.channel).put(ticket)
    loan = ticket, spare, tensor.read_only
    return _claim, (sending.tickets[0], carrier.name, sending.channel, *loan)


def _open_ledger(carrier: Domain, channel: str) -> Queue:
    if (ledger := carrier.find_queue(_LEDGER + channel)) is not None:
        return ledger
    # The last user of an earlier channel may have been killed.
    _revoke_unread(carrier)
    return carrier.queue(_LEDGER + channel, capacity=math.inf)


def taken_so_far(channel: str | None, key: bytes) -> dict[bytes, Any]:
    """The entry in `claimed` of the message that this thread is decoding."""
    if receiving.claims is None:
        return {}
    receiving.claims.append((channel, key))
    return claimed.setdefault(receiving.claims[0], {})


def _claim(
    first_ticket: bytes,
    carrier: str,
    channel: str | None,
    ticket: bytes,
    spare: Tensor | None,
    read_only: bool,
) -> Tensor:
    redeemed: dict[bytes, Tensor] = taken_so_far(channel, first_ticket)
    if ticket not in redeemed:
        try:
            # No signal handler can run between redeeming the ticket and recording its tensor.
            redeemed.update(zip([ticket], map(_native.redeem, [ticket]), strict=True))
        except TicketError:
            if spare is None:
                raise
            redeemed[ticket] = spare
        if channel is not None:
            _strike_off(Domain.join(carrier), channel, ticket)
    return _native._read_only(redeemed[ticket]) if read_only else redeemed[ticket]


def _strike_off(carrier: Domain, channel: str, ticket: bytes) -> None:
    """Takes a ticket out of its ledger, where it is nearly always the first."""
    if (ledger := carrier.find_queue(_LEDGER + channel)) is None:
        return
    with contextlib.suppress(Empty):
        for _ in range(ledger.qsize()):
            if (entry := ledger.get_nowait()) == ticket:
                return
            ledger.put(entry)


def channel_dropped(carrier: Domain, channel: str) -> None:
    """Revokes a channel's unread loans, if this process has dropped the last handle to it."""
    for key in list(claimed):
        if key[0] == channel:
            claimed.pop(key, None)
    # A channel that has lent nothing closes without waiting for anyone.
    if carrier._may_have_queue(_LEDGER + channel):
        # If the domain cannot be used now, the next ledger's creator revokes them.
        with contextlib.suppress(Error):
            _revoke_unread(carrier)


def _is_open(carrier: Domain, channel: str) -> bool:
    """Whether any process has the queue, or the pipe's scope, of that name."""
    if carrier.find_queue(channel) is not None:
        return True
    # The statistics list a scope whose last user has died, until it is opened and dropped again.
    carrier.scope(channel)
    return any(scope.name == channel for scope in carrier.stats().scopes)


def _revoke_unread(carrier: Domain) -> None:
    for name in [queue.name for queue in carrier.stats().queues]:
        if not name.startswith(_LEDGER) or _is_open(carrier, name.removeprefix(_LEDGER)):
            continue
        if (ledger := carrier.find_queue(name)) is not None:
            with contextlib.suppress(Empty):
                while True:
                    revoke(ledger.get_nowait())
            carrier.remove_queue(name)
