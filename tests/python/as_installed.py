# SPDX-License-Identifier: Apache-2.0
"""A plugin that stops the tests unless the package and the command are the installed wheel's."""

import importlib.metadata
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import WAIT_LIMIT, find_program


def files_in_use():
    import tensorlease

    child = [sys.executable, "-c", "import tensorlease; print(tensorlease.__file__, end='')"]
    maps = Path("/proc/self/maps").read_text().splitlines()
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in maps}
    return [
        tensorlease.__file__,
        tensorlease._native.__file__,
        subprocess.check_output(child, text=True, timeout=WAIT_LIMIT),
        find_program("tensorlease") or "no command",
        *(path for path in mapped if path.name.startswith("libtensorlease")),
    ]


def pytest_sessionstart():
    folder = sysconfig.get_path("platlib")
    wheels = importlib.metadata.distributions(name="tensorlease", path=[folder])
    installed = {Path(file.locate()).resolve() for wheel in wheels for file in wheel.files}
    if others := [str(file) for file in files_in_use() if Path(file).resolve() not in installed]:
        raise pytest.UsageError(f"these files are not from a wheel in {folder}: {others}")


def pytest_sessionfinish():
    if sysconfig.get_config_var("Py_GIL_DISABLED") and sys._is_gil_enabled():
        pytest.exit("an import has turned the GIL on", pytest.ExitCode.TESTS_FAILED)
