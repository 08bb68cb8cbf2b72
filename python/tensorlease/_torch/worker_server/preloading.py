# SPDX-License-Identifier: Apache-2.0
"""Imports libraries in the worker server, and checks that a fork would not break them."""

import contextlib
import gc
import os
import sys
import threading
import time
import warnings
from multiprocessing import spawn
from pathlib import Path

from tensorlease._torch.worker_server.requests import Import, Plan

_HARMLESS_FILES = {"/dev/null", "/dev/random", "/dev/urandom"}
# Arrow's allocator has this thread, and handles a fork.
_HARMLESS_THREADS = {"jemalloc_bg_thd\n"}
_SECONDS_FOR_THREADS_TO_END = 0.5


def fork() -> int:
    """Forks without Python's warning about threads, since `Preloader` checks for those."""
    with warnings.catch_warnings(action="ignore"):
        return os.fork()


def _open_files() -> set[tuple[str, str]]:
    files = set()
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # The listing had a descriptor of its own.
            files.add((fd.name, str(fd.readlink())))
    return {(fd, name) for fd, name in files if name not in _HARMLESS_FILES}


def _threads() -> set[str]:
    threads = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_text(errors="replace") not in _HARMLESS_THREADS:
                threads.add(task.name)
    return threads


def _has_lasting_threads(old: set[str]) -> bool:
    """A library that is ready for a fork stops its threads first, as numpy's OpenBLAS does."""
    if _threads() <= old:
        return False
    if (pid := fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _SECONDS_FOR_THREADS_TO_END
    while not _threads() <= old:
        if threading.active_count() > 1 or time.monotonic() > deadline:
            return True
        time.sleep(0.001)
    return False


class Preloader:
    """The imports of one server."""

    def __init__(self) -> None:
        self.problem: str | None = None
        """Why the server may fork no more workers."""
        self._done: set[Import] = set()
        # The program's own preload list has imported these, and stock workers share their state.
        self._inherited = set(sys.modules)
        self._environment = dict(os.environ)

    def load(self, plan: Plan) -> bool:
        """Carries out the new imports, or sets `problem`. Returns whether there were any."""
        for name, value in plan.variables.items():
            if self._environment.get(name) != value:
                self.problem = f"the program has set {name} since the fork server started"
        new = [] if self.problem else [each for each in plan.imports if each not in self._done]
        if new:
            self._load_new(plan.path, new)
        if own := (sys.modules.keys() & plan.own_packages) - self._inherited:
            self.problem = f"a library imports {min(own)}, of which the program has its own"
        return bool(new)

    def _load_new(self, path: list[str], new: list[Import]) -> None:
        spawn.prepare({"sys_path": path})
        self._done.update(new)
        # The collector would only slow the imports down. In a worker, it would copy their pages.
        was_collecting = gc.isenabled()
        gc.disable()
        self.problem = self._import(new)
        gc.freeze()
        if was_collecting:
            gc.enable()

    def _import(self, imports: list[Import]) -> str | None:
        files, threads = _open_files(), _threads()
        for name, members in imports:
            try:
                __import__(name, fromlist=members)
            except (Exception, SystemExit) as error:
                return f"importing {name} first raised {error!r}"
            # A library that has initialised a GPU's driver has the device open.
            if opened := _open_files() - files:
                return f"importing {name} leaves {min(opened)[1]} open"
        if _has_lasting_threads(threads):
            names = sorted({name.partition(".")[0] for name, _ in imports})
            return f"importing {', '.join(names)} leaves a thread running"
        return None

    def reseed(self) -> None:
        """Gives a worker the new seeds of a new import. Python's `random` does so by itself."""
        new = sys.modules.keys() & {"torch", "numpy.random"} - self._inherited
        if "torch" in new:
            sys.modules["torch"].default_generator.seed()
        if "numpy.random" in new:
            sys.modules["numpy.random"].seed()
