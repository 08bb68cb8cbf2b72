# SPDX-License-Identifier: Apache-2.0
"""Finds the host's driver and Python, and makes the environment in which the steps run."""

import os
import platform
import resource
import shutil
import subprocess
import sys
import time
import zipfile

from sessions import Session

_CHECK_PYTHON = """
import sys
if sys.version_info < (3, 12):
    sys.exit(f"it is Python {sys.version.split()[0]}, and the wheel is for 3.12 and later")
import numpy, tensorlease, torch
torch.zeros(1).cuda().cpu()
print(f"Python {sys.version.split()[0]} with torch {torch.__version__}")
"""
_LACKS_BYTECODE = """
import importlib.util, os
print(not os.path.exists(importlib.util.find_spec("torch").cached))
"""
# Without persistence mode, a driver starts the GPU anew whenever nobody has it open.
_KEEP_DRIVER_OPEN = "import ctypes, sys; ctypes.CDLL('libcuda.so.1').cuInit(0); sys.stdin.read()"
_SURROUNDINGS = "nvidia-smi; uname -a; nproc; free -h; df -h /dev/shm /tmp; ulimit -a"


class HostError(Exception):
    """The run cannot start on this host."""


class Host:
    def __init__(self, root, scratch):
        self.root, self.scratch = root, scratch
        self.gpus, self.python, self.description = 0, None, ""
        self._no_python, self._driver_user, self._end = "", None, 0
        # The caller's settings must not steer a test, or lead it into a domain that is in use.
        dropped = ("TENSORLEASE_", "PYTEST_", "PYTHONDONTWRITEBYTECODE")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        self.environment.update(PYTHONUNBUFFERED="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._driver_user:
            self._driver_user.kill()

    def examine(self, python, require_gpu, end):
        self._end = end
        self._find_libraries()
        driver = self._find_driver(require_gpu)
        self.ask("surroundings", ["bash", "-c", _SURROUNDINGS], 15)
        found = self._find_python(python)
        if require_gpu and not self.python:
            raise HostError(f"--require-gpu: {found}")
        revision = (self.root / "revision").read_text().strip()
        system = f"{platform.system()} {platform.release()}"
        self.description = f"tensorlease {revision} on {system}\n{driver}\n{found}"

    def on_driver(self, command):
        """Returns the command that runs `command` on the run's driver."""
        return command if self.gpus else [str(self.root / "gpu/with-gpu"), "--simulated", *command]

    def lack_for(self, step):
        """Returns why a step cannot run here, if it cannot. A real GPU is never simulated."""
        if 0 < self.gpus < step.gpus:
            return f"it needs {step.gpus} GPUs"
        return self._no_python if step.needs_torch else ""

    def ask(self, name, command, limit):
        """Runs a command, keeps its output for the results, and returns its status and output."""
        log = self.scratch / "logs" / f"host-{name}.txt"
        log.write_text("")
        try:
            session = Session(command, log, self.root, self.environment)
        except OSError as error:
            return 1, str(error)
        try:
            while (status := session.status()) is None:
                if session.seconds() > limit or time.monotonic() > self._end:
                    session.dump_stacks()
                    return 1, f"it gave no answer in {session.seconds():.0f} s"
                time.sleep(0.01)
        finally:
            session.kill()
        return status, log.read_text(errors="replace").strip()

    def _prepend(self, variable, *folders):
        paths = [*map(str, folders), self.environment.get(variable)]
        self.environment[variable] = ":".join(filter(None, paths))

    def _find_libraries(self):
        def missing():
            listing = "LD_LIBRARY_PATH+=:gpu/simulated ldd bin/* gpu/simulated/*; :"
            lines = self.ask("libraries", ["bash", "-c", listing], 30)[1].splitlines()
            return sorted({line.strip() for line in lines if "not found" in line})

        self._prepend("LD_LIBRARY_PATH", self.root / "lib")
        # The host's C++ runtime is preferred, since the host's own libraries may need a newer one.
        if missing():
            self._prepend("LD_LIBRARY_PATH", self.root / "lib/runtime")
            if lines := missing():
                raise HostError(f"this host is too old; pack on an older one: {'; '.join(lines)}")

    def _find_driver(self, require_gpu):
        status, output = self.ask("gpus", [str(self.root / "gpu/count-gpus")], 60)
        found = output.rpartition("\n")[2]
        if status != 0:
            raise HostError(f"the GPUs cannot be counted: {found}")
        # The caller's library path may lead to a simulated driver.
        self.gpus = 0 if "simulated" in found.lower() else int(found.split()[0])
        if not self.gpus:
            if require_gpu:
                raise HostError(f"--require-gpu: there is no real GPU ({found})")
            return f"CUDA driver: SIMULATED, so nothing here ran on a GPU ({found})"
        self._driver_user = subprocess.Popen(
            [sys.executable, "-c", _KEEP_DRIVER_OPEN],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        return f"CUDA driver: real ({found})"

    def _cache_bytecode(self, python):
        """Each step imports torch, which takes several times as long without cached bytecode."""
        if self.ask("bytecode", [python, "-c", _LACKS_BYTECODE], 30)[1] == "True":
            self.environment["PYTHONPYCACHEPREFIX"] = str(self.scratch / "bytecode")

    def _find_python(self, chosen):
        """Looks for a Python whose torch can use the driver, and installs nothing in it."""
        package = self.scratch / "package"
        for wheel in self.root.glob("python/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(package)
        self._prepend("PYTHONPATH", package, self.root / "python/site")
        faults = []
        for index, name in enumerate([chosen] if chosen else ["python3", "python3.12", "python"]):
            # A link to the Python of a virtual environment must not be resolved.
            program = shutil.which(name) and os.path.abspath(shutil.which(name))
            status, output = 1, "there is no such program"
            if program:
                self._cache_bytecode(program)
                check = self.on_driver([program, "-c", _CHECK_PYTHON])
                status, output = self.ask(f"python-{index}", check, 120)
            answer = output.rpartition("\n")[2]
            if status == 0:
                self.python = program
                return f"{answer}, at {program}"
            faults.append(f"{name}: {answer}")
        self._no_python = "it needs Python 3.12 or later with numpy and a torch that can use CUDA"
        return f"there is no Python 3.12+ with numpy and torch for CUDA ({'; '.join(faults)})"
