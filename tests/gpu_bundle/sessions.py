# SPDX-License-Identifier: Apache-2.0
"""Runs a command in a session of its own, so that all its processes can be inspected and ended."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path


def _read(path):
    try:
        return path.read_text(errors="replace").replace("\0", " ").strip()
    except OSError:
        return "?"


class Session:
    def __init__(self, command, log, folder, environment):
        self._log = log
        self._started = time.monotonic()
        with log.open("ab") as output:
            self._leader = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def seconds(self):
        return time.monotonic() - self._started

    def status(self):
        """Returns the command's exit status, or None while it runs."""
        return self._leader.poll()

    def _members(self):
        for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self._leader.pid:
                    yield pid

    def dump_stacks(self):
        """Logs where each thread waits. A Python process adds its tracebacks: see sitecustomize."""
        with self._log.open("a", buffering=1) as log:
            for pid in list(self._members()):
                process = Path(f"/proc/{pid}")
                tasks = ()
                with contextlib.suppress(OSError):
                    tasks = sorted((process / "task").iterdir())
                waits = {f"{_read(task / 'comm')} in {_read(task / 'wchan')}" for task in tasks}
                log.write(f"\nrun: after {self.seconds():.0f} s, process {pid} has the threads ")
                log.write(f"{', '.join(sorted(waits))}\n")
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGURG)
                # The pause keeps the tracebacks of two processes apart.
                time.sleep(0.03)

    def kill(self):
        """Does not wait, since a process that is stuck in the driver may never end."""
        killed = set()
        # A process may fork before the signal reaches it.
        while members := set(self._members()) - killed:
            for pid in members:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            killed |= members
