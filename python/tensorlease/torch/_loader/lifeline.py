# SPDX-License-Identifier: Apache-2.0
"""Has the kernel kill a worker when the process that started it ends.

The two share a socket pair that carries no data, and the worker's end raises SIGKILL when the other
closes. Unlike a watching thread, this needs no GIL. Unlike PR_SET_PDEATHSIG, it works through a
fork server, and does not fire when only the thread that started the worker ends.
"""

import fcntl
import os
import select
import signal
import socket
import weakref

_parent_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_parent_ends() -> None:
    for end in list(_parent_ends):
        end.close()


os.register_at_fork(after_in_child=_close_parent_ends)


def make() -> tuple[socket.socket, socket.socket]:
    """The parent's end, which no forked child keeps, and the worker's."""
    parent_end, worker_end = socket.socketpair()
    _parent_ends.add(parent_end)
    return parent_end, worker_end


def tie(worker_end: socket.socket, pid: int) -> None:
    """Makes `pid` die with the parent. The parent and the worker may both call this."""
    fcntl.fcntl(worker_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(worker_end, fcntl.F_SETOWN, pid)
    fcntl.fcntl(worker_end, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(worker_end, select.POLLHUP)
    if closed.poll(0):
        os.kill(pid, signal.SIGKILL)
