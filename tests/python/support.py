# SPDX-License-Identifier: Apache-2.0
"""Provides the child processes and the deadlines that the tests use."""

import importlib.util
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

WAIT_LIMIT = 60
"""Any wait fails after this many seconds."""
IGNORE_FORK_WARNING = "ignore:This process (pid=:DeprecationWarning"
"""From Python 3.12, `os.fork` warns in a process that has threads, as each domain's member does."""


def start(body, *args):
    """Runs `body` in a forked child."""
    child = multiprocessing.get_context("fork").Process(target=body, args=args)
    child.start()
    return child


def finish(child, exit_code=0):
    child.join(WAIT_LIMIT)
    assert child.exitcode == exit_code, f"the child's exit code is {child.exitcode}"


def run(body, *args):
    finish(start(body, *args))


def kill(child):
    child.kill()
    finish(child, -signal.SIGKILL)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + WAIT_LIMIT
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def run_script(source, *args, prefix=(), **environment):
    """Runs Python source in a new interpreter, which must end cleanly, and returns its output."""
    result = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(source), *args],
        env=os.environ | {"PYTHONWARNINGS": IGNORE_FORK_WARNING} | environment,
        capture_output=True,
        text=True,
        timeout=2 * WAIT_LIMIT,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def find_program(name):
    """Returns a program of the package's build tree or of its environment, or else None."""
    build = Path(importlib.util.find_spec("tensorlease").origin).parents[2]
    return shutil.which(name, path=str(build / "bin")) or shutil.which(
        name, path=sysconfig.get_path("scripts")
    )


def through(queue, obj):
    queue.put(obj)
    return queue.get(timeout=WAIT_LIMIT)
