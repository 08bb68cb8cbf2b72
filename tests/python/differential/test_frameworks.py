# SPDX-License-Identifier: Apache-2.0
"""Lightning, Hugging Face datasets, timm and TensorDict give stock torch's results on ours."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from support import WAIT_LIMIT

from differential.comparison import environment

NAMES = (
    "lightning_resume",
    "hugging_face_datasets",
    "timm_loader",
    "lightning_ddp_spawn",
    # This one goes last, since the import of tensorlease.multiprocessing cannot be undone.
    "tensordict_memmap",
)
SIDES = "stock", "ours"

pytestmark = pytest.mark.timeout(10 * WAIT_LIMIT)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Runs all the frameworks in one process for each side, which imports each of them once."""
    folders = {side: tmp_path_factory.mktemp(side) for side in SIDES}
    with contextlib.ExitStack() as stack:
        processes = []
        for side, folder in folders.items():
            process = subprocess.Popen(
                [sys.executable, "-m", "differential.frameworks", side, folder, *NAMES],
                env=environment(
                    HF_HOME=str(folder / "cache"),
                    HF_HUB_OFFLINE="1",
                    MASTER_ADDR="127.0.0.1",
                    GLOO_SOCKET_IFNAME="lo",
                    OMP_NUM_THREADS="1",
                ),
                stdout=stack.enter_context((folder / "log").open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(kill_if_running, process)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(4 * WAIT_LIMIT)
    for process, folder in zip(processes, folders.values(), strict=True):
        (folder / "status").write_text(str(process.returncode))
    return folders


def kill_if_running(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


def outcome(folder, name):
    path = folder / name / "outcome.json"
    assert path.exists(), (folder / "log").read_text()
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_framework_gives_the_results_of_stock_torch(folders, name):
    stock, ours = (outcome(folders[side], name) for side in SIDES)
    assert ours["result"] == stock["result"]
    assert (set(stock["in_domain"]), set(ours["in_domain"])) == ({False}, {True})


@pytest.mark.parametrize("side", SIDES)
def test_the_process_then_exits_cleanly(folders, side):
    assert (folders[side] / "status").read_text() == "0", (folders[side] / "log").read_text()
