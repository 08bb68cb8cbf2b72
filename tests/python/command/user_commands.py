# SPDX-License-Identifier: Apache-2.0
"""Builds the commands that the tests run, and inspects their processes."""

import sys
import textwrap
from pathlib import Path


def python(source, *arguments):
    return sys.executable, "-c", textwrap.dedent(source), *arguments


def state_of(pid):
    """Returns a process's state, which is "Z" once it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"
