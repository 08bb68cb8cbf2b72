# SPDX-License-Identifier: Apache-2.0
"""The calls that send or take something, made so that they either raise or have their effect.

Python runs signal handlers as soon as a call of native code returns. One that raised there would
discard a message that was just taken, or make a send look as if it had failed. Python runs none
after a subscript, or after a function written in Python returns. So each of these reaches its
native half by a subscript, and the next handler runs once the caller has the result.
"""

from typing import Any

from tensorlease import _native
from tensorlease._native import Catalog, Domain, Queue, Scope, Subscription, Tensor, Topic, _call


def put(self: Queue | Topic, obj: object, block: bool = True, timeout: float | None = None) -> None:
    _call[type(self)._put, self, obj, block, timeout]


def put_nowait(self: Queue | Topic, obj: object) -> None:
    _call[type(self)._put, self, obj, False, None]


def get(self: Queue | Subscription, block: bool = True, timeout: float | None = None) -> Any:
    return _call[type(self)._get, self, block, timeout]


def get_nowait(self: Queue | Subscription) -> Any:
    return _call[type(self)._get, self, False, None]


def publish(self: Catalog, name: Any, obj: object) -> Any:
    return _call[Catalog._publish, self, name, obj]


def remove(self: Catalog, name: Any) -> Any:
    return _call[Catalog._remove, self, name]


def ticket(self: Domain, array: object, scope: Scope | None = None) -> Any:
    return _call[Domain._ticket, self, array, scope]


def redeem(ticket: bytes, timeout: float | None = 10.0) -> Tensor:
    """Turns a ticket into its tensor, once, joining its domain if need be."""
    tensor: Tensor = _call[_native.redeem, ticket, timeout]
    return tensor


for _kind, _methods in (
    (Queue, (put, put_nowait, get, get_nowait)),
    (Topic, (put, put_nowait)),
    (Subscription, (get, get_nowait)),
    (Catalog, (publish, remove)),
    (Domain, (ticket,)),
):
    for _method in _methods:
        setattr(_kind, _method.__name__, _method)
