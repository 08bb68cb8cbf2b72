# SPDX-License-Identifier: Apache-2.0
"""Describes what a new process would inherit, to tell whether a worker server is out of date."""

import ctypes
import errno
import itertools
import os
import stat
from multiprocessing import forkserver, resource_tracker, spawn
from pathlib import Path
from typing import Any

from tensorlease._torch import compat
from tensorlease._torch.worker_server.server import STREAMS

_THREAD = Path("/proc/thread-self")
_INHERITED_STATUS = tuple(
    b"Umask Uid Gid Groups SigBlk SigIgn Cap NoNewPrivs Seccomp Cpus_allowed Mems_allowed".split()
)


def describe(method: str) -> tuple[object, ...]:
    """Returns a value that changes if a process that `method` starts would begin differently.

    It leaves out what `multiprocessing` sets in each new process, such as its working directory.
    """
    tracker = os.fstat(resource_tracker.getfd() or -1).st_ino
    if method == "forkserver":
        # All else comes from the standard fork server, as it was when it started.
        forkserver.ensure_running()
        return tracker, compat.fork_server._forkserver_pid
    if not all(map(os.get_inheritable, STREAMS)):
        raise OSError(errno.EBADF, "a standard stream is closed")
    status = (_THREAD / "status").read_bytes().splitlines()
    return (
        tracker,
        spawn.get_command_line(),
        _environment(),
        # A worker gets the current streams, but Python has chosen their buffering by their kind.
        [(stat.S_IFMT(os.fstat(fd).st_mode), os.isatty(fd)) for fd in STREAMS],
        [line for line in status if line.startswith(_INHERITED_STATUS)],
        [(_THREAD / name).read_bytes() for name in ("limits", "cgroup", "oom_score_adj")],
        (os.getpgrp(), os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
    )


def _environment() -> set[bytes]:
    """Unlike `os.environ`, this has the changes that `os.putenv` and native code have made."""
    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
    return set(itertools.takewhile(lambda entry: entry is not None, entries)) if entries else set()
