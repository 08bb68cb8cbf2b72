# SPDX-License-Identifier: Apache-2.0
"""Makes the loaders that are compared, and measures them. Each trial runs in a new process."""

import contextlib
import time

import torch
from spdl.dataloader import get_pytorch_dataloader
from usage import cpu_seconds, memory, process_tree
from workloads import Repeated

import tensorlease.torch

WORKERS = 2
WARM_UP_BATCHES = 8

OURS = "tensorlease"
STRATEGIES = ("file_descriptor", "file_system")
STOCK = [f"torch, {strategy}" for strategy in STRATEGIES]
SPDL = [f"SPDL, {strategy}" for strategy in STRATEGIES]


@contextlib.contextmanager
def loader_of(side, dataset, **options):
    options = {"num_workers": WORKERS, **options}
    if side == OURS:
        yield tensorlease.torch.DataLoader(dataset, **options)
        return
    torch.multiprocessing.set_sharing_strategy(side.split(", ")[1])
    if side in STOCK:
        yield torch.utils.data.DataLoader(dataset, **options)
        return
    loader = get_pytorch_dataloader(dataset, in_order=True, **options)
    try:
        yield loader
    finally:
        loader._shmem.unlink()


def _loader_for(side, workload):
    options = {"batch_size": workload.batch_size, "collate_fn": workload.collate_fn}
    return loader_of(side, workload.dataset, **options)


def stream(side, workload, seconds):
    """Returns batches a second, and CPU seconds a sample, once the workers have warmed up."""
    with _loader_for(side, workload) as loader:
        for number, batch in enumerate(loader):
            workload.check(batch, number)
            count = number + 1 - WARM_UP_BATCHES
            if count == -WORKERS:
                processes = process_tree()
            elif count == 0:
                cpu, start = cpu_seconds(processes), time.monotonic()
            # Workers tend to finish together, so the clock stops after a batch from each.
            elif count > 0 and count % WORKERS == 0 and time.monotonic() - start >= seconds:
                rate = count / (time.monotonic() - start)
                return rate, (cpu_seconds(processes) - cpu) / (count * workload.batch_size)
    raise AssertionError("the dataset ran out")


def first_batch(side, workload):
    """Returns the seconds to make a loader and get a batch, which for ours include a new domain."""
    start = time.monotonic()
    with _loader_for(side, workload) as loader:
        for batch in loader:
            workload.check(batch, 0)
            return (time.monotonic() - start,)
    raise AssertionError("the dataset is empty")


def growth_over_a_pass(make_list, count):
    """Returns the summed PSS's growth while 4 workers read every string, and a copy's size."""
    before = memory(process_tree())
    strings = make_list(f"train/n{n % 1000:08}/n{n % 1000:08}_{n:010}.JPEG" for n in range(count))
    size = getattr(strings, "nbytes", None) or memory(process_tree()) - before
    options = {"num_workers": 4, "batch_size": 1000, "persistent_workers": True}
    with loader_of(OURS, strings, collate_fn=len, **options) as loader:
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
    options = {"batch_size": workload.batch_size, "collate_fn": workload.collate_fn}
    kept, history = [], []
    with loader_of(side, dataset, **options) as training:
        for _ in range(count):
            with loader_of(side, dataset, persistent_workers=True, **options) as evaluation:
                kept.append(evaluation)
            for loader in (training, evaluation):
                for number, batch in enumerate(loader):
                    workload.check(batch, number)
            processes = process_tree()
            used = {"descriptors": sum(p.num_fds() for p in processes), "processes": len(processes)}
            if side == OURS:
                shared = tensorlease.Domain().stats().committed_bytes
                used["memory"] = (memory(processes, "Pss_Anon") + shared) / 1e6
            history.append(used)
    return history
