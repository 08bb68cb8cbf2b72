# SPDX-License-Identifier: Apache-2.0
"""Writes pinned/VERSION. The script `pin` runs this with the release's package on the path."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import command_surface
import cpp_surface
import python_surface
import stored_handles
import stored_pickles
from releases import BUILD, COMMAND, PINNED

import tensorlease

# The examples, and the test that holds the C++ snippet of the documentation.
FROZEN = "examples", "tests/examples/snippet_test.cpp", ":!*CMakeLists.txt"


def main(checkout):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", checkout, *arguments], text=True, timeout=60)

    if not BUILD.is_relative_to(checkout):
        sys.exit(f"the package was imported from {BUILD}, which is not in {checkout}")
    version = tensorlease.__version__
    folder = PINNED / version
    commit = git("rev-parse", "--short=7", "HEAD").strip()

    def write(name, lines, comment="#"):
        heading = (
            f"{comment} SPDX-License-Identifier: Apache-2.0",
            f"{comment} tests/compatibility/pin wrote this from {version}, commit {commit}.",
        )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n".join([*heading, *lines, ""]))

    shutil.rmtree(folder, ignore_errors=True)
    write("python.txt", python_surface.extract())
    write("command.txt", command_surface.extract(COMMAND))
    write("pickles.txt", stored_pickles.extract())
    write("handles.txt", stored_handles.extract())

    headers = sorted(checkout.glob("*/include/tensorlease/*.hpp"))
    include_folders = {header.parents[1] for header in headers}
    for header in headers:
        if lines := cpp_surface.extract(header, include_folders):
            write(f"headers/{header.stem}.cpp", lines, comment="//")

    checksums = []
    for name in git("ls-files", "--", *FROZEN).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(checkout / name, folder / name)
        checksums.append(f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}")
    write("checksums.txt", checksums)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
