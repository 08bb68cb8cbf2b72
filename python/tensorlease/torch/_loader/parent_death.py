# SPDX-License-Identifier: Apache-2.0
"""Has the kernel kill a worker when the process that started the worker ends.

The parent and the worker share a socket pair that carries no data. The worker's socket raises
SIGKILL when the parent's socket closes. Unlike a watching thread, this needs no GIL. Unlike
PR_SET_PDEATHSIG, it works through a fork server, and it does not fire when only the thread that
started the worker ends.
"""

import fcntl
import os
import select
import signal
import socket

# The garbage collector must not close a socket before its loader has let the worker exit.
_parent_sockets: set[socket.socket] = set()


def _close_parent_sockets() -> None:
    for parent_socket in list(_parent_sockets):
        parent_socket.close()


os.register_at_fork(after_in_child=_close_parent_sockets)


def open_sockets() -> tuple[socket.socket, socket.socket]:
    """Returns the parent's socket, which no forked child keeps, and the worker's socket."""
    parent_socket, worker_socket = socket.socketpair()
    closed = [each for each in _parent_sockets.copy() if each.fileno() < 0]
    _parent_sockets.difference_update(closed)
    _parent_sockets.add(parent_socket)
    return parent_socket, worker_socket


def kill_on_close(worker_socket: socket.socket, pid: int) -> None:
    """Has `pid` killed when the parent's socket closes. Both processes may call this function."""
    fcntl.fcntl(worker_socket, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(worker_socket, fcntl.F_SETOWN, pid)
    fcntl.fcntl(worker_socket, fcntl.F_SETFL, os.O_ASYNC)
    # The parent may have ended before the signal was set up.
    closed = select.poll()
    closed.register(worker_socket, select.POLLHUP)
    if closed.poll(0):
        os.kill(pid, signal.SIGKILL)
