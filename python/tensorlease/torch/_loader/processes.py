# SPDX-License-Identifier: Apache-2.0
"""Starts, watches and ends the processes of workers, and hides them from a forked child."""

import contextlib
import multiprocessing.process
import os
import signal
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from tensorlease import _signals, _timeouts
from tensorlease._torch import reducers
from tensorlease.torch._loader import warm_start

# Each worker gets this long to finish its batch and exit, as in torch.
_SECONDS_TO_EXIT = 5.0
# This attribute marks the process of a worker.
_MARK = "_tensorlease_is_worker"

# How many times each ancestor had forked when it made this line of processes, and then this one.
_fork_counts = [0]


def _count_fork() -> None:
    _fork_counts[-1] += 1


def _enter_child() -> None:
    _fork_counts.append(0)
    # At its exit, a child of `os.fork` would terminate each daemon that `multiprocessing` lists.
    children = multiprocessing.process._children  # type: ignore[attr-defined]
    children.difference_update([child for child in children if hasattr(child, _MARK)])


os.register_at_fork(before=_count_fork, after_in_child=_enter_child)


def fork_path() -> list[int]:
    """Returns numbers that differ between forked relatives, and are the same in each run."""
    return _fork_counts[:-1]


def start(process: BaseProcess, method: str) -> None:
    vars(process)[_MARK] = True
    if method == "fork":
        process.start()
    else:
        warm_start.prepare(process, method)
        reducers.start_sharing(process)


@contextlib.contextmanager
def allowing_children() -> Iterator[None]:
    """Lets a daemon process start workers. They cannot be orphaned, as the kernel kills them."""
    current = multiprocessing.current_process()
    was_daemon = current.daemon
    try:
        current.daemon = False
        yield
    finally:
        current.daemon = was_daemon


def running_workers() -> list[BaseProcess]:
    """Returns the processes of all the workers that this process has started."""
    return [child for child in multiprocessing.active_children() if hasattr(child, _MARK)]


def is_alive(process: Any) -> bool:
    # The program may have closed one of the processes in its iterator's `_workers`.
    if process._popen is None or not process.is_alive():
        return False
    # If a signal handler raises just after multiprocessing has waited for a dead child,
    # multiprocessing reports that child as alive for ever.
    if process._popen.method != "forkserver":
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True


def exit_code(process: Any) -> int | None:
    return None if process._popen is None else process.exitcode


def send_signal(processes: Sequence[Any], number: int) -> None:
    for process in filter(is_alive, processes):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def _wait(processes: Sequence[BaseProcess]) -> None:
    waits = _timeouts.slices(_SECONDS_TO_EXIT)
    for process in processes:
        while is_alive(process) and (seconds := next(waits, None)) is not None:
            process.join(seconds)


def wait_or_kill(processes: Sequence[BaseProcess]) -> None:
    """Waits for processes that have been sent SIGTERM, and kills those that stay."""
    _wait(processes)
    send_signal(processes, signal.SIGKILL)
    _wait(processes)


def join(processes: Sequence[BaseProcess]) -> None:
    """Waits for each process in turn, as torch does, and then ends those that are left."""
    for process in processes:
        _wait([process])
    if slow := [*filter(is_alive, processes)]:
        send_signal(slow, signal.SIGTERM)
        wait_or_kill(slow)


def describe_exit(worker_id: int, pid: int, code: int | None) -> str:
    """Says how a worker died. Torch has two wordings for a death, and programs match either."""
    summary = f"DataLoader worker (pid(s) {pid}) exited unexpectedly"
    if code is None:
        return f"{summary}. It was worker {worker_id}"
    who = f"{summary}: DataLoader worker (pid {pid})"
    if code >= 0:
        return f"{who} exited unexpectedly with exit code {code}. It was worker {worker_id}"
    name = _signals.name_of(-code)
    hint = ", which is what a lack of memory looks like" if -code == signal.SIGKILL else ""
    cause = f"is killed by signal: {signal.strsignal(-code)}"
    return f"{who} {cause}. Worker {worker_id} was killed by {name}{hint}"
