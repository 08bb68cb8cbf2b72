# SPDX-License-Identifier: Apache-2.0
"""Where the pinned releases and today's programs are."""

from pathlib import Path

import tensorlease

PINNED = Path(__file__).resolve().parent / "pinned"
RELEASES = sorted(folder.name for folder in PINNED.glob("*/"))
BUILD = Path(tensorlease.__file__).parents[2]
COMMAND = BUILD / "bin" / "tensorlease"


def pinned_lines(release, name):
    lines = (PINNED / release / name).read_text().splitlines()
    lines = [line for line in lines if not line.startswith("#")]
    assert lines, f"{name} of release {release} is empty"
    return lines
