# SPDX-License-Identifier: Apache-2.0
"""Compares a native queue's cost for large objects with pickle's. Each shape has three rows.

time      `put` and `get`, against `pickle.dumps` and `pickle.loads`, in one process
sender    how far `put` or `dumps` raises a new process's peak of resident memory, shared included
receiver  the private and shared memory that a new process keeps for the result
"""

import ctypes
import gc
import os
import pickle
import re
import time
from functools import cache, partial
from pathlib import Path

import rows
from processes import in_new_process
from shapes import SHAPES
from turns import interleave, take_turns

import tensorlease

OURS, PICKLE = "native queue", "pickle"
TARGET = 2
MEMORY_ROUNDS = 3
# Growth below this many MiB is the allocators' noise, so a smaller figure is rounded up to it.
LEAST_MIB = 1


def open_queue():
    return tensorlease.Domain(f"bench-messages-{os.getpid()}").queue("messages")


def transport(side, queue):
    """Returns two functions: `send(obj)`, and `receive`, which takes what `send` returned."""
    if side == OURS:
        return queue.put, lambda _: queue.get_nowait()
    return partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL), pickle.loads


def time_trips(send, receive, obj, count):
    began = time.perf_counter()
    for _ in range(count):
        receive(send(obj))
    return (time.perf_counter() - began) / count


def measure_times(shape):
    obj, queue = SHAPES[shape](), open_queue()
    gc.freeze()
    timers = {side: partial(time_trips, *transport(side, queue), obj) for side in (OURS, PICKLE)}
    return interleave(timers, 1, rounds=5)


def resident_mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def trimmed_mib(field):
    ctypes.CDLL(None).malloc_trim(0)
    return resident_mib(field)


def receiver_growth(receive, sent, domain):
    before = trimmed_mib("RssAnon")
    _result = receive(sent)
    return trimmed_mib("RssAnon") - before + domain.stats().held.bytes / 2**20


def measure_memory(shape, side):
    obj, queue = SHAPES[shape](), open_queue()
    send, receive = transport(side, queue)
    # The first message of its kind imports modules and maps the queue.
    receive(send([obj[0], {1}] if shape.startswith("small") else {1}))
    gc.freeze()
    before = trimmed_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This write resets the peak.
    sent = send(obj)
    peak = resident_mib("VmHWM") - before
    kept = in_new_process(receiver_growth, receive, sent, queue.domain)
    return [max(peak, LEAST_MIB), max(kept, LEAST_MIB)]


@cache
def memory(shape):
    trial = partial(in_new_process, measure_memory, shape)
    return take_turns([OURS, PICKLE], MEMORY_ROUNDS, trial)


def time_row(shape):
    seconds = in_new_process(measure_times, shape)
    return rows.row(seconds[OURS] * 1e3, seconds[PICKLE] * 1e3, PICKLE, "ms", TARGET)


def memory_row(shape, index):
    mib = memory(shape)[index]
    return rows.row(mib[OURS], mib[PICKLE], PICKLE, "MiB", TARGET)


CASES = {}
for name in SHAPES:
    CASES[f"{name}-time"] = partial(time_row, name)
    CASES[f"{name}-sender"] = partial(memory_row, name, 0)
    CASES[f"{name}-receiver"] = partial(memory_row, name, 1)

if __name__ == "__main__":
    rows.main(CASES)
