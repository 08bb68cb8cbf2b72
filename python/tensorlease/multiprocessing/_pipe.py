# SPDX-License-Identifier: Apache-2.0
"""The standard pipe, whose tensors travel as tickets that last while either end is open."""

import os
from multiprocessing import connection, reduction
from typing import Any

from tensorlease import _native
from tensorlease._native import Scope
from tensorlease._serialization import transport
from tensorlease.multiprocessing._handle import ChannelHandle


class Connection(ChannelHandle, connection.Connection):
    """One end of a `Pipe`. It has the methods of `multiprocessing.connection.Connection`."""

    def __init__(self, handle: int, readable: bool, writable: bool, scope: Scope) -> None:
        super().__init__(handle, readable, writable)
        self._channel = scope

    def send(self, obj: object) -> None:
        """Sends an object, sharing its tensors in place. Raises `OSError` if this end is closed."""
        if (scope := self._channel) is None:
            raise OSError("handle is closed")
        transport.SendContext(scope.domain, scope.name, scope).run(super().send, obj)

    def close(self) -> None:
        """Closes this end. Unread tensors are freed when both ends are closed in all processes."""
        connection.Connection.close(self)
        super().close()

    _finalize = close


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:  # noqa: N802
    """Returns the two ends of a new pipe, as `multiprocessing.Pipe` does.

    A tensor that is sent is shared in place, and is delivered even if its sender exits first. The
    rest of a message goes through an ordinary pipe, which breaks if a writer is killed in the
    middle of a large message.

    Args:
        duplex: If it is False, the first end can only receive and the second can only send.
    """
    scope = _native._default_domain().scope(transport.unique_name("pipe"))
    ends = []
    for standard in connection.Pipe(duplex):
        with standard:
            handle = os.dup(standard.fileno())
            ends.append(Connection(handle, standard.readable, standard.writable, scope))
    return ends[0], ends[1]


def _reduce(end: Connection) -> Any:
    handle = reduction.DupFd(end.fileno())
    # A descriptor can be fetched only once.
    return transport.rebuilding_once((_rebuild, (handle, end.readable, end.writable, end._channel)))


def _rebuild(handle: Any, readable: bool, writable: bool, scope: Scope) -> Connection:
    return Connection(handle.detach(), readable, writable, scope)


reduction.register(Connection, _reduce)
