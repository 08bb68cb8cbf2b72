# SPDX-License-Identifier: Apache-2.0
"""Which children share their parent's default domain, when they are given nothing in it."""

import subprocess
import sys

import pytest
from support import WAIT_LIMIT

PROGRAM = """
import multiprocessing, sys
{imports}

def report(end, methods):
    if methods:
        return descend(end, methods)
    import tensorlease
    end.send(tensorlease.Domain().name)

def report_import(end):
    end.send("tensorlease" in sys.modules)

def run(method, target, *args):
    child = multiprocessing.get_context(method or None).Process(target=target, args=args)
    child.start()
    child.join(60)
    assert child.exitcode == 0

def descend(end, methods):
    run(methods[0], report, end, methods[1:])

if __name__ == "__main__":
    import tensorlease
    ours, theirs = multiprocessing.Pipe()
    if sys.argv[1] != "spawn":
        run(sys.argv[1], report_import, theirs)
        print(ours.recv())
    name = tensorlease.Domain().name
    descend(theirs, sys.argv[1:])
    print(ours.recv() == name)
"""


def run_program(folder, methods, imports=""):
    (folder / "program.py").write_text(PROGRAM.format(imports=imports))
    command = [sys.executable, folder / "program.py", *methods]
    return subprocess.check_output(command, text=True, timeout=2 * WAIT_LIMIT).split()


@pytest.mark.parametrize("imports", ["", "import tensorlease"], ids=["late", "early"])
@pytest.mark.parametrize(
    "methods", ["", "fork forkserver", "forkserver forkserver", "forkserver fork"]
)
def test_children_of_fork_and_forkserver_share_it(tmp_path, methods, imports):
    assert run_program(tmp_path, methods.split(" "), imports)[-1] == "True"


def test_a_child_imports_nothing_while_there_is_no_default_domain(tmp_path):
    assert run_program(tmp_path, ["forkserver"]) == ["False", "True"]


def test_a_spawned_child_has_its_own(tmp_path):
    assert run_program(tmp_path, ["spawn"]) == ["False"]
