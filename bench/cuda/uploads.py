# SPDX-License-Identifier: Apache-2.0
"""Measures loaders whose pinned batches are uploaded with `non_blocking=True`."""

import contextlib
import os
import time
from functools import partial

import torch
from processes import Worker, call_all
from turns import take_turns

OURS, BARE = "tensorlease", "bare pinned copy"
BATCH, IMAGE, IMAGES = 64, (3, 224, 224), 97
# A worker stacks a fraction of what the bus can carry, so a loader needs most of the cores.
WORKERS = max(2, min(12, len(os.sched_getaffinity(0)) - 4))
PREFETCHED = 2 * WORKERS
UPLOADS_IN_FLIGHT = 2


def _values_in(batch_number):
    return (BATCH * batch_number + torch.arange(BATCH)) % IMAGES


class Images(torch.utils.data.Dataset):
    """The images are ready in memory, and each is filled with its number."""

    def __init__(self):
        self._images = [torch.full(IMAGE, float(number)) for number in range(IMAGES)]

    def __getitem__(self, index):
        return self._images[index % IMAGES]


class Epoch:
    """A sampler whose length can change between epochs."""

    batches = 0

    def __iter__(self):
        return iter(range(BATCH * self.batches))


def _loader(kind):
    epoch = Epoch()
    options = {"num_workers": WORKERS, "pin_memory": True, "persistent_workers": True}
    loader = kind(Images(), BATCH, sampler=epoch, **options)

    def batches(count):
        epoch.batches = count
        return enumerate(loader)

    return batches


def _ours():
    import tensorlease.torch

    return _loader(tensorlease.torch.DataLoader)


def _stock(strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    return _loader(torch.utils.data.DataLoader)


def _bare():
    images = Images()
    pinned = [torch.stack([images[int(k)] for k in _values_in(n)]).pin_memory() for n in range(2)]
    return lambda count: ((n % 2, pinned[n % 2]) for n in range(count))


STOCK = {f"torch, {name}": partial(_stock, name) for name in ("file_descriptor", "file_system")}
SIDES = {OURS: _ours, **STOCK, BARE: _bare}


def _rate(batches, count):
    """Times `count` batches in the middle of an epoch, when the workers are in a steady state."""
    total = PREFETCHED + count + PREFETCHED
    ends = torch.empty(total, 1, device="cuda")
    events = [torch.cuda.Event() for _ in range(UPLOADS_IN_FLIGHT)]
    numbers, moments = [], []
    for step, (number, batch) in enumerate(batches(total)):
        if step == 0 and not batch.is_pinned():
            raise AssertionError("the batch is not pinned")
        uploaded = batch.to("cuda", non_blocking=True)
        # The last value is the one that a batch which was reused too early would spoil.
        ends[step].copy_(uploaded.view(-1)[-1:])
        # As a training step would, this keeps the loop from running far ahead of the GPU.
        events[step % UPLOADS_IN_FLIGHT].synchronize()
        events[step % UPLOADS_IN_FLIGHT].record()
        numbers.append(number)
        moments.append(time.monotonic())
    if ends.cpu().flatten().tolist() != [_values_in(number)[-1].item() for number in numbers]:
        raise AssertionError("an upload has the values of another batch")
    if not (uploaded.cpu().flatten(1) == _values_in(numbers[-1])[:, None]).all():
        raise AssertionError("the last upload has wrong values")
    return count / (moments[PREFETCHED + count] - moments[PREFETCHED])


def _start_cuda(_batches):
    torch.cuda.synchronize()


def rates(rounds, round_seconds):
    """Returns each side's median batches a second. A first round warms up and sets the counts."""
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(Worker(make)) for name, make in SIDES.items()}
        call_all(sides.values(), _start_cuda)
        counts = {
            name: max(PREFETCHED, int(round_seconds * side.call(_rate, PREFETCHED)))
            for name, side in sides.items()
        }
        return take_turns(sides, rounds, lambda name: [sides[name].call(_rate, counts[name])])[0]
