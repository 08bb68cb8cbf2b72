# SPDX-License-Identifier: Apache-2.0
"""Lets loaders take turns. A comparison returns each side's figures, one for each round."""

import contextlib
import gc
import itertools
import sys
import time
from functools import partial
from statistics import median

import small_script
import trials
from loaders import NO_WORKERS, OURS, TORCH
from processes import Worker, in_new_process
from torch.utils.data import DataLoader
from trials import Speed
from turns import in_turn, order_in_round
from usage import cpu_at_rest, process_tree
from workloads import read_pages

REFERENCE_SECONDS = 2.2
BURST_BATCHES = 12
PAUSE_SECONDS = 5
EPOCHS_SECONDS = 0.5


def _by_name(figures):
    return {(side.family, side.name): values for side, values in figures.items()}


def streams(sides, workload, rounds, seconds=0.3):
    """Runs every side once, and goes on with the fastest of each family.

    Ours and the peers that lead go on to the end. The others are references, and stop early.
    """
    # A forked trial would otherwise spend some of its time collecting this process's objects.
    gc.freeze()
    figures, spent = {side: [] for side in sides}, dict.fromkeys(sides, 0)

    def run(side):
        start = time.monotonic()
        figures[side].append(in_new_process(trials.stream, side, workload, seconds))
        spent[side] += time.monotonic() - start

    def fastest(families, least_rounds):
        rivals = [s for s in sides if s.family in families and len(figures[s]) >= least_rounds]
        return max(rivals, key=lambda s: median(speed.rate for speed in figures[s]), default=None)

    for side in sides:
        run(side)
    finalists = [side for side in sides if side is fastest([side.family], 1)]
    for number in range(1, rounds):
        judged = [fastest(families, number) for families in ([OURS], TORCH, NO_WORKERS)]
        for side in order_in_round(finalists, number):
            if side in judged or (number < 3 and spent[side] < REFERENCE_SECONDS):
                run(side)
    return _by_name({side: figures[side] for side in finalists})


def first_batches(sides, workload, rounds):
    gc.freeze()
    figures = {side: [] for side in sides}
    for side in in_turn(sides, rounds):
        figures[side].append(in_new_process(trials.first_batch, side, workload))
    return _by_name(figures)


def _wait_for_rest():
    while True:
        # A worker that has just ended has no clock.
        with contextlib.suppress(ProcessLookupError):
            return cpu_at_rest(process_tree()[1:])


@contextlib.contextmanager
def _trainers(sides, train):
    """Runs the generator `train(side)` in a process for each side, and yields a way to advance one.

    A turn ends once the side's workers are at rest, so that they take nothing from the next side.
    """

    def turn(side):
        figure = trainers[side].call(next)
        _wait_for_rest()
        return figure

    gc.freeze()
    with contextlib.ExitStack() as stack:
        trainers = {side: stack.enter_context(Worker(partial(train, side))) for side in sides}
        yield turn


def _train_in_bursts(workload, side):
    with side.open(workload.dataset, **workload.options) as loader:
        batches = trials.checked(loader, workload)
        while True:
            start = time.monotonic()
            for _ in range(BURST_BATCHES):
                next(batches)
            end = time.monotonic()
            yield Speed(BURST_BATCHES / (end - start))
            time.sleep(max(0, end + PAUSE_SECONDS - time.monotonic()))


def bursts(sides, workload, rounds):
    """Times bursts after a first one. Each side pauses while the others have their bursts."""
    with _trainers(sides, partial(_train_in_bursts, workload)) as turn:
        speeds = [{side: turn(side) for side in sides} for _ in range(1 + rounds)]
    return _by_name({side: [speed[side] for speed in speeds[1:]] for side in sides})


def _train_in_short_epochs(method, side):
    # Workers import the main module, and the suite's would bring in more than a script does.
    sys.modules["__main__"] = small_script
    dataset = small_script.Squares()
    expected = [read_pages(batch) for batch in DataLoader(dataset, 16)]
    with side.open(dataset, batch_size=16, multiprocessing_context=method) as loader:
        for seconds in itertools.chain([0], itertools.repeat(EPOCHS_SECONDS)):
            start = time.monotonic()
            for epochs in itertools.count(1):
                if [read_pages(batch) for batch in loader] != expected:
                    raise AssertionError("an epoch is wrong")
                if (taken := time.monotonic() - start) >= seconds:
                    yield Speed(epochs * len(expected) / taken)
                    break


def short_epochs(sides, method, rounds):
    """Times epochs that follow one another with new workers, after a first epoch."""
    with _trainers(sides, partial(_train_in_short_epochs, method)) as turn:
        figures = {side: [] for side in sides}
        for side in in_turn(sides, 1 + rounds):
            figures[side].append(turn(side))
    return _by_name({side: speeds[1:] for side, speeds in figures.items()})
