# SPDX-License-Identifier: Apache-2.0
"""Kills busy takers at random moments, and prints what became of their tasks.

This is a program of its own because it forks much faster without torch.
"""

import contextlib
import json
import os
import random
import signal
import sys
import time
from queue import Empty, Full

import numpy as np
from processes import TIMEOUT, end_with_parent

import tensorlease

TAKERS = 2
MOST_TASKS = 1 << 22


def work(queue, results, attempts, timeout):
    with contextlib.suppress(tensorlease.ClosedError):
        while True:
            task = queue.take(timeout)
            with task as (number, values):
                results[number] = values.sum()
                attempts[number] = task.attempt


def start_taker(*arguments):
    ready, readied = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            end_with_parent()
            os.close(readied)
            with contextlib.suppress(Empty):
                work(*arguments)
        finally:
            os._exit(1)
    os.close(readied)
    os.read(ready, 1)
    os.close(ready)
    return pid


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    if os.waitpid(pid, 0)[1] != signal.SIGKILL:
        raise AssertionError("a taker ended before it was killed")


def main(kills):
    rng, domain = random.Random(1), tensorlease.Domain()
    queue = domain.queue("tasks", max_attempts=1000)
    results, attempts = domain.zeros(MOST_TASKS, np.int64), domain.zeros(MOST_TASKS, np.int16)
    arguments = queue, results, attempts, TIMEOUT
    takers, sent = [start_taker(*arguments) for _ in range(TAKERS)], 0
    for _ in range(kills):
        until = time.monotonic() + rng.uniform(0, 0.001)
        with contextlib.suppress(Full):
            while time.monotonic() < until:
                queue.put((sent, np.full(512, sent + 1)), timeout=0.001)
                sent += 1
        kill(takers.pop(rng.randrange(TAKERS)))
        takers.append(start_taker(*arguments))
    for pid in takers:
        kill(pid)
    queue.close()
    work(*arguments)
    lost = results[:sent] != 512 * np.arange(1, sent + 1)
    again = attempts > 1
    print(
        json.dumps({"lost": int(lost.sum()), "tasks": sent, "tasks taken again": int(again.sum())})
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
