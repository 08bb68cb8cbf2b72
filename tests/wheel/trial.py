# SPDX-License-Identifier: Apache-2.0
"""Tries the tensorlease that is installed for this Python. It needs no other package.

Usage: python trial.py [LAUNCHER...]

LAUNCHER is the command that starts the installed programs, if they cannot start by themselves.
"""

import contextlib
import importlib.metadata
import importlib.resources
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import warnings

import tensorlease

WAIT_LIMIT = 120
COMMAND = os.path.join(sysconfig.get_path("scripts"), "tensorlease")
JOINER = """
import sys, tensorlease
domain = tensorlease.Domain.join(sys.argv[1])
memoryview(tensorlease.redeem(bytes.fromhex(sys.argv[2])))[0] = ord("j")
domain.queue("trial").put({"greeting": domain.copy(b"joined")})
"""


def run(*command):
    return subprocess.check_output([*sys.argv[1:], *command], text=True, timeout=WAIT_LIMIT)


def try_files():
    assert tensorlease.__file__.startswith(sysconfig.get_path("platlib")), tensorlease.__file__
    for name in ("py.typed", "_native.pyi", "multiprocessing/__init__.py"):
        assert importlib.resources.files(tensorlease).joinpath(name).is_file(), name
    (plugin,) = importlib.metadata.entry_points(group="pytest11", name="tensorlease")
    assert importlib.util.find_spec(plugin.module), plugin
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled()


def try_queue(domain):
    queue = domain.queue("trial")
    if os.fork() == 0:
        try:
            queue.put({"greeting": domain.copy(b"forked")})
        finally:
            os._exit(0)
    assert bytes(queue.get(timeout=WAIT_LIMIT)["greeting"]) == b"forked"

    shared = domain.copy(b"hello")
    run(sys.executable, "-c", JOINER, domain.name, domain.ticket(shared).hex())
    assert bytes(queue.get(timeout=WAIT_LIMIT)["greeting"]) == b"joined"
    assert bytes(shared) == b"jello"


def try_command(domain):
    assert tensorlease.__version__ in run(COMMAND, "--version")
    assert domain.name in json.dumps(json.loads(run(COMMAND, "ls", "--json")))
    # An emulator, which is one kind of launcher, may refuse to make a subreaper.
    if not sys.argv[1:]:
        name = run(COMMAND, "run", "--domain", "./run", "--", "printenv", "TENSORLEASE_DOMAIN")
        assert os.path.normpath(name) == f"{os.getcwd()}/run\n", name


def try_errors(domain):
    """The library throws each of these errors, and the module catches it."""
    for kind, words, call in [
        (tensorlease.TicketError, "truncated", lambda: tensorlease.redeem(b"xx")),
        (tensorlease.OutOfMemoryError, "512.0 MiB", lambda: domain.empty((1 << 30,), "uint8")),
        (tensorlease.DomainError, "/no/folder", lambda: tensorlease.Domain("no/folder/socket")),
    ]:
        try:
            call()
        except kind as error:
            assert words in str(error), error
        else:
            raise AssertionError(f"no {kind.__name__} was raised")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    # A fraction and a relative path use the functions that an old libstdc++ lacks.
    os.environ["TENSORLEASE_CAPACITY"] = "0.5G"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        domain = tensorlease.Domain()
        try_files()
        try_queue(domain)
        try_queue(tensorlease.Domain("./socket"))
        try_command(domain)
        try_errors(domain)
