# SPDX-License-Identifier: Apache-2.0
"""Sending a tensor of another domain through a queue or a pipe of `tensorlease.multiprocessing`.

A message can hold only storages of its channel's domain. Any other tensor goes as a ticket with no
scope, so that the tensor outlives its sender and stays the same memory. That needs two safeguards:

- The tensor's domain may end with the sender, so the message also has a fallback copy. The receiver
  uses the copy only if the domain has ended, when no process is left to notice the difference.
- The message may never be received, so the ticket is also put in a ticket queue that belongs to the
  channel. The receiver removes it. The tickets that are left when the channel ends are revoked.
"""

import contextlib
import math
from functools import partial
from queue import Empty

from tensorlease import _native
from tensorlease._errors import Error, TicketError
from tensorlease._native import Domain, Queue, Tensor
from tensorlease._serialization import transport

_TICKET_QUEUE_PREFIX = "tickets-of-"
# Up to this size, making a fallback copy costs less than finding out whether it is needed.
_ALWAYS_COPIED = 1 << 20

# A process stays a member of each domain whose tensors it has sent.
_source_domains: set[Domain] = set()


def _self_and_ancestors(pid: int) -> set[int]:
    pids = set()
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        while pid > 0 and pid not in pids:
            pids.add(pid)
            with open(f"/proc/{pid}/stat", "rb") as status:
                pid = int(status.read().rpartition(b")")[2].split()[1])
    return pids


def _outlives_receivers(source: Domain, domain: Domain) -> bool:
    """Returns whether every member of `domain` is a member of `source`, or a descendant of one."""
    members = {member.pid for member in source.stats().members}
    return all(
        member.pid in members or not members.isdisjoint(_self_and_ancestors(member.pid))
        for member in domain.stats().members
    )


def reduce_tensor(tensor: Tensor, context: transport.SendContext) -> transport.Reduction:
    """Reduces a tensor that is not in `context.domain`."""
    source, domain, channel = tensor.domain, context.domain, context.channel
    # A forked child admits newcomers only after it has opened the domain. It may be the only member
    # left when the receiver redeems the ticket.
    _source_domains.add(Domain(source.name))
    needs_fallback = tensor.device == "cpu" and (
        tensor.nbytes <= _ALWAYS_COPIED or not _outlives_receivers(source, domain)
    )
    fallback = domain.copy(tensor) if needs_fallback else None
    ticket = context.issue_ticket(tensor, None)
    if channel is not None:
        context.undo_steps.append(partial(_remove_ticket, domain, channel, ticket))
        _open_ticket_queue(domain, channel).put(ticket)
    return _rebuild, (context.tickets[0], domain.name, channel, ticket, fallback, tensor.read_only)


def _open_ticket_queue(domain: Domain, channel: str) -> Queue:
    if (tickets := domain.find_queue(_TICKET_QUEUE_PREFIX + channel)) is not None:
        return tickets
    # The last user of an earlier channel may have been killed before it could revoke its tickets.
    _revoke_unreceived(domain)
    return domain.queue(_TICKET_QUEUE_PREFIX + channel, capacity=math.inf)


def _rebuild(
    first_ticket: bytes,
    domain_name: str,
    channel: str | None,
    ticket: bytes,
    fallback: Tensor | None,
    read_only: bool,
) -> Tensor:
    redeemed: dict[bytes, Tensor] = transport.decode_cache(channel, first_ticket)
    if ticket not in redeemed:
        try:
            # No signal handler can run between redeeming the ticket and recording its tensor.
            redeemed.update(zip([ticket], map(_native.redeem, [ticket]), strict=True))
        except TicketError:
            if fallback is None:
                raise
            redeemed[ticket] = fallback
        if channel is not None:
            _remove_ticket(Domain.join(domain_name), channel, ticket)
    return _native._read_only(redeemed[ticket]) if read_only else redeemed[ticket]


def _remove_ticket(domain: Domain, channel: str, ticket: bytes) -> None:
    """Removes a ticket from the channel's ticket queue, where it is nearly always the first."""
    if (tickets := domain.find_queue(_TICKET_QUEUE_PREFIX + channel)) is None:
        return
    with contextlib.suppress(Empty):
        for _ in range(tickets.qsize()):
            if (entry := tickets.get_nowait()) == ticket:
                return
            tickets.put(entry)


def channel_dropped(domain: Domain, channel: str) -> None:
    """Revokes a channel's unreceived tickets, if this process has dropped its last handle."""
    for key in list(transport.decode_caches):
        if key[0] == channel:
            transport.decode_caches.pop(key, None)
    # This check takes no lock, so a channel without a ticket queue closes without waiting.
    if domain._may_have_queue(_TICKET_QUEUE_PREFIX + channel):
        # If the domain cannot be used now, the creator of the next ticket queue revokes them.
        with contextlib.suppress(Error):
            _revoke_unreceived(domain)


def _is_open(domain: Domain, channel: str) -> bool:
    """Returns whether any process has the queue, or the pipe's scope, of that name."""
    if domain.find_queue(channel) is not None:
        return True
    # The statistics list a scope whose last user has died, until it is opened and dropped again.
    domain.scope(channel)
    return any(scope.name == channel for scope in domain.stats().scopes)


def _revoke_unreceived(domain: Domain) -> None:
    """Revokes the tickets of every channel that has ended, and removes its ticket queue."""
    for name in [queue.name for queue in domain.stats().queues]:
        channel = name.removeprefix(_TICKET_QUEUE_PREFIX)
        if channel == name or _is_open(domain, channel):
            continue
        if (tickets := domain.find_queue(name)) is not None:
            with contextlib.suppress(Empty):
                while True:
                    transport.revoke(tickets.get_nowait())
            domain.remove_queue(name)
