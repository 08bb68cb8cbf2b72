# SPDX-License-Identifier: Apache-2.0
"""Defines the fixture that starts the `tensorlease` command."""

import contextlib
import os
import select
import signal
import subprocess

import pytest
from support import WAIT_LIMIT, find_program


class Started(subprocess.Popen):
    def read_line(self):
        assert select.select([self.stdout], [], [], WAIT_LIMIT)[0], "timed out"
        return self.stdout.readline().decode().strip()

    def finish(self, given=None):
        """Returns the status, the rest of the output, and the errors."""
        output, errors = self.communicate(given, timeout=WAIT_LIMIT)
        return self.returncode, os.fsdecode(output), os.fsdecode(errors)


@pytest.fixture
def program():
    return find_program("tensorlease")


@pytest.fixture
def launch(program, tmp_path):
    """Starts `tensorlease` in a session of its own, in the test's folder."""
    started = []

    def launch(*arguments, prefix=(), environment=(), **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env = os.environ | {"TENSORLEASE_DOMAIN": "", "OPENBLAS_NUM_THREADS": "1"}
        # The tests start in this folder, so a relative path would find nothing.
        paths = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
        process = Started(
            [*prefix, program, *map(str, arguments)],
            env=env | dict(environment),
            cwd=tmp_path,
            bufsize=0,
            start_new_session=True,
            **pipes | options,
        )
        started.append(process)
        return process

    yield launch
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
