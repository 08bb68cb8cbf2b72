# SPDX-License-Identifier: Apache-2.0
"""Measures publishing 1 GiB of weights after a pause, beside a copy into memory that is in use."""

import os
import statistics
import time

import torch
from processes import in_new_process
from rows import row

import tensorlease
import tensorlease.torch

LAYERS = 64
WIDTH = 2048
PAUSE_SECONDS = 6
ROUNDS = 3


def milliseconds(work, pause=0):
    time.sleep(pause)
    start = time.monotonic()
    work()
    return (time.monotonic() - start) * 1e3


def measure():
    """Returns the times of publishing and of copying after a pause, and those of other moments."""
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    weights = model.state_dict()
    private = {name: weight.clone() for name, weight in weights.items()}
    domain = tensorlease.Domain(f"bench-{os.getpid()}")

    def publish():
        tensorlease.torch.publish_state_dict(domain.catalog(), "weights", model)

    def copy():
        for name, weight in weights.items():
            private[name].copy_(weight)

    others = {"ours, the first time": milliseconds(publish)}
    others["ours, back to back"] = statistics.median(milliseconds(publish) for _ in range(5))
    others["ours, after the first pause"] = milliseconds(publish, PAUSE_SECONDS)
    rounds = [(milliseconds(publish, PAUSE_SECONDS), milliseconds(copy)) for _ in range(ROUNDS)]
    domain.trim()
    domain.reserve(sum(weight.nbytes for weight in weights.values()))
    others["ours, after reserve and a pause"] = milliseconds(publish, PAUSE_SECONDS)
    return *map(statistics.median, zip(*rounds, strict=True)), others


def after_a_pause():
    ours, copying, others = in_new_process(measure)
    return row(ours, copying, "a private copy", "ms", 1.5, references=others.items())


CASES = {"model-publish": after_a_pause}
