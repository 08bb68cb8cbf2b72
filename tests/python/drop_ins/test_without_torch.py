# SPDX-License-Identifier: Apache-2.0
"""`tensorlease.multiprocessing` works in an interpreter that has no torch, and no numpy."""

import subprocess
import venv
from pathlib import Path

import numpy
import pytest
from support import WAIT_LIMIT

import tensorlease

PROGRAM = """
import importlib.util, multiprocessing, sys
import tensorlease
from tensorlease.multiprocessing import *
import tensorlease.multiprocessing as mp

def echo(queue, end):
    end.send(queue.get(timeout=60))

if __name__ == "__main__":
    is_ours, message = sys.argv[1] != "1", [1, "two"]
    if importlib.util.find_spec("numpy"):
        import numpy
        message = numpy.arange(100_000)
    for method in "fork", "spawn", "forkserver":
        context = get_context(method)
        queue, (ours, theirs) = context.JoinableQueue(), context.Pipe()
        assert type(queue).__module__.startswith("tensorlease") == is_ours
        child = context.Process(target=echo, args=(queue, theirs))
        child.start()
        queue.put(message)
        assert ours.poll(60) and list(ours.recv()) == list(message)
        child.join(60)
        with context.Pool(1) as pool:
            assert pool.apply_async(len, [message]).get(60) == len(message)
    assert set(mp.__all__) == set(multiprocessing.__all__) and "torch" not in sys.modules
    assert mp.connection is multiprocessing.connection
    try:
        mp.spawn
    except AttributeError as error:
        print(error)
"""


@pytest.mark.parametrize(("has_numpy", "disable"), [(False, ""), (True, ""), (False, "1")])
def test_queues_pipes_and_pools_need_no_torch(tmp_path, has_numpy, disable):
    venv.create(tmp_path / "venv", symlinks=True)
    (tmp_path / "program.py").write_text(PROGRAM)
    # A folder that happens to have torch's name is no torch.
    (tmp_path / "torch").mkdir()
    (tmp_path / "tensorlease").symlink_to(Path(tensorlease.__file__).parent)
    for folder in Path(numpy.__file__).parents[1].glob("numpy*") if has_numpy else ():
        (tmp_path / folder.name).symlink_to(folder)
    result = subprocess.run(
        [tmp_path / "venv/bin/python", "-E", tmp_path / "program.py", disable],
        env={"TENSORLEASE_DISABLE": disable},
        capture_output=True,
        text=True,
        timeout=2 * WAIT_LIMIT,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "multiprocessing.spawn needs torch" in result.stdout
