# SPDX-License-Identifier: Apache-2.0
"""Compares our DataLoader with others, as docs/reference/benchmarks.md describes."""

from functools import cache, partial
from statistics import median

import comparisons
import everyday
import loaders
import rows
import trials
from loaders import NO_WORKERS, OURS, TORCH
from processes import in_new_process
from races import RACES, Race
from rows import row

import tensorlease


def against(peers, figures, unit, target, better, in_worst_round=False):
    """Makes a row whose peer is the best side of the families `peers` that ran in every round.

    The best side of each other family is a reference.
    """
    best, worst = (max, min) if better == "higher" else (min, max)
    medians = {side: median(values) for side, values in figures.items()}
    families = {
        family: best((side for side in medians if side[0] == family), key=medians.get)
        for family, _ in medians
    }
    ours = families.pop(OURS)
    judged = (side for side in families.values() if len(figures[side]) == len(figures[ours]))
    peer = best((side for side in judged if side[0] in peers), key=medians.get)
    references = [(side[1], medians[side]) for side in families.values() if side != peer]
    pair, name = (medians[ours], medians[peer]), peer[1]
    if in_worst_round:
        references = [("ours, median", pair[0]), (f"{name}, median", pair[1]), *references]
        pairs = zip(figures[ours], figures[peer], strict=True)
        pair, name = worst(pairs, key=lambda both: both[0] / both[1]), f"{name}, our worst round"
    return row(*pair, name, unit, target, better, references)


@cache
def speeds(race):
    return RACES[race].run()


def rate(race, target, in_worst_round=False):
    rates = {side: [speed.rate for speed in each] for side, each in speeds(race).items()}
    return against(TORCH, rates, "batches/s", target, "higher", in_worst_round)


def cpu(race, peers, target):
    times = {
        side: [speed.cpu * 1e3 for speed in each]
        for side, each in speeds(race).items()
        if side[0] in (OURS, *peers)
    }
    return against(peers, times, "ms/batch", target, "lower")


def first_batch(make_workload):
    seconds = Race(make_workload, loaders.ours_and_untuned, comparisons.first_batches, 7).run()
    times = {side: [value * 1e3 for value in each] for side, each in seconds.items()}
    return against(TORCH, times, "ms", 1.1, "lower")


def shared_list():
    growth, size = in_new_process(trials.growth_over_a_pass, tensorlease.SharedList, 2_000_000)
    plain, _ = in_new_process(trials.growth_over_a_pass, list, 2_000_000)
    references = [("growth with a plain list", plain / 1e6)]
    return row(growth / 1e6, size / 1e6, "one copy", "MB", 0.1, references=references)


@cache
def fifty_epochs():
    workload = everyday.tokens()
    sides = loaders.ours_and_default()
    return [in_new_process(trials.epochs, side, workload, 50) for side in sides]


def flat(what, unit, target=1):
    ours, stock = fifty_epochs()
    late, early = (max(used[what] for used in part) for part in (ours[40:], ours[10:20]))
    references = [("torch at epoch 50", stock[-1][what])] if what in stock[-1] else []
    return row(late, early, "ours in epochs 11 to 20", unit, target, references=references)


def real_collator(race):
    return {
        race: partial(rate, race, 1),
        f"{race}-cpu": partial(cpu, race, TORCH, 1),
        f"{race}-overhead": partial(cpu, race, NO_WORKERS, 1.05),
    }


RATE_TARGETS = {
    "images": 14,
    "torch-stack": 12,
    "pad-sequence": 6,
    "canvas": 10,
    "numpy-stack": 15,
    "bursts": 10,
    "forkserver": 10,
    "spawn": 10,
    "stateful": 8,
    "tokens": 22,
    "detection": 5,
}

CASES = {
    **{race: partial(rate, race, target) for race, target in RATE_TARGETS.items()},
    "volumes": lambda: rate("volumes", 4, in_worst_round=True),
    "jpeg": lambda: rate("jpeg", 1.25, in_worst_round=True),
    "jpeg-cpu": lambda: cpu("jpeg", TORCH, 1),
    **real_collator("hugging-face"),
    **real_collator("timm-mixup"),
    **real_collator("webdataset"),
    "first-batch-images": lambda: first_batch(everyday.images),
    "first-batch-tokens": lambda: first_batch(everyday.tokens),
    "shared-list": shared_list,
    "epochs-descriptors": lambda: flat("descriptors", "open"),
    "epochs-processes": lambda: flat("processes", "alive"),
    "epochs-memory": lambda: flat("memory", "MB", 1.05),
}

if __name__ == "__main__":
    rows.main(CASES)
