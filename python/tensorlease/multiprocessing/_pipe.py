# SPDX-License-Identifier: Apache-2.0
"""The standard pipe, whose tensors travel as tickets that last as long as one of its ends."""

import os
import sys
from collections.abc import Callable
from multiprocessing import connection, reduction
from typing import Any

from tensorlease import _native, _threads
from tensorlease._native import Scope
from tensorlease._serialization import cross_domain, transport


class Connection(connection.Connection):
    _scope: Scope | None = None

    def __init__(self, handle: int, readable: bool, writable: bool, scope: Scope) -> None:
        super().__init__(handle, readable, writable)
        self._scope = scope

    def send(self, obj: object) -> None:
        if (scope := self._scope) is None:
            raise OSError("handle is closed")
        transport.SendContext(scope.domain, scope.name, scope).run(super().send, obj)

    def close(self) -> None:
        super().close()
        if self._scope is not None:
            domain, name = self._scope.domain, self._scope.name
            self._scope = None
            cross_domain.channel_dropped(domain, name)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:  # noqa: N802
    """Two connected ends. Unless `duplex`, the first only receives and the second only sends."""
    scope = _native._default_domain().scope(transport.unique_name("pipe"))
    ends = []
    for standard in connection.Pipe(duplex):
        with standard:
            handle = os.dup(standard.fileno())
            ends.append(Connection(handle, standard.readable, standard.writable, scope))
    return ends[0], ends[1]


def _reduce(end: Connection) -> Any:
    handle = reduction.DupFd(end.fileno())
    return _rebuild, (os.urandom(12), handle, end.readable, end.writable, end._scope)


def _rebuild(key: bytes, handle: Any, readable: bool, writable: bool, scope: Scope) -> Connection:
    ends: dict[bytes, Connection] = transport.decode_cache(None, key)

    def fetch() -> None:
        if key not in ends:
            ends[key] = Connection(handle.detach(), readable, writable, scope)

    if transport.local.cache_keys is None:
        fetch()
    else:
        _threads.finish(fetch)
    return ends[key]


reduction.register(Connection, _reduce)
