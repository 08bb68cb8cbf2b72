# SPDX-License-Identifier: Apache-2.0
"""The calls that send or take something, written so that they either raise or have their effect.

Python runs signal handlers as soon as a call of native code returns. A handler that raised there
would discard a message that was just taken, or make a send look as if it had failed. Python runs no
handler after a subscript, or after a function written in Python returns. So each of these calls is
a Python function that reaches its native half by a subscript, and the next handler runs once the
caller has the result.

Importing this module adds the methods to the native classes. _native.pyi has their docstrings.
"""

from collections.abc import Callable
from typing import Any

from tensorlease import _native
from tensorlease._native import (
    Cache,
    Catalog,
    Domain,
    Queue,
    Scope,
    Subscription,
    Task,
    Tensor,
    Topic,
    _call,
)


def _method_of(owner: type, name: str | None = None) -> Callable[[Callable[..., Any]], None]:
    def add(method: Callable[..., Any]) -> None:
        method.__name__ = name or method.__name__
        method.__qualname__ = f"{owner.__name__}.{method.__name__}"
        method.__doc__ = _native._docstring(method.__qualname__)
        setattr(owner, method.__name__, method)

    return add


for _sink in Queue, Topic:

    @_method_of(_sink)
    def put(self: Any, obj: object, block: bool = True, timeout: float | None = None) -> None:
        _call[type(self)._put, self, obj, block, timeout]

    @_method_of(_sink)
    def put_nowait(self: Any, obj: object) -> None:
        _call[type(self)._put, self, obj, False, None]


for _source in Queue, Subscription:

    @_method_of(_source)
    def get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        return _call[type(self)._get, self, block, timeout]

    @_method_of(_source)
    def get_nowait(self: Any) -> Any:
        return _call[type(self)._get, self, False, None]

    @_method_of(_source)
    def get_many(self: Any, limit: int, block: bool = True, timeout: float | None = None) -> Any:
        return _call[type(self)._get_many, self, limit, block, timeout]


@_method_of(Queue)
def take(self: Queue, timeout: float | None = None) -> Task:
    return _call[_native._take, self, timeout]  # type: ignore[no-any-return]


@_method_of(Catalog)
def publish(self: Catalog, name: Any, obj: object) -> int:
    return _call[Catalog._publish, self, name, obj]  # type: ignore[no-any-return]


@_method_of(Catalog)
def remove(self: Catalog, name: Any) -> bool:
    return _call[Catalog._remove, self, name]  # type: ignore[no-any-return]


@_method_of(Cache, "put")
def _put_in_cache(self: Cache, key: Any, value: object) -> bool:
    return _call[Cache._put, self, key, value]  # type: ignore[no-any-return]


@_method_of(Cache, "remove")
def _remove_from_cache(self: Cache, key: Any) -> bool:
    return _call[Cache._remove, self, key]  # type: ignore[no-any-return]


@_method_of(Domain)
def ticket(self: Domain, array: object, scope: Scope | None = None) -> bytes:
    return _call[Domain._ticket, self, array, scope]  # type: ignore[no-any-return]


def redeem(ticket: bytes, timeout: float | None = 10.0) -> Tensor:
    """Returns the tensor that a ticket from `Domain.ticket` holds. A ticket is redeemed only once.

    Any process of the same user may call this. If the process is not in the ticket's domain, it
    joins, and waits up to `timeout` seconds for a member to answer. Raises `TicketError` if the
    ticket is damaged, redeemed or revoked, or if its domain has ended.
    """
    return _call[_native.redeem, ticket, timeout]  # type: ignore[no-any-return]
