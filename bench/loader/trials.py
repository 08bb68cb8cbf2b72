# SPDX-License-Identifier: Apache-2.0
"""Measures one loader in one process: its speed, its first batch, and the memory that it keeps."""

import itertools
import time
from typing import NamedTuple

import loaders
from loaders import OURS, WORKERS
from usage import cpu_seconds, memory, process_tree
from workloads import Repeated

import tensorlease

WARM_UP_SECONDS = 0.25


class Speed(NamedTuple):
    rate: float
    """Batches a second."""
    cpu: float | None = None
    """The CPU seconds of all processes for each batch, where they are measured."""


def checked(loader, workload):
    """Yields after each batch, which it has read and dropped."""
    batches = iter(loader)
    for number in itertools.count():
        workload.check(next(batches), number)
        yield


def _take_for(seconds, batches):
    """Takes batches for at least this time, and returns how many, and the time that they took."""
    start = time.monotonic()
    for count, _ in enumerate(batches, 1):
        # Workers tend to finish together, so the clock stops after a batch from each.
        if count % WORKERS == 0 and (taken := time.monotonic() - start) >= seconds:
            return count, taken
    raise AssertionError("the dataset ran out")


def stream(side, workload, seconds):
    """Returns the speed of a loader whose consumer never pauses, once it has warmed up."""
    with side.open(workload.dataset, **workload.options) as loader:
        batches = checked(loader, workload)
        _take_for(0, batches)
        # Batches pile up while the processes are listed, and the warm-up takes those.
        processes = process_tree()
        _take_for(WARM_UP_SECONDS, batches)
        cpu = cpu_seconds(processes)
        count, taken = _take_for(seconds, batches)
        return Speed(count / taken, (cpu_seconds(processes) - cpu) / count)


def first_batch(side, workload):
    """Returns the seconds to make a loader and get a batch, which for ours include a new domain."""
    start = time.monotonic()
    with side.open(workload.dataset, **workload.options) as loader:
        batches = checked(loader, workload)
        next(batches)
        return time.monotonic() - start


def growth_over_a_pass(make_list, count):
    """Returns the summed PSS's growth while 4 workers read every string, and a copy's size."""
    before = memory(process_tree())
    strings = make_list(f"train/n{n % 1000:08}/n{n % 1000:08}_{n:010}.JPEG" for n in range(count))
    size = getattr(strings, "nbytes", None) or memory(process_tree()) - before
    options = {"num_workers": 4, "batch_size": 1000, "persistent_workers": True}
    with loaders.ours().open(strings, collate_fn=len, **options) as loader:
        batches = iter(loader)
        seen = sum(next(batches) for _ in range(loader.num_workers))
        before = memory(process_tree())
        if seen + sum(batches) != count:
            raise AssertionError("strings are missing")
        return memory(process_tree()) - before, size


def epochs(side, workload, count):
    """Returns the descriptors, processes and memory in use after each epoch.

    The loop keeps its old loaders alive.
    """
    dataset = Repeated(workload.dataset.samples, length=8 * workload.batch_size)
    kept, history = [], []
    with side.open(dataset, **workload.options) as training:
        for _ in range(count):
            with side.open(dataset, persistent_workers=True, **workload.options) as evaluation:
                kept.append(evaluation)
            for loader in (training, evaluation):
                for number, batch in enumerate(loader):
                    workload.check(batch, number)
            processes = process_tree()
            used = {"descriptors": sum(p.num_fds() for p in processes), "processes": len(processes)}
            if side.family == OURS:
                shared = tensorlease.Domain().stats().committed_bytes
                used["memory"] = (memory(processes, "Pss_Anon") + shared) / 1e6
            history.append(used)
    return history
