# SPDX-License-Identifier: Apache-2.0
"""Under spawn and forkserver, a worker server forks the workers, which see what stock's see."""

import gzip
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
from loading import is_alive
from support import WAIT_LIMIT, run, run_script, wait_until

from tensorlease.torch import status
from tensorlease.torch._loader import early_environment, preloads, processes

HERE = Path(__file__).parent
MODULES = {
    "site-packages/timm": "import os; PID, VALUE = os.getpid(), os.environ['VALUE']",
    "tokenizers": "import os; PID = os.getpid()",
    "preloaded": "",
}


def write_modules(folder, sources):
    for name, source in sources.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(source)


def preload_only(*imports):
    preloads.find = lambda *_, **__: preloads.Preloads([*imports], [])


def processes_of(session):
    pids = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            pids += [int(name)] * (os.getsid(int(name)) == session and is_alive(name))
        except ProcessLookupError:
            continue
    return pids


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Runs the program for both start methods at once."""
    started = {}
    for method in "spawn", "forkserver":
        folder = tmp_path_factory.mktemp(method)
        write_modules(folder, MODULES)
        folders = folder, folder / "site-packages", HERE.parent
        path = os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])
        with (folder / "early errors").open("w") as errors:
            program = subprocess.Popen(
                [sys.executable, HERE / "warm_program.py", method, folder],
                env=os.environ | {"PYTHONPATH": path.rstrip(os.pathsep), "VALUE": "first"},
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        started[method] = program, folder
    yield started
    for program, _ in started.values():
        program.kill()
        program.communicate(timeout=WAIT_LIMIT)


@pytest.fixture(scope="module", params=["spawn", "forkserver"])
def report(programs, request):
    program, folder = programs[request.param]
    line = program.stdout.readline()
    assert line, [path.read_text() for path in folder.glob("*errors")]
    return json.loads(line) | {"program": program, "folder": folder, "method": request.param}


def test_a_worker_sees_what_torchs_worker_sees(report):
    stock = report["stock"]["surroundings"]
    assert [each["surroundings"] for each in report["third"]] == [stock, stock]
    assert stock["preloaded"] == (report["method"] == "forkserver")
    assert stock["imported_with"] == {"spawn": "changed", "forkserver": "first"}[report["method"]]
    for name in "directory", "path", "argv", "streams":
        assert report["second"][0]["surroundings"][name] == stock[name]


def test_only_the_libraries_are_imported_in_advance_and_only_once(report):
    workers = report["first"] + report["second"]
    (server,) = {each["server"] for each in workers}
    for each in workers:
        assert each["importers"] == [each["pid"], server]
        assert each["top_level"]["pid"] == each["pid"]
    assert report["stock"]["importers"] == [report["stock"]["pid"]] * 2
    assert report["left_to_torch"] == {}


def test_each_worker_starts_with_random_states_of_its_own(report):
    draws = [each["top_level"]["draws"] for each in report["first"] + report["second"]]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4, 4]


def test_workers_start_side_by_side_from_the_dataset_as_it_is(report):
    assert len(os.listdir(report["folder"] / "met")) == 2
    assert [each["version"] for each in report["first"] + report["second"]] == [0, 0, 1, 1]
    assert report["piped"] == [0, 1]


def test_a_spawned_worker_ends_as_an_interpreter_does(report):
    if report["method"] == "spawn":
        assert gzip.decompress((report["folder"] / "log.gz").read_bytes()) == b"sample atexit del"
        assert (report["folder"] / "native.zip").stat().st_size > 0


def test_nothing_accumulates_or_outlives_the_program(report):
    program = report["program"]
    assert report["descriptors"][0] == report["descriptors"][1]
    first, last = report["first"][0]["server"], report["third"][0]["server"]
    assert is_alive(last) and is_alive(first) == (report["method"] == "forkserver")
    assert last in processes_of(program.pid)
    program.kill()
    wait_until(lambda: not processes_of(program.pid))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("file = open(__file__)", "timm.py open"),
        ("import threading as t; t.Timer(60, int).start()", "leaves a thread running"),
    ],
)
def test_a_library_that_a_fork_would_break_is_left_to_the_workers(tmp_path, source, reason):
    def check():
        # These servers import no torch, which would take seconds.
        preloads.TORCH.clear()
        preload_only(("timm", ()))
        (tmp_path / "timm.py").write_text(source)
        sys.path.insert(0, str(tmp_path))
        process = multiprocessing.get_context("spawn").Process(target=sys.exit, args=(3,))
        processes.start(process, "spawn")
        process.join(WAIT_LIMIT)
        assert process.exitcode == 3
        assert reason in status().left_to_torch["the libraries that workers import"]

    run(check)


# In each case a stock worker's library has the value "wanted", and one in the server would not.
OWN_IMPORTS = {
    "own copy": (
        "sys.path.insert(0, os.path.dirname(__file__) + '/vendored'); import PIL; del sys.path[0]",
        "a library imports PIL, of which the program has its own",
    ),
    "constant": ("os.environ['VALUE'] = 'wanted'", "has set VALUE since"),
    "computed": ("os.environ['VALUE'] = 'WANTED'.lower()", "has set VALUE since"),
    "default": ("os.environ.setdefault('VALUE', 'wanted')", "has set VALUE since"),
}
LATE_IMPORT = """
    import multiprocessing.forkserver, sys
    from tensorlease.torch import status
    from tensorlease.torch._loader import preloads, processes
    preloads.TORCH.clear()  # These servers import no torch, which would take seconds.
    multiprocessing.forkserver.ensure_running()
    sys.path[:0] = {folders}
    import data
    process = multiprocessing.get_context("forkserver").Process(target=str, args=(data.Data(),))
    processes.start(process, "forkserver")
    process.join(60)
    print(status().left_to_torch)
"""


@pytest.mark.parametrize("case", OWN_IMPORTS)
def test_a_library_is_imported_as_the_programs_own_module_would_import_it(tmp_path, case):
    first_line, reason = OWN_IMPORTS[case]
    data = "import timm\nclass Data:\n    def __str__(self): print(timm.VALUE); return ''"
    sources = {
        "data": f"import os, sys\n{first_line}\n{data}",
        "vendored/PIL": "VALUE = 'wanted'",
        "site-packages/PIL": "import os; VALUE = os.getenv('VALUE')",
        "site-packages/timm": "from PIL import VALUE",
    }
    write_modules(tmp_path, sources)
    folders = [str(tmp_path), str(tmp_path / "site-packages")]
    value, reasons = run_script(LATE_IMPORT.format(folders=folders)).splitlines()
    assert value == "wanted" and reason in reasons


def test_a_server_that_was_killed_is_replaced():
    def check():
        preload_only()
        context, servers = multiprocessing.get_context("spawn"), []
        for _ in range(2):
            processes.start(process := context.Process(target=signal.pause), "spawn")
            servers.append(int(Path(f"/proc/{process.pid}/stat").read_text().split()[3]))
            # A signal for the whole group leaves the server alone, which reports the exit.
            os.kill(servers[-1], signal.SIGTERM)
            process.terminate()
            process.join(WAIT_LIMIT)
            assert process.exitcode == -signal.SIGTERM
            os.kill(servers[-1], signal.SIGKILL)
            wait_until(lambda: not is_alive(servers[-1]))
        assert len({os.getpid(), *servers}) == 3 and status().left_to_torch == before

    before = status().left_to_torch
    run(check)


def test_the_libraries_are_found_through_the_programs_own_modules(tmp_path, monkeypatch):
    sources = {
        "__init__": "import os, torch.nn as nn",
        "data": "from . import (\n    shapes,\n)\nclass Data: pass\ndef f():\n    import torch.fft",
        "shapes": "'''\nimport timm.never\nfrom here on\n'''\nfrom numpy import ones, zeros",
    }
    write_modules(tmp_path / "own", sources)
    monkeypatch.syspath_prepend(tmp_path)
    dataset = types.SimpleNamespace(parts=[importlib.import_module("own.data").Data()])
    found = {*preloads.find([dataset], imports_main=False).imports}
    always = {*preloads.find([], imports_main=False).imports}
    assert found - always == {("torch.nn", ()), ("numpy", ("ones", "zeros"))}


def test_a_package_in_a_target_folder_of_pip_is_installed(tmp_path, monkeypatch):
    for folder in "project", "target", "vendored":
        write_modules(tmp_path / folder, {f"in_{folder}": ""})
        if folder != "project":
            (tmp_path / folder / "any-1.0.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path / folder)
        importlib.import_module(f"in_{folder}")
    sys.path.remove(str(tmp_path / "vendored"))
    own = {name for name in preloads.own_packages() if name.startswith("in_")}
    assert own == {"in_project", "in_vendored"}


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("os.environ['SET'] = '1'\nimport torch", None),
        ("os.environ['SET'] = '2'\nimport torch", (1, False)),
        ("import torch.nn\nos.environ['NEW'] = '1'\nimport timm", (2, True)),
        ("import torch\nos.environ['NEW'] = '1'\nimport json", None),
        ("if sys.platform == 'darwin': os.environ['NEW'] = '1'\nimport torch", None),
        ("if __name__ == '__main__': os.environ['NEW'] = '1'\nimport torch", None),
        ("if __name__ == '__main__': pass\nelse: os.putenv(a, b)\nimport torch", (2, False)),
        ("if __name__ != '__main__': os.environ.update(a=b)\nfrom torch import nn", (1, False)),
        ("os.environ['SET'] = str(1)\nimport torch", None),
        ("os.environ.setdefault('NEW', '1')\nimport torch", (1, False)),
        ("if getLogger(__name__).level: print(os.environ)\nimport torch", None),
        ("if parent_process(): del os.environ['SET']\nimport torch", (1, False)),
    ],
)
def test_a_variable_that_only_workers_set_before_imports_is_found(
    tmp_path, monkeypatch, source, wanted
):
    (tmp_path / "main.py").write_text(source)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "main.py"))
    monkeypatch.setenv("SET", "1")
    changes = early_environment.find_changes(["__main__"])
    found = [(each.line, each.follows_torch) for each in changes if not each.is_in_effect()]
    assert found == ([wanted] if wanted else [])


def test_a_spawned_workers_signal_to_its_parent_reaches_the_program():
    def check():
        preload_only()
        received = []
        signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
        source = "import os, signal; os.kill(os.getppid(), signal.SIGUSR1)"
        process = multiprocessing.get_context("spawn").Process(target=exec, args=(source,))
        processes.start(process, "spawn")
        process.join(WAIT_LIMIT)
        wait_until(lambda: received)

    run(check)
