# SPDX-License-Identifier: Apache-2.0
"""Tests the end of a process that has used a GPU: a kill beside its forks, and Python's exit."""

import os
import signal
import time
from pathlib import Path

import pytest
from driver import hold_up
from on_torch import Cue, filled, get, launch, routes, torch
from support import WAIT_LIMIT, kill, run_script

import tensorlease.multiprocessing as mp

pytestmark = pytest.mark.filterwarnings("default")


def test_a_forked_child_does_not_keep_its_killed_parent_alive(default_domain):
    holding, orphan = Cue(), mp.Value("i")

    def train():
        filled(1)  # Only torch has started CUDA.
        if (child := os.fork()) == 0:
            time.sleep(WAIT_LIMIT)
            os._exit(0)
        orphan.value = child
        _tensor = default_domain.zeros(1 << 20, torch.uint8)
        holding.give()
        time.sleep(WAIT_LIMIT)

    trainer = launch(train)
    holding.wait()
    try:
        assert default_domain.stats().held.bytes >= 1 << 20
        trainer.kill()
        default_domain.check_no_leaks(timeout=10)
    finally:
        os.kill(orphan.value, signal.SIGKILL)
    kill(trainer)


@routes("native")
def test_a_stuck_stream_that_sent_nothing_does_not_delay_a_childs_exit(new_queue):
    queue = new_queue()

    def produce():
        queue.put(filled(1))
        get(queue)
        hold_up(torch.cuda.Stream().cuda_stream)

    child = launch(produce)
    child.join(15)  # The stream is stuck for twice as long.
    assert child.exitcode == 0


# The last hold on an array ends in the last exit handler, which then keeps the GIL. So a background
# thread that asks for the GIL to destroy the keep-alive gets it from a finalizing interpreter.
EXIT = """
    import atexit, sys, time, types

    def drop_and_keep_the_gil():
        sys.setswitchinterval(100)
        shared.clear()
        end = time.monotonic() + 0.2
        while time.monotonic() < end:
            pass

    class Lingers:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)

    atexit.register(drop_and_keep_the_gil)
    import tensorlease
    {make}

    sys.modules["late"] = types.ModuleType("late")
    sys.modules["late"].lingers = Lingers()
    shared = [tensorlease.Domain().share(make())]
    print("done")
"""
ARRAYS = {
    "torch": "import torch; make = lambda: torch.empty(8, device='cuda')",
    "dlpack": "from driver import Array; make = lambda: Array.allocate(8)",
}


@pytest.mark.parametrize("library", ARRAYS)
def test_keep_alives_that_end_during_pythons_exit_do_not_abort_it(library):
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    assert run_script(EXIT.format(make=ARRAYS[library]), PYTHONPATH=path) == "done\n"
