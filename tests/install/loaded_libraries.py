# SPDX-License-Identifier: Apache-2.0
"""Checks that a package built in a conda environment loads that environment's libraries."""

import importlib
import sys
from pathlib import Path

importlib.import_module("tensorlease")
maps = Path("/proc/self/maps").read_text().splitlines()
paths = {Path(line.split(maxsplit=5)[-1]) for line in maps}
for name in ("libtensorlease", "libprotobuf-lite", "libstdc++"):
    (path,) = (path for path in paths if path.name.startswith(name))
    assert path.is_relative_to(sys.prefix), path
