# SPDX-License-Identifier: Apache-2.0
"""Measures the CPU time that loading takes for 3 trainers that all read the same photographs."""

import contextlib
import os
from functools import partial

import photographs
import torch
import turns
from processes import Worker, call_all
from rows import row
from usage import cpu_at_rest, cpu_seconds, process_tree

import tensorlease.torch

TRAINERS = 3
WORKERS = 2
ROUNDS = 5
BATCHES = 6
"""Each trainer takes this many batches in a round."""

OURS = "one served loader"
SEPARATE = {
    "3 of tensorlease's loaders": (tensorlease.torch.DataLoader, WORKERS),
    "3 of torch's, no workers": (torch.utils.data.DataLoader, 0),
    "3 of torch's, 2 workers each": (torch.utils.data.DataLoader, WORKERS),
}


def make_loader(workload, kind, workers):
    return kind(workload.dataset, batch_size=workload.batch_size, num_workers=workers)


class Trainer:
    def __init__(self, workload, make_batches):
        self._workload, self._batches = workload, enumerate(make_batches())

    def take(self):
        for _ in range(BATCHES):
            number, batch = next(self._batches)
            self._workload.check(batch, number)


class Side:
    def __init__(self, stack, start_trainers):
        others = process_tree()
        self._trainers = start_trainers(stack)
        call_all(self._trainers, Trainer.take)
        self._processes = [process for process in process_tree() if process not in others]
        cpu_at_rest(self._processes)

    def cpu_of_a_round(self):
        before = cpu_seconds(self._processes)
        call_all(self._trainers, Trainer.take)
        return (cpu_at_rest(self._processes) - before,)


def start_trainers(workload, make_batches, stack):
    make = partial(Trainer, workload, make_batches)
    return [stack.enter_context(Worker(make)) for _ in range(TRAINERS)]


def start_served(workload, stack):
    name = f"bench-{os.getpid()}"

    def serve():
        loader = make_loader(workload, tensorlease.torch.DataLoader, WORKERS)
        tensorlease.serve(tensorlease.Domain(name), "jpeg", loader, trainers=TRAINERS, epochs=1)

    # `serve` returns once its trainers have left.
    stack.enter_context(Worker(serve))
    return start_trainers(
        workload, lambda: tensorlease.ServedLoader(tensorlease.Domain(name), "jpeg"), stack
    )


def loading_cpu():
    workload = photographs.workload()
    starters = {OURS: partial(start_served, workload)}
    for name, options in SEPARATE.items():
        starters[name] = partial(start_trainers, workload, partial(make_loader, workload, *options))
    with contextlib.ExitStack() as stack:
        sides = {name: Side(stack, start) for name, start in starters.items()}
        (cpu,) = turns.take_turns(sides, ROUNDS, lambda name: sides[name].cpu_of_a_round())
    cpu = {name: seconds * 1e3 / (BATCHES * workload.batch_size) for name, seconds in cpu.items()}
    peer, *others = sorted(SEPARATE, key=cpu.get)
    references = [(name, cpu[name]) for name in others]
    return row(cpu[OURS], cpu[peer], peer, "ms/image", 0.4, references=references)


CASES = {"sweep-cpu": loading_cpu}
