# SPDX-License-Identifier: Apache-2.0
"""Tests the runner of the GPU bundle, with a made-up plan and a made-up count of GPUs."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import WAIT_LIMIT, wait_until

ONE_GPU, NO_GPU = "1 x Made-up GPU, CUDA 13.0", "0 devices: there is no libcuda.so.1"
PLAN = """
import sys
from steps import Phase, Step

def shell(name, script, limit=60, **options):
    return Step(name, ["sh", "-c", script], limit, **options)

def phases(host, quick):
    return {}
"""
HANGS_IN_A_CHILD = """
import os, time
def stuck_in_the_child():
    print("pid", os.getpid())
    time.sleep(60)
os.waitpid(pid, 0) if (pid := os.fork()) else stuck_in_the_child()
"""


class Bundle:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(Path(__file__).parents[1] / "gpu_bundle", folder)
        (folder / "python/site").mkdir(parents=True)
        (folder / "sitecustomize.py").rename(folder / "python/site/sitecustomize.py")
        (folder / "revision").write_text("made-up")
        self.script("gpu/with-gpu", 'shift; export DRIVER=simulated; exec "$@"')
        self.script("good-python", "echo Python 3.12 with torch")
        self.script("bad-python", "echo No module named torch; exit 1")

    def script(self, name, body):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def start(self, plan, *options, gpus=ONE_GPU, python="./good-python"):
        self.script("gpu/count-gpus", f"echo '{gpus}'")
        (self.folder / "plan.py").write_text(PLAN.format(plan))
        command = [sys.executable, "run", "--python", python, *options]
        # The runner keeps the driver open, which this test must not do with a real one.
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(self.folder)}
        return subprocess.Popen(command, cwd=self.folder, env=environment)

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).wait(WAIT_LIMIT)

    def result(self, name="summary"):
        with tarfile.open(self.folder / "gpu-results.tar.gz") as archive:
            found = (archive.extractfile(m).read() for m in archive if name in m.name)
            return b"".join(found).decode()

    def outcomes(self):
        """Returns the outcome of each step, from the list that ends the summary."""
        lines = self.result().rpartition("\n\n")[2].splitlines()
        return {line.split()[3].rstrip(":"): line.split()[0] for line in lines}


@pytest.fixture
def bundle(tmp_path):
    return Bundle(tmp_path / "a bundle")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def test_a_hang_leaves_its_tracebacks_and_loses_no_other_step(bundle):
    plan = f"""[Phase([
        Step("hang", [sys.executable, "-c", {HANGS_IN_A_CHILD!r}], 2),
        shell("fails", "echo the last words; exit 3"),
        shell("unmet", "echo no", must_match=["yes"]),
        shell("forbidden", "echo no", must_not_match=["no"]),
        Step("absent", ["./absent"], 60),
        shell("skips", "echo 'a.cpp:1: Skipped\\\\nfor a reason\\\\n[  PASSED  ] 0 tests.'"),
        shell("empty", "echo '[  PASSED  ] 0 tests.'"),
        shell("two", "false", gpus=2),
        shell("real", 'echo a finding; test -z "$DRIVER"', shown=True),
    ], ends=1)]"""
    assert bundle.run(plan, "--require-gpu", "--jobs=1") == 1
    failed = dict.fromkeys(["hang", "fails", "unmet", "forbidden", "absent", "empty"], "FAILED")
    assert bundle.outcomes() == failed | {"skips": "skipped", "two": "skipped", "real": "passed"}
    summary = bundle.result()
    assert summary.startswith("FAILED: 1 passed, 2 skipped, 6 failed, 0 unfinished")
    for words in ("stuck_in_the_child", "the last words", "for a reason", "a finding"):
        assert words in summary
    wait_until(lambda: has_ended(bundle.result("hang").split()[1]))


def test_steps_run_side_by_side_and_a_failure_runs_again_alone(bundle):
    plan = """[Phase([
        shell("first", "touch a; until test -e b; do sleep .01; done", 20),
        shell("second", "touch b; until test -e a; do sleep .01; done", 20),
        shell("flaky", "test -e c || ! touch c"),
    ], ends=1)]"""
    assert bundle.run(plan, "--jobs=2") == 1
    assert bundle.outcomes() == {"first": "passed", "second": "passed", "flaky": "FAILED"}
    assert "flaky: exit status 1; it passed alone" in bundle.result()


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ({"gpus": NO_GPU}, "there is no libcuda"),
        ({"gpus": "2 x Simulated GPU 0, CUDA 13.0"}, "no real GPU"),
        ({"python": "./bad-python"}, "No module named torch"),
    ],
)
def test_a_required_gpu_is_never_replaced_or_skipped(bundle, host, words):
    plan = '[Phase([shell("torch", "touch ran", needs_torch=True)], ends=1)]'
    assert bundle.run(plan, "--require-gpu", **host) == 1
    assert words in bundle.result() and not (bundle.folder / "ran").exists()


def test_without_a_gpu_everything_runs_on_the_simulation_and_says_so(bundle):
    plan = """[Phase([shell("two", 'test "$DRIVER" = simulated', gpus=2)], ends=1)]"""
    assert bundle.run(plan, gpus=NO_GPU) == 0
    assert bundle.outcomes() == {"two": "passed"} and "SIMULATED" in bundle.result()


def test_a_slow_phase_gives_way_and_goes_on_after_the_others(bundle):
    plan = """[
        Phase([shell("slow", "test -e later || sleep 60")], ends=0.02),
        Phase([shell("later", "touch later")], ends=1),
    ]"""
    assert bundle.run(plan, "--seconds=50") == 0


@pytest.mark.parametrize(("mode", "status"), [([], 1), (["--quick"], 0)])
def test_running_out_of_time_fails_only_a_full_run(bundle, mode, status):
    plan = '[Phase([shell("fast", "true"), shell("slow", "sleep 60")], ends=1)]'
    assert bundle.run(plan, "--seconds=3", *mode) == status
    assert bundle.outcomes() == {"fast": "passed", "slow": "unfinished"}


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_its_results(bundle, stop):
    plan = """[Phase([
        shell("fast", "true"), shell("slow", "echo $$ >part; mv part pid; exec sleep 60")
    ], ends=1, alone=True)]"""
    runner = bundle.start(plan)
    wait_until((bundle.folder / "pid").exists)
    step = int((bundle.folder / "pid").read_text())
    runner.send_signal(stop)
    assert runner.wait(WAIT_LIMIT) != 0
    if stop == signal.SIGKILL:
        os.kill(step, signal.SIGKILL)
    wait_until(lambda: has_ended(step))
    assert bundle.result().startswith("FAILED: 1 passed, 0 skipped, 0 failed, 1 unfinished")
