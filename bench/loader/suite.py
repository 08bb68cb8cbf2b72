# SPDX-License-Identifier: Apache-2.0
"""Compares our DataLoader with torch's and SPDL's, as docs/reference/benchmarks.md describes."""

from functools import cache, partial

import rows
import trials
import turns
import workloads
from processes import in_new_process
from rows import row
from trials import OURS, SPDL, STOCK

import tensorlease


def take_turns(names, rounds, trial, *args):
    return turns.take_turns(names, rounds, lambda name: in_new_process(trial, name, *args))


def against_stock(figures, unit, target, better, scale=1):
    figures = {name: value * scale for name, value in figures.items()}
    best = partial(max if better == "higher" else min, key=figures.get)
    peer = best(STOCK)
    references = [(best(SPDL), figures[best(SPDL)])] if SPDL[0] in figures else []
    return row(figures[OURS], figures[peer], peer, unit, target, better, references)


@cache
def streams(make_workload, seconds):
    return take_turns([OURS, *STOCK, *SPDL], 5, trials.stream, make_workload(), seconds)


def rate(make_workload, target, seconds=0.5):
    return against_stock(streams(make_workload, seconds)[0], "batches/s", target, "higher")


def first_batch(make_workload):
    (times,) = take_turns([OURS, *STOCK], 9, trials.first_batch, make_workload())
    return against_stock(times, "ms", 1.1, "lower", 1e3)


def shared_list():
    growth, size = in_new_process(trials.growth_over_a_pass, tensorlease.SharedList, 2_000_000)
    plain, _ = in_new_process(trials.growth_over_a_pass, list, 2_000_000)
    references = [("growth with a plain list", plain / 1e6)]
    return row(growth / 1e6, size / 1e6, "one copy", "MB", 0.1, references=references)


@cache
def fifty_epochs():
    workload = workloads.tokens()
    return [in_new_process(trials.epochs, side, workload, 50) for side in (OURS, STOCK[0])]


def flat(what, unit, target=1):
    ours, stock = fifty_epochs()
    late, early = (max(used[what] for used in part) for part in (ours[40:], ours[10:20]))
    references = [("torch at epoch 50", stock[-1][what])] if what in stock[-1] else []
    return row(late, early, "ours in epochs 11 to 20", unit, target, references=references)


JPEG_SECONDS = 1.5

CASES = {
    "images": lambda: rate(workloads.images, 8),
    "tokens": lambda: rate(workloads.tokens, 10),
    "detection": lambda: rate(workloads.detection, 5),
    "jpeg": lambda: rate(workloads.photographs, 1.1, JPEG_SECONDS),
    "jpeg-cpu": lambda: against_stock(
        streams(workloads.photographs, JPEG_SECONDS)[1], "ms/image", 1, "lower", 1e3
    ),
    "first-batch-images": lambda: first_batch(workloads.images),
    "first-batch-tokens": lambda: first_batch(workloads.tokens),
    "shared-list": shared_list,
    "epochs-descriptors": lambda: flat("descriptors", "open"),
    "epochs-processes": lambda: flat("processes", "alive"),
    "epochs-memory": lambda: flat("memory", "MB", 1.05),
}

if __name__ == "__main__":
    rows.main(CASES)
