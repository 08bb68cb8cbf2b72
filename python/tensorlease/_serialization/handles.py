# SPDX-License-Identifier: Apache-2.0
"""The reducers of the native classes, which go to another process by reference.

A domain, a channel or a scope goes as its name. A tensor outside a message goes as a ticket.
"""

from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller

from tensorlease import _native
from tensorlease._errors import DomainError
from tensorlease._native import Cache, Catalog, Domain, Queue, Scope, Tensor, Topic
from tensorlease._serialization import cross_domain, transport
from tensorlease._serialization.transport import Reduction


def _keep_for_child(handle: object) -> None:
    """If a process is being started, keeps `handle` alive as long as that process's object."""
    if (child := get_spawning_popen()) is not None:
        vars(child).setdefault("_tensorlease_handles", []).append(handle)


def _reduce_domain(domain: Domain) -> Reduction:
    # The program may close its own object before the child has joined.
    domain = domain._duplicate()
    # A forked child admits newcomers only after it has opened the domain. It may be the only member
    # left when the receiver unpickles this.
    Domain(domain.name)
    _keep_for_child(domain)
    # Every other handle, and every ticket, is pickled together with its domain.
    transport.set_flag(transport.HAS_HOST_HANDLE)
    return _join_domain, (domain.name, domain._is_default())


def _join_domain(name: str, is_default: bool) -> Domain:
    domain = Domain.join(name)
    if is_default:
        domain._adopt_as_default()
    return domain


def _reduce_channel(channel: Queue | Topic | Cache) -> Reduction:
    _keep_for_child(channel)
    return _find_channel, (channel.domain, type(channel).__name__.lower(), channel.name)


def _find_channel(domain: Domain, kind: str, name: str) -> Queue | Topic | Cache:
    found: Queue | Topic | Cache | None = getattr(domain, f"find_{kind}")(name)
    if found is None:
        raise DomainError(f"{kind} {name!r} ended before it reached this process")
    return found


def _reduce_catalog(catalog: Catalog) -> Reduction:
    return methodcaller("catalog"), (catalog.domain,)


def _reduce_scope(scope: Scope) -> Reduction:
    _keep_for_child(scope)
    return methodcaller("scope", scope.name), (scope.domain,)


def _reduce_tensor(tensor: Tensor) -> Reduction:
    domain, context = tensor.domain, transport.local.send_context
    if context is None or get_spawning_popen() is not None:
        ticket = domain.ticket(tensor, transport.ticket_scope(domain))
    elif domain != context.domain:
        return cross_domain.reduce_tensor(tensor, context)
    else:
        ticket = context.issue_ticket(tensor, context.scope or transport.ticket_scope(domain))
    return _redeem, (domain, ticket, tensor.read_only)


def _redeem(_domain: Domain, ticket: bytes, read_only: bool) -> Tensor:
    tensor = _native.redeem(ticket)
    return _native._read_only(tensor) if read_only else tensor


class ByReference:
    """Makes any pickler send a tensor as `multiprocessing`'s does. It unpickles as the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Reduction:
        return _reduce_tensor(self._tensor)


def register_reducers() -> None:
    """Makes the handles picklable. Only the pickler of `multiprocessing` may issue tickets."""
    Domain.__reduce__ = _reduce_domain  # type: ignore[method-assign,assignment]
    Queue.__reduce__ = Topic.__reduce__ = _reduce_channel  # type: ignore[method-assign,assignment]
    Cache.__reduce__ = _reduce_channel  # type: ignore[method-assign,assignment]
    Catalog.__reduce__ = _reduce_catalog  # type: ignore[method-assign,assignment]
    Scope.__reduce__ = _reduce_scope  # type: ignore[method-assign,assignment]
    ForkingPickler.register(Tensor, _reduce_tensor)
