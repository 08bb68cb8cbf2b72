# SPDX-License-Identifier: Apache-2.0
"""What a reducer needs to know about the transport that carries its object.

A reducer gets no arguments but its object, so the send or the receive in progress is kept in
thread-local state. The transport owns the scope of each ticket: `ticket_scope` has the rule.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

from tensorlease import _native, _threads
from tensorlease._errors import TicketError
from tensorlease._native import Domain, Scope, Tensor, _PickleSink

_T = TypeVar("_T")
_CacheKey = tuple[str | None, bytes]

Reduction = tuple[Callable[..., Any], tuple[Any, ...]]

# These flags are stored in a message's header, which has four bits for them. A relay reads them
# without decoding the message.
HAS_HOST_HANDLE = 1
"""The message has a handle or a ticket, which is valid only on the host that made it."""
IS_RELAY_ERROR = 2
"""The message takes the place of the messages that a broken relay could not deliver."""


class SendContext:
    """The state of one object that is being pickled for a queue or a pipe of `domain`."""

    named: tuple[dict[object, object], _PickleSink] | None = None
    """The object and its sink, if the object is a dict whose keys name arrays for C++."""
    _keys_by_value: dict[int, list[str]] | None = None

    def __init__(self, domain: Domain, channel: str | None, scope: Scope | None = None) -> None:
        self.domain = domain
        self.channel = channel
        """The name of the queue, or of the pipe's scope, if it is known."""
        self.scope = scope
        """The scope of the pipe, or None for a queue."""
        self.tickets: list[bytes] = []
        self.old_buffers: list[object] = []
        """The buffers that torch storages were moved out of. Other arrays may still view them."""
        self.flags = 0
        self.undo_steps: list[Callable[[], None]] = []
        """What `undo` does besides revoking the tickets."""

    def run(self, work: Callable[[Any], _T], obj: object) -> _T:
        """Returns `work(obj)`, which pickles the object. If it raises, the send is undone."""
        # A context manager would let a signal handler raise between its steps.
        outer = local.send_context
        try:
            local.send_context = self
            return work(obj)
        except BaseException:
            local.send_context = outer
            self.undo()
            raise
        finally:
            local.send_context, self.old_buffers = outer, []

    def undo(self) -> None:
        """Revokes the tickets of an object that was not sent after all."""
        for ticket in self.tickets:
            revoke(ticket)
        for step in self.undo_steps:
            step()

    def issue_ticket(self, tensor: Tensor, scope: Scope | None) -> bytes:
        """Returns a new ticket, which `undo` revokes."""
        # No signal handler can run between making the ticket and recording it.
        self.tickets.extend(map(tensor.domain._ticket, [tensor], [scope]))
        return self.tickets[-1]

    def name_stand_in(self, original: object, array: object) -> None:
        """Names a new array, which is pickled in place of `original`, by the keys of `original`."""
        if self.named is None:
            return
        outermost, sink = self.named
        if self._keys_by_value is None:
            self._keys_by_value = {}
            for key, value in dict.items(outermost):
                if type(key) is str:
                    self._keys_by_value.setdefault(id(value), []).append(key)
        for key in self._keys_by_value.pop(id(original), ()):
            # A reducer may have changed the dict since its keys were listed.
            if dict.get(outermost, key) is original:
                sink.name(array, key)


class _ThreadState(threading.local):
    send_context: SendContext | None = None
    destination: Domain | None = None
    """It is set in a loader's worker, and while a loader pickles a new worker's dataset."""
    cache_keys: list[_CacheKey] | None = None
    """The keys given to `decode_cache` for the queue's message that is being decoded, if any."""


local = _ThreadState()

decode_caches: dict[_CacheKey, dict[bytes, Any]] = {}
"""The objects that each unfinished decoding has obtained, by channel and by the message's key.

A message whose decoding was interrupted is decoded again, but a ticket can be redeemed only once,
and a pipe's descriptor can be fetched only once.
"""
_process_scopes: dict[Domain, Scope] = {}
os.register_at_fork(after_in_child=decode_caches.clear)
os.register_at_fork(after_in_child=_process_scopes.clear)


def decode_cache(channel: str | None, key: bytes) -> dict[bytes, Any]:
    """Returns the cache of the message that this thread is decoding. Its first key names it."""
    if local.cache_keys is None:
        return {}
    local.cache_keys.append((channel, key))
    return decode_caches.setdefault(local.cache_keys[0], {})


def rebuilding_once(reduction: Reduction) -> Reduction:
    """Guards a reduction that can be unpickled only once against a queue's repeated decoding."""
    if local.send_context is None or get_spawning_popen() is not None:
        return reduction
    return _rebuild_once, (os.urandom(12), *reduction)


def _rebuild_once(key: bytes, rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if local.cache_keys is None:
        return rebuild(*arguments)
    rebuilt = decode_cache(None, key)

    def fetch() -> None:
        if key not in rebuilt:
            rebuilt[key] = rebuild(*arguments)

    _threads.run_uninterrupted(fetch)
    return rebuilt[key]


def destination() -> Domain:
    """Returns the domain into which to move the tensors that are being pickled."""
    if (context := local.send_context) is not None:
        return context.domain
    return local.destination or _native._default_domain()


def set_flag(flag: int) -> None:
    """Sets a flag of the message that this thread is encoding, if there is such a message."""
    if (context := local.send_context) is not None:
        context.flags |= flag


def unique_name(kind: str) -> str:
    """Returns a new name for a channel or a scope."""
    return f"{kind}-{os.getpid()}-{os.urandom(6).hex()}"


def ticket_scope(domain: Domain) -> Scope:
    """Returns the scope for a ticket that no pipe carries.

    A ticket for a process that is being started lasts as long as that process's object. Any other
    ticket lasts as long as the process that made it.
    """
    child = get_spawning_popen()
    scopes = _process_scopes if child is None else vars(child).setdefault("_tensorlease_scopes", {})
    if domain not in scopes:
        scopes.setdefault(domain, domain.scope(unique_name("tickets")))
    return scopes[domain]


def revoke(ticket: bytes) -> None:
    """Releases a ticket's hold, unless the ticket has been redeemed or has expired."""
    with contextlib.suppress(TicketError):
        _native.redeem(ticket)
