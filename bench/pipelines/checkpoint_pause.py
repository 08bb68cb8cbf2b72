# SPDX-License-Identifier: Apache-2.0
"""Measures how long a trainer pauses to save 1 GiB in 3,000 tensors, every 10 s."""

import os
import resource
import statistics
import tempfile
import time
from functools import cache

import torch
import torch.distributed.checkpoint as dcp
import turns
from processes import in_new_process
from rows import row
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorlease.torch

TENSORS = 3000
ELEMENTS = (1 << 30) // 4 // TENSORS
PAUSE_SECONDS = 10
ROUNDS = 3
DESCRIPTORS = 256

OURS, COPY, TORCH_SAVE = "ours", "a warm copy", "torch.save to /dev/shm"
ASYNC_SAVE, REUSED = "async_save", "async_save with a reused DefaultStager"
STAGED = "async_save with our stager"


def milliseconds(work):
    """Times the call, and then waits for what it has left to the background."""
    start = time.monotonic()
    finish = work()
    elapsed = time.monotonic() - start
    if finish is not None:
        finish()
    return elapsed * 1e3


def trial(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    state = {f"layer.{index}.weight": torch.full([ELEMENTS], 0.5) for index in range(TENSORS)}
    private = [tensor.clone() for tensor in state.values()]
    domain = tensorlease.Domain(f"bench-{os.getpid()}")
    checkpoints = tensorlease.torch.Checkpointer(domain, "run", folder, keep=1)
    staging = tensorlease.torch.Checkpointer(domain, "staged")
    reused = DefaultStager(StagingOptions(False, False, False, False))

    def save():
        checkpoints.save(1, state)
        return checkpoints.wait

    def copy():
        for target, source in zip(private, state.values(), strict=True):
            target.copy_(source)

    def async_save(stager=None):
        path = f"{folder}/dcp"
        return dcp.async_save(state, checkpoint_id=path, no_dist=True, async_stager=stager).result

    sides = {
        OURS: save,
        COPY: copy,
        ASYNC_SAVE: async_save,
        REUSED: lambda: async_save(reused),
        STAGED: lambda: async_save(staging.stager(1)),
        TORCH_SAVE: lambda: torch.save(state, f"{folder}/state.pt"),
    }
    # Each of our two snapshots, and the reused stager's copy, needs new pages once.
    first = statistics.mean(milliseconds(save) for _ in range(2))
    for _ in range(2):
        staging.save(1, state)
    reused.stage(state)
    times = {name: [] for name in sides}
    last_save = time.monotonic()
    for name in turns.in_turn(sides, ROUNDS):
        if name == OURS:
            time.sleep(max(0, last_save + PAUSE_SECONDS - time.monotonic()))
        times[name].append(milliseconds(sides[name]))
        if name == OURS:
            last_save = time.monotonic()
    assert all(map(torch.equal, checkpoints.load()[1].values(), state.values()))
    return {name: statistics.median(each) for name, each in times.items()}, first


@cache
def measure():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return in_new_process(trial, folder, timeout=600)


def against_a_copy():
    times, first = measure()
    references = [(TORCH_SAVE, times[TORCH_SAVE]), ("ours, the first two times", first)]
    return row(times[OURS], times[COPY], COPY, "ms", 1.5, references=references)


def against_async_save():
    times, _ = measure()
    references = [(name, times[name]) for name in (REUSED, STAGED)]
    return row(times[OURS], times[ASYNC_SAVE], ASYNC_SAVE, "ms", 0.25, references=references)


CASES = {"checkpoint-pause": against_a_copy, "checkpoint-vs-async": against_async_save}
