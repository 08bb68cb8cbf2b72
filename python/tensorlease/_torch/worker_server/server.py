# SPDX-License-Identifier: Apache-2.0
"""The worker server's loop, and what it undoes in each worker that it forks."""

import contextlib
import fcntl
import gc
import os
import select
import signal
import socket
import sys
from multiprocessing import forkserver

from tensorlease._torch import compat
from tensorlease._torch.worker_server import preloading, requests, spawned_exit
from tensorlease._torch.worker_server.requests import Request

STREAMS = (0, 1, 2)
_SIGNALS = signal.valid_signals()

is_warm_worker = False
"""Whether this process has been forked by a worker server."""


def _answer(answers: socket.socket, number: int) -> bool:
    """Returns False if the program has given the request up."""
    try:
        answers.send(forkserver.SIGNED_STRUCT.pack(number), socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


class Server:
    """`multiprocessing` unpickles this object in a new process, and takes it for a `Process`.

    `fds` are the control socket and the socket whose closing kills the server. They are None under
    forkserver, which gives them other numbers.
    """

    def __init__(self, fds: list[int] | None) -> None:
        self._is_spawned, self._fds = fds is not None, fds or []
        self._program_pid = os.getpid()
        self._children: dict[int, socket.socket] = {}

    def _bootstrap(self, parent_sentinel: int) -> int:
        """Serves requests. Only a worker returns, to the standard library, with its exit code."""
        global is_warm_worker
        os.close(parent_sentinel)
        self._enter()
        preloader = preloading.Preloader()
        request = self._serve(preloader)
        is_warm_worker = True
        self._leave(request)
        preloader.reseed()
        preloaded = set(sys.modules)
        try:
            code: int = compat.run_pickled_process(request.pickles, request.parent_sentinel)
        except BaseException:
            # Extension modules report frozen objects as leaks when the interpreter ends.
            gc.unfreeze()
            raise
        if self._is_spawned:
            spawned_exit.exit_quickly(code, preloaded)
        return code

    def _enter(self) -> None:
        # A signal for the whole process group is for the program and its workers to handle.
        self._mask = signal.pthread_sigmask(signal.SIG_SETMASK, _SIGNALS)
        control, *self._fds = self._fds or forkserver.get_inherited_fds() or []
        self._control = socket.socket(fileno=control)
        # A request raises SIGIO, so that the server has only signals to wait for.
        fcntl.fcntl(control, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(control, fcntl.F_SETFL, os.O_ASYNC)
        self._sigchld_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # The program has shown what the imports print, and may wait for the end of a stream.
        spawned_exit.flush_streams()
        while (null := os.open(os.devnull, os.O_RDWR)) in STREAMS:
            pass  # That stream was closed.
        self._streams = [] if self._is_spawned else [*map(os.dup, STREAMS)]
        for fd in STREAMS:
            os.dup2(null, fd)
        if not self._is_spawned:
            # The standard fork server can stop once no process has this descriptor.
            os.dup2(null, compat.fork_server._forkserver_alive_fd)
        os.close(null)

    def _serve(self, preloader: preloading.Preloader) -> Request:
        """Returns in each new worker."""
        control = select.poll()
        control.register(self._control, select.POLLIN)
        while True:
            if not control.poll(0):
                self._handle(signal.sigwaitinfo(_SIGNALS))
                continue
            if (received := requests.receive(self._control)) is None:
                os._exit(0)
            answers, request = received
            if preloader.load(request.plan) and self._is_spawned:
                spawned_exit.skip_teardown_of_libraries()
            if preloader.problem is not None:
                reason = preloader.problem.encode(errors="replace")[: requests.MAX_REASON_BYTES]
                with answers, contextlib.suppress(OSError):
                    _answer(answers, requests.REFUSED)
                    answers.send(reason, socket.MSG_NOSIGNAL)
            elif self._fork(answers) == 0:
                return request
            for fd in request.fds():
                os.close(fd)

    def _fork(self, answers: socket.socket) -> int:
        spawned_exit.flush_streams()
        try:
            pid = preloading.fork()
        except OSError:
            # The program then starts the worker by itself, and raises the error if it remains.
            answers.close()
            return -1
        self._children[pid] = answers
        if pid != 0 and not _answer(answers, pid):
            os.kill(pid, signal.SIGKILL)
        return pid

    def _handle(self, received: signal.struct_siginfo) -> None:
        """Reports the workers that have ended, and passes on what a worker sends to its parent."""
        # The parent of a stock worker is the program under spawn. A positive code is the kernel's.
        if self._is_spawned and received.si_code <= 0 and received.si_pid in self._children:
            os.kill(self._program_pid, received.si_signo)
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with self._children.pop(pid) as answers:
                    _answer(answers, os.waitstatus_to_exitcode(status))

    def _leave(self, request: Request) -> None:
        """Undoes `_enter` in a worker."""
        signal.signal(signal.SIGCHLD, self._sigchld_handler or signal.SIG_DFL)
        for each in self._control, *self._children.values():
            each.close()
        streams = request.streams or self._streams
        for fd, stream in zip(streams, STREAMS, strict=True):
            os.dup2(fd, stream)
        for fd in *self._fds, *streams:
            os.close(fd)
        os.set_inheritable(request.parent_sentinel, False)
        requests.passed_fds[:] = request.others
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
