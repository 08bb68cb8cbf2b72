# SPDX-License-Identifier: Apache-2.0
"""Tests what a steady flow of torch's CUDA tensors costs, in memory and in driver calls."""

import collections
import multiprocessing
import os
import re
from pathlib import Path

import pytest
from on_torch import (
    IS_SIMULATED,
    OURS,
    Cue,
    driver_calls,
    filled,
    get,
    live,
    needs_simulation,
    routes,
    together,
    torch,
    upload,
    values,
)

pytestmark = pytest.mark.filterwarnings("default")

MIB = 1 << 20
# These calls wait for the GPU, or take the driver from tens of microseconds to milliseconds.
SLOW_CALL = re.compile(
    "Synchronize|Ipc(Open|Close)|Create|Destroy|Alloc$|Free|Register|Unregister|Map|Unmap"
    "|ShareableHandle"
)


def resources():
    resident = re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    found = {
        "host bytes": int(resident[1]) << 10,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "torch's bytes": torch.cuda.memory_reserved(),
    }
    if IS_SIMULATED:
        found["device bytes"] = live("bytes")
        found["events"] = live("events") + live("imported_events")
        found["mappings"] = live("imports") + live("mappings") + live("registrations")
    return found


def check_flat(before, after):
    """The slack is for tensors in flight. A leak of 200 bytes or one event in 100 exceeds it."""
    slack = {
        "host bytes": 16 * MIB,
        "descriptors": 16,
        "torch's bytes": 32 * MIB,
        "device bytes": 32 * MIB,
        "events": 500,
        "mappings": 20,
    }
    grown = {key: after[key] - before[key] for key in before}
    assert all(grown[key] <= slack[key] for key in grown), grown


@routes(*OURS)
def test_memory_stays_flat_over_100_000_tensors(new_queue):
    queue, messages, width, warm = new_queue(4), 2000, 50, 200

    def produce():
        rows = upload(torch.arange(messages * width).unsqueeze(1).repeat(1, 128))
        for number, message in enumerate(rows.view(messages, width, 128)):
            if number == warm:
                before = resources()
            queue.put([row.clone() for row in message])
        check_flat(before, resources())

    def consume():
        for number in range(messages):
            if number == warm:
                before = resources()
            message = get(queue)
            assert len(message) == width
            assert values(message[number % width]) == {number * width + number % width}
        check_flat(before, resources())

    together(produce, consume)


@needs_simulation
@routes(*OURS, "stock")
def test_only_stock_torch_makes_slow_driver_calls_for_each_message(new_queue, request):
    """With `-s`, this prints the calls of one message, which is received, read and dropped."""
    queue, warm, counted = new_queue(), 50, 200
    dropped, results = Cue(), multiprocessing.get_context("fork").Queue()

    def count(side, step):
        for number in range(warm + counted):
            if number == warm:
                before = collections.Counter(driver_calls())
            step()
        results.put((side, collections.Counter(driver_calls()) - before))

    def produce():
        source = filled(1)
        count("send", lambda: (queue.put(source.clone()), dropped.wait()))

    def consume():
        target = filled(0)

        def receive():
            target.copy_(get(queue))
            dropped.give()

        count("receive", receive)
        assert values(target) == {1}

    together(produce, consume)
    slow = collections.Counter()
    for side, calls in sorted(get(results) for _ in range(2)):
        each = {name: round(total / counted, 2) for name, total in calls.items()}
        print(f"\n{request.node.callspec.id}, {side}: {each}")
        slow.update({name: total for name, total in calls.items() if SLOW_CALL.search(name)})

    if request.node.callspec.id == "stock":
        for name in "cuEventCreate", "cuIpcOpenEventHandle", "cuIpcOpenMemHandle":
            assert slow[name] >= counted
        assert min(slow["cuIpcCloseMemHandle"], slow["cuStreamSynchronize"]) >= counted
    else:
        # A pool of events grows when more of them are pending than ever before.
        assert slow.pop("cuEventCreate", 0) <= counted // 10
        assert not slow
