# SPDX-License-Identifier: Apache-2.0
"""Runs a program in two interpreters, and finds the first step at which their facts differ."""

import ast
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import WAIT_LIMIT

from differential import differences

SETUPS = {
    "stock": "",
    "loader": "DataLoader",
    "multiprocessing": "multiprocessing",
    "both": "multiprocessing install",
}
"""The drop-ins that each kind of interpreter uses. It takes the rest from torch."""


def environment(**variables):
    """Returns the environment for a Python that can import this package."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


def _terminate_group(group):
    """Ends a process group, apart from the helpers that clean /dev/shm after it and then exit.

    Python's resource tracker ignores SIGTERM by itself, but torch's manager has to be spared.
    """
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            pid = int(folder.name)
            if os.getpgid(pid) == group and "torch_shm" not in (folder / "comm").read_text():
                os.kill(pid, signal.SIGTERM)


class Interpreter:
    """A process that runs programs. After an error, a crash or a hang, a new one replaces it."""

    def __init__(self, setup, step_limit=WAIT_LIMIT):
        self.setup, self.step_limit, self.process = setup, step_limit, None

    def _start(self):
        self.resources = contextlib.ExitStack()
        folder = self.resources.enter_context(tempfile.TemporaryDirectory())
        self.log = Path(folder, "log")
        ours, theirs = socket.socketpair()
        main = "from differential.interpreter import main; main()"
        with theirs, self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", main, str(theirs.fileno())],
                env=environment(DROP_INS=SETUPS[self.setup], TMPDIR=folder),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.socket, self.unread = self.resources.enter_context(ours), b""
        self.socket.settimeout(0.1)

    def close(self):
        if self.process is not None:
            _terminate_group(self.process.pid)
            self.process.kill()
            with self.resources, self.process, contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
            self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        self.close()

    def submit(self, program):
        if self.process is None:
            self._start()
        self.log.write_text("")
        self.process.stdin.write(json.dumps(program).encode() + b"\n")
        self.process.stdin.flush()

    def _read_outcome(self):
        deadline = time.monotonic() + self.step_limit
        while b"\n" not in self.unread:
            with contextlib.suppress(TimeoutError):
                if received := self.socket.recv(1 << 20):
                    self.unread += received
                    continue
            if self.process.poll() is not None:
                return {"error": f"the interpreter ended with status {self.process.returncode}"}
            if time.monotonic() > deadline:
                self.process.send_signal(signal.SIGUSR1)  # It prints its threads' stacks.
                time.sleep(0.5)
                return {"error": f"the step did not end within {self.step_limit} s"}
        line, self.unread = self.unread.split(b"\n", 1)
        return json.loads(line)

    def collect(self, program):
        """Returns all the facts after each step of the submitted program, and any error."""
        states, state = [], {}
        for _ in range(len(program.splitlines()) + 1):
            outcome = self._read_outcome()
            if "error" in outcome:
                error = f"{outcome['error']}\n{self.log.read_text(errors='replace')}"
                self.close()
                return states, error
            state = {path: found for path, found in (state | outcome["changes"]).items() if found}
            states.append(state)
        return states, None


def run_in_both(program, stock, ours):
    """Runs the program in both interpreters at once, and returns what `collect` gives for each."""
    stock.submit(program)
    ours.submit(program)
    return stock.collect(program), ours.collect(program)


def result_of(run):
    """Returns the last text that a run left in a variable `result`, or else the run's error."""
    states, error = run
    results = [state[path] for state in states for path in state if path.endswith(": result")]
    return error or ast.literal_eval(results[-1]["values"])


def _mismatches(stock, ours):
    for path in stock | ours:
        expected, found = stock.get(path, {}), ours.get(path, {})
        names = ["type"] if expected.get("type") != found.get("type") else expected | found
        for name in names:
            is_equal = expected.get(name) == found.get(name)
            if name == "same storage as" and name in expected:
                # Stock torch can map one piece of memory twice, where we have only one storage.
                other = re.match(r".*(: |, there )", path)[0] + expected[name]
                is_equal = ours.get(other, {}).get(name) == found.get(name)
            if not is_equal and not differences.is_listed(path, name, expected, found):
                yield f"{path}: {name} is {found.get(name)}, but {expected.get(name)} on stock"


def compare(program, stock, ours):
    """Returns a report on the first step that differs or fails, or None if there is none."""
    (expected, stock_error), (found, our_error) = run_in_both(program, stock, ours)
    for step, states in enumerate(zip(expected, found, strict=False)):
        if mismatches := list(_mismatches(*states)):
            return _report(program, step, "\n".join(mismatches[:12]))
    if stock_error and len(expected) <= len(found):
        return _report(program, len(expected), f"The program fails on stock:\n{stock_error}")
    if our_error:
        return _report(program, len(found), f"The program fails only on ours:\n{our_error}")
    return None


def _report(program, step, finding):
    lines = [*program.splitlines(), "# The program ends."]
    lines.insert(step + 1, "# ^ The finding below is about this step.")
    return "\n".join([*lines, "", finding])
