# SPDX-License-Identifier: Apache-2.0
"""Measures `Queue.take` against `Queue.get`, and counts the tasks that kills lose."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import sides
import torch
from processes import TIMEOUT, end_with_parent, in_new_process
from rows import row
from turns import interleave

import tensorlease

KILLS = 10_000
BACKLOG = 1024


def new_tensor(domain):
    return domain.empty(1024, torch.float32)


class Link:
    def __init__(self):
        self.queue = tensorlease.Domain().queue("bench")

    def open(self, _):
        return self.queue


def send(queue, count):
    domain = queue.domain
    for _ in range(count):
        queue.put(new_tensor(domain))


def get(queue, count):
    for _ in range(count):
        queue.get()


def take(queue, count):
    for _ in range(count):
        with queue.take():
            pass


def rates_of_draining(make_message):
    """Times the receiver alone, so that no sender's cost hides the difference."""
    queue = tensorlease.Domain().queue("backlog", capacity=BACKLOG)

    def drain(receive, count):
        rounds, seconds = count // BACKLOG, 0.0
        for _ in range(rounds):
            for _ in range(BACKLOG):
                queue.put(make_message(queue.domain))
            began = time.perf_counter()
            receive(queue, BACKLOG)
            seconds += time.perf_counter() - began
        return seconds / (rounds * BACKLOG)

    times = interleave(
        {"take": partial(drain, take), "get": partial(drain, get)}, BACKLOG, rounds=5
    )
    return {name: 1 / seconds for name, seconds in times.items()}


def against_get():
    times = sides.compare({"take": (Link, send, take), "get": (Link, send, get)}, 64)
    references = [
        (f"{name} alone, {kind}", rate)
        for kind, make_message in (("tensors", new_tensor), ("integers", lambda _: 1))
        for name, rate in in_new_process(rates_of_draining, make_message).items()
    ]
    return row(1 / times["take"], 1 / times["get"], "get", "/s", 0.5, "higher", references)


def lost_in_kills():
    command = [sys.executable, Path(__file__).with_name("task_kills.py"), str(KILLS)]
    output = subprocess.check_output(command, timeout=5 * TIMEOUT, preexec_fn=end_with_parent)
    counts = json.loads(output)
    if counts["tasks taken again"] == 0:
        raise AssertionError(f"no kill hit a task: {counts}")
    return row(counts.pop("lost"), KILLS, "kills", "counted", 0, references=counts.items())


CASES = {"take": against_get, "take-kills": lost_in_kills}
