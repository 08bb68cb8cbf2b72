# SPDX-License-Identifier: Apache-2.0
"""How a request for a worker and its answers travel between the program and the worker server.

Each request has a socket pair of its own. The program writes the whole request to it, and then
passes the other end through the control socket. A signal handler or another thread therefore cannot
leave half a request. The server answers with the worker's pid, and later with its exit code. If it
refuses, it answers with 0 and then the reason.
"""

import ctypes
import dataclasses
import os
import pickle
import socket
from collections.abc import Sequence

# Linux passes at most 253 descriptors in a message.
_FDS_PER_MESSAGE = 250
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
REFUSED = 0
MAX_REASON_BYTES = 4096

Import = tuple[str, tuple[str, ...]]
"""A module's name, and the names that a `from` statement takes from it."""

passed_fds: list[int] = []
"""In a worker, these are the descriptors that its pickled arguments refer to."""


class PassedFd:
    """Stands for a descriptor in a worker's pickle, as `multiprocessing.reduction.DupFd` does."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return passed_fds[self._index]


@dataclasses.dataclass
class Plan:
    """The server imports `imports` from `path`, unless a worker would import them differently."""

    path: list[str]
    imports: list[Import]
    own_packages: list[str]
    """The server must have imported no package with one of these names."""
    variables: dict[str, str | None]
    """The server must have started with these environment variables."""


@dataclasses.dataclass
class Request:
    """What the server imports first, and the descriptors for the worker."""

    plan: Plan
    pickles: int
    """A file with the two pickles that `multiprocessing` would write to a new process's pipe."""
    parent_sentinel: int
    streams: Sequence[int]
    """The three standard streams, or none if the worker gets those that the server started with."""
    others: Sequence[int]

    def fds(self) -> list[int]:
        return [self.pickles, self.parent_sentinel, *self.streams, *self.others]


def file_with(*parts: bytes | memoryview) -> int:
    """Returns a file in memory. Unlike a pipe, it never makes its writer wait for its reader."""
    # Conda's builds of Python lack `os.memfd_create`.
    if (fd := _libc.memfd_create(b"tensorlease-worker", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(fd, "wb") as file:
        file.writelines(parts)
        file.seek(0)
        return os.dup(file.fileno())


def send(control: socket.socket, request: Request) -> socket.socket:
    """Returns the socket on which the answers arrive."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, ours:
        # `socket.setdefaulttimeout` would make the sockets non-blocking.
        ours.setblocking(True)
        header = file_with(pickle.dumps((request.plan, len(request.streams))))
        try:
            fds = [header, *request.fds()]
            for start in range(0, len(fds), _FDS_PER_MESSAGE):
                socket.send_fds(ours, [b"."], fds[start : start + _FDS_PER_MESSAGE])
        finally:
            os.close(header)
        ours.shutdown(socket.SHUT_WR)
        socket.send_fds(control, [b"."], [theirs.fileno()])
        answers = ours.dup()
    answers.setblocking(True)
    return answers


def receive(control: socket.socket) -> tuple[socket.socket, Request] | None:
    """Returns the socket for the answers and the request, or None if the program has ended."""
    if not (fds := socket.recv_fds(control, 1, 1)[1]):
        return None
    answers, fds = socket.socket(fileno=fds[0]), []
    while more := socket.recv_fds(answers, 1, _FDS_PER_MESSAGE)[1]:
        fds += more
    with open(fds[0], "rb") as header:
        plan, count = pickle.load(header)
    return answers, Request(plan, fds[1], fds[2], fds[3 : 3 + count], fds[3 + count :])
