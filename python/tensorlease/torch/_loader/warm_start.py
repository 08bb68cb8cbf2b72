# SPDX-License-Identifier: Apache-2.0
"""Starts the workers of spawn and forkserver through a worker server, which has imported torch.

A process has one current server for each start method. An older one ends with its last worker.
"""

import contextlib
import io
import os
import pickle
import signal
import socket
from collections.abc import Callable
from multiprocessing import context, forkserver, popen_forkserver, reduction, spawn, util
from multiprocessing import resource_tracker as tracker
from typing import Any

from tensorlease import _fallbacks
from tensorlease._signals import is_interrupted
from tensorlease._torch.worker_server import requests, server
from tensorlease._torch.worker_server.requests import Import, Plan, Request
from tensorlease.torch._loader import early_environment, inheritance, parent_death, preloads

# Another library's process class, such as loky's, has a start-up of its own.
_STANDARD_CLASSES = context.Process, context.SpawnProcess, context.ForkServerProcess
_SHARED_PREPARATION = ("sys_path", "sys_argv", "dir", "start_method")
_LEFT_TO_WORKERS = {1: "the libraries that workers import", 2: "the import of torch in workers"}

_servers: dict[str, "_Server"] = {}
# At level 1 a server imports only torch, and at level 2 nothing.
_level = 0
os.register_at_fork(after_in_child=_servers.clear)


def prepare(process: Any, method: str) -> None:
    """Makes `process.start` use a worker server, if the process is of a standard class."""
    if type(process) in _STANDARD_CLASSES and method in ("spawn", "forkserver"):
        process._Popen = lambda process: _launch(process, method)


def _launch(process: Any, method: str) -> Any:
    del process._Popen
    try:
        return _Popen(process, method)
    except _ServerFailedError as error:
        _fallbacks.leave_to_torch("the start of some workers", str(error))
    return process._Popen(process)


def _preload_less(level: int, reason: str) -> None:
    global _level
    _level = max(_level, level)
    _fallbacks.leave_to_torch(_LEFT_TO_WORKERS[level], reason)


def _plan(
    level: int, path: list[str], imports: list[Import], changes: list[early_environment.Change]
) -> Plan:
    """Returns what a server of that level may import."""
    if level == 2:
        return Plan(path, [], [], {})
    names = [each.variable for each in changes if level == 0 or not each.follows_torch]
    variables = {name: os.getenv(name) for name in names if name is not None}
    return Plan(path, preloads.TORCH if level else imports, preloads.own_packages(), variables)


class _ServerFailedError(Exception):
    """No server could start the worker, which has not begun to run."""


def _stop_server(sockets: list[socket.socket], child: int | None) -> None:
    for each in sockets:
        each.close()
    if child is not None:
        with contextlib.suppress(ChildProcessError):
            # A process that native code has forked may have kept the sockets open.
            if os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


class _Server:
    """A worker server, which runs for as long as this object and this process exist."""

    def __init__(self, method: str, preparation: dict[str, Any], inherited: object) -> None:
        self.inherited = inherited
        self.control, control = parent_death.open_sockets()
        self.control.setblocking(True)
        lifeline, their_lifeline = parent_death.open_sockets()
        with control, their_lifeline, contextlib.ExitStack() as undo:
            sockets = [undo.enter_context(each) for each in (self.control, lifeline)]
            fds = [control.fileno(), their_lifeline.fileno()]
            pickles = pickle.dumps({key: preparation[key] for key in _SHARED_PREPARATION})
            pickles += pickle.dumps(server.Server(fds if method == "spawn" else None))
            pid = (_spawn if method == "spawn" else _fork_from_standard_server)(pickles, fds)
            parent_death.kill_on_close(their_lifeline, pid)
            # At exit, this runs after `multiprocessing` has joined the workers.
            arguments = sockets, pid if method == "spawn" else None
            util.Finalize(self, _stop_server, arguments, exitpriority=-1)
            undo.pop_all()


def _spawn(pickles: bytes, fds: list[int]) -> int:
    file, tracker_fd = requests.file_with(pickles), tracker.getfd()
    try:
        command = spawn.get_command_line(tracker_fd=tracker_fd, pipe_handle=file)
        return util.spawnv_passfds(spawn.get_executable(), command, [*fds, file, tracker_fd or 0])  # type: ignore[arg-type]
    finally:
        os.close(file)


def _fork_from_standard_server(pickles: bytes, fds: list[int]) -> int:
    status, pipe = forkserver.connect_to_new_process(fds)
    with open(status, "rb"), open(pipe, "wb") as file:
        file.write(pickles)
        file.flush()
        return int(forkserver.read_signed(status))


class _Popen(popen_forkserver.Popen):
    """A worker. Like the standard fork server, ours reports the exit on a descriptor."""

    DupFd = requests.PassedFd  # type: ignore[assignment]

    def __init__(self, process: Any, method: str) -> None:
        self._method = method
        self._server: _Server | None = None
        self._passed: list[int] = []
        super().__init__(process)

    def duplicate_for_child(self, fd: int) -> int:
        self._passed.append(fd)
        return len(self._passed) - 1

    def _launch(self, process: Any) -> None:
        preparation, pickles = spawn.get_preparation_data(process.name), io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(preparation, pickles)
            reduction.dump(process, pickles)
        finally:
            context.set_spawning_popen(None)
        # The standard library never imports the `__main__` of a package again.
        main = preparation.get("init_main_from_name", preparation.get("init_main_from_path"))
        imports_main = main is not None and main.rpartition(".")[2] != "__main__"
        found = preloads.find(process._args, imports_main=imports_main)
        changes = early_environment.find_changes(found.importers)
        for change in changes:
            if not change.is_in_effect():
                _preload_less(1 if change.follows_torch else 2, change.describe())
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, file := requests.file_with(pickles.getbuffer()))
                sentinel, sign_of_life = os.pipe()
                stack.callback(os.close, sentinel)
                fds = [sign_of_life]
                self.finalizer = util.Finalize(self, _close_all, (fds,))
                streams = server.STREAMS if self._method == "spawn" else ()

                def request_at(level: int) -> Request:
                    plan = _plan(level, preparation["sys_path"], found.imports, changes)
                    return Request(plan, file, sentinel, streams, self._passed)

                self.sentinel = self._start(request_at, preparation)
                fds.append(self.sentinel)
            except (OSError, EOFError) as error:
                if is_interrupted():
                    raise
                _servers.pop(self._method, None)
                raise _ServerFailedError(f"the worker server failed with {error!r}") from None

    def _start(self, request_at: Callable[[int], Request], preparation: dict[str, Any]) -> int:
        """Sets `pid`, and returns the descriptor on which the exit code will arrive."""
        while True:
            inherited = (level := _level), inheritance.describe(self._method)
            self._server = _servers.get(self._method)
            is_new = self._server is None or self._server.inherited != inherited
            if self._server is None or is_new:
                self._server = _servers[self._method] = _Server(
                    self._method, preparation, inherited
                )
            try:
                with requests.send(self._server.control, request_at(level)) as answers:
                    self.pid = forkserver.read_signed(answers.fileno())
                    if self.pid != requests.REFUSED:
                        return answers.detach()
                    reason = answers.recv(requests.MAX_REASON_BYTES).decode(errors="replace")
                _preload_less(min(level + 1, 2), reason)
            except (OSError, EOFError):
                # An idle server may have been killed, and a new one then takes its place.
                if is_new or is_interrupted():
                    raise
            _servers.pop(self._method, None)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if (code := super().poll(flag)) is not None:
            self._server = None
        return code


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
