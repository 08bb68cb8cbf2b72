# SPDX-License-Identifier: Apache-2.0
"""The interpreter exits with status 0, whatever its daemon threads are doing."""

import pytest
from support import run_script

# The slow finalizer makes sure that the threads ask for the GIL while the interpreter ends.
PROGRAM = """
import os, sys, threading, time
import tensorlease
{imports}

domain = tensorlease.Domain(f"test-{{os.getpid()}}")
queue, full, catalog = domain.queue("q"), domain.queue("full", capacity=1), domain.catalog()
full.put(None)

class Slow:
    def __getstate__(self):
        time.sleep(0.001)
        return [1]
    def __setstate__(self, state):
        time.sleep(0.001)
    def __index__(self):
        time.sleep(0.001)
        return 1
    def __fspath__(self):
        time.sleep(0.001)
        return "name"

class SlowToFree:
    def __del__(self, sleep=time.sleep):
        sleep(0.001)

class SlowFinalizer:
    def __del__(self, sleep=time.sleep):
        sleep(0.15)

def repeat(call, begun):
    begun.set()
    while True:
        eval(call)

for call in sys.argv[1:]:
    begun = threading.Event()
    threading.Thread(target=repeat, args=(compile(call, "", "eval"), begun), daemon=True).start()
    begun.wait(60)
time.sleep(0.05)
sys.finalizer = SlowFinalizer()
"""

WITHOUT_ARRAYS = {
    "pickling": ["queue.put([Slow(), bytearray(64)]), queue.get()"] * 4,
    "freeing": ["queue.put(SlowToFree()), queue.get()"] * 2,
    "waiting": [
        "domain.queue('empty').get()",
        "full.put(bytes(5000))",
        "catalog.wait('never')",
        "domain.topic('t').wait_for_subscribers(1)",
        "domain.check_no_leaks(600) if (held := domain.zeros(1, 'int8')) else None",
    ],
    "catalog": ["catalog.publish('entry', Slow()), catalog.get('entry')"] * 2,
    "arguments": ["domain.empty([Slow()], 'int8')", "domain.scope(Slow())", "domain.stats()"],
    "copying": ["domain.zeros(8 << 20, 'int8')", "domain.trim()"],
}


@pytest.mark.parametrize("calls", WITHOUT_ARRAYS.values(), ids=WITHOUT_ARRAYS)
def test_daemon_threads_inside_calls(calls):
    for _ in range(3):
        run_script(PROGRAM.format(imports=""), *calls)


def test_daemon_threads_that_pass_torch_tensors():
    calls = [
        "queue.put(torch.ones(1 << 18)), queue.get()",
        "shared.put(torch.ones(9)), shared.get()",
    ]
    imports = "import torch, tensorlease.multiprocessing as mp; shared = mp.Queue()"
    for _ in range(2):
        run_script(PROGRAM.format(imports=imports), *calls, *calls, OMP_NUM_THREADS="1")


def test_a_daemon_thread_that_is_in_torch_while_its_loader_starts():
    imports = """
import torch
from tensorlease.torch import DataLoader

class Endless:
    def __iter__(self):
        while True:
            torch.ones(1 << 16).sum()
"""
    call = "iter(DataLoader([0], batch_sampler=Endless()))"
    run_script(PROGRAM.format(imports=imports), call, OMP_NUM_THREADS="1")
