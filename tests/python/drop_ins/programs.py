# SPDX-License-Identifier: Apache-2.0
"""Runs a test's program from a file, which spawned children can import."""

import os
import subprocess
import sys
import textwrap

from support import WAIT_LIMIT


def run_program(folder, *parts, arguments=(), **environment):
    """Runs the parts as one program, which must succeed. Returns its output and its errors."""
    path = folder / "program.py"
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    result = subprocess.run(
        [sys.executable, path, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=2.5 * WAIT_LIMIT,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr
