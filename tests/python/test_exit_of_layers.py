# SPDX-License-Identifier: Apache-2.0
"""The exit status is 0 while threads are inside loaders, pools, served loaders and relays."""

import os
import subprocess
import sys
import textwrap

import pytest
from support import WAIT_LIMIT

PRELUDE = """
import os, random, sys, threading, time, torch, tensorlease
import tensorlease.multiprocessing as mp
from tensorlease.torch import DataLoader
torch.set_num_threads(1)
is_at_work = threading.Event()

class Slow:
    def __reduce__(self):
        time.sleep(0.001)
        return time.sleep, (0.001,)

def forever(function):
    def loop():
        while True:
            function()
    threading.Thread(target=loop, daemon=True).start()

def consume(items):
    for _ in items:
        is_at_work.set()

# Each child is one trial, and saves the import of torch.
for trial in range(4):
    if (child := os.fork()) == 0:
        break
    assert os.waitpid(child, 0)[1] == 0
else:
    sys.exit()
# A fork server would import torch again, so only the first trial has the default start method.
if trial:
    mp.set_start_method("fork")
"""

ENDING = f"""
assert is_at_work.wait({WAIT_LIMIT})
time.sleep(random.Random(trial).random() / 20)
"""

PROGRAMS = {
    "loader": """
        loader = DataLoader([(torch.ones(9), Slow())] * 9, None, num_workers=1)
        forever(lambda: consume(loader))
        forever(lambda: next(iter(loader)))
        """,
    "served loader": """
        domain = tensorlease.Domain()
        batches = [(torch.ones(9), Slow())] * 9
        forever(lambda: tensorlease.serve(domain, "data", batches, timeout=99))
        forever(lambda: consume(tensorlease.ServedLoader(domain, "data")))
        """,
    "pool and queues": """
        pool, tasks, results = mp.Pool(1), mp.JoinableQueue(), mp.SimpleQueue()
        forever(lambda: consume(pool.imap(list, [(torch.ones(9), Slow())] * 9)))
        forever(lambda: (tasks.put(Slow()), tasks.join()))
        forever(lambda: (results.put((tasks.get(), Slow())), tasks.task_done()))
        forever(results._reader.recv)
        """,
    "a pool's caller that goes on in torch": """
        pool = mp.Pool(1)
        def call_and_go_on():
            pool.apply(int)
            consume(torch.ones(9) for _ in iter(int, 1))
        forever(call_and_go_on)
        """,
    "relay": """
        import torch.distributed as dist
        from tensorlease.distributed import relay
        rank = int(os.fork() == 0)
        store = dist.FileStore(f"{sys.argv[1]}/store-{trial}")
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        queue = tensorlease.Domain().queue("queue", capacity=2)
        running = relay(queue, src=1)
        if rank == 1:
            forever(lambda: queue.put(torch.ones(1 << 18)))
            try:
                running.wait()
            finally:
                os._exit(0)
        forever(lambda: consume(queue))
        forever(running.wait)
        """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_daemon_threads_do_not_disturb_the_exit(name, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(PROGRAMS[name]) + ENDING, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=2 * WAIT_LIMIT,
    )
    assert result.returncode == 0, result.stderr
