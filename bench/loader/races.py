# SPDX-License-Identifier: Apache-2.0
"""Lists which loaders race on which work. Run as a program, it shows every trial of some races.

That is the short loop for tuning: by default, only ours and one of torch's sides run, twice.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import comparisons
import everyday
import loaders
import torch
from processes import in_new_process


@dataclass
class Race:
    make_work: Callable
    make_sides: Callable = loaders.ours_and_stock
    compare: Callable = comparisons.streams
    rounds: int = 5

    def run(self, rounds=None, wanted=lambda side: True):
        """Returns the sides' speeds. The race has its own process, for its imports and its data."""

        def race():
            torch.manual_seed(0)
            sides = list(filter(wanted, self.make_sides()))
            return self.compare(sides, self.make_work(), rounds or self.rounds)

        # Each trial has a timeout of its own.
        return in_new_process(race, timeout=None)


RACES = {
    "images": Race(everyday.images, loaders.with_other_libraries),
    "torch-stack": Race(everyday.torch_stack),
    "pad-sequence": Race(everyday.sequences),
    "canvas": Race(everyday.canvas),
    "numpy-stack": Race(everyday.numpy_stack),
    "volumes": Race(everyday.volumes),
    "bursts": Race(everyday.images, compare=comparisons.bursts, rounds=3),
    "forkserver": Race(lambda: "forkserver", loaders.with_preloading, comparisons.short_epochs, 3),
    "spawn": Race(lambda: "spawn", loaders.ours_and_default, comparisons.short_epochs, 3),
    "stateful": Race(everyday.images, loaders.stateful),
    "tokens": Race(everyday.tokens),
    "detection": Race(everyday.detection),
    "jpeg": Race(
        everyday.jpeg, loaders.with_other_libraries, partial(comparisons.streams, seconds=1)
    ),
    "hugging-face": Race(everyday.hugging_face, loaders.with_no_workers),
    "timm-mixup": Race(everyday.timm_mixup, loaders.with_no_workers),
    "webdataset": Race(everyday.web_dataset, loaders.with_no_workers),
}

QUICK_SIDES = [loaders.OURS, f"{loaders.TUNED}, file_descriptor", loaders.ALONE_TUNED]


def show(name, figures):
    print(name)
    for (_, side), speeds in figures.items():
        line = f"  {side:36}{''.join(f'{speed.rate:9.1f}' for speed in speeds)} batches/s"
        if speeds[0].cpu is not None:
            line += f"{''.join(f'{speed.cpu * 1e3:9.3f}' for speed in speeds)} ms of CPU"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="+", choices=list(RACES), metavar="RACE", help="%(choices)s")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--side",
        action="append",
        metavar="TEXT",
        help="run the sides whose names contain this; '' is all, and the option may be repeated",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)

    def wanted(side):
        return any(text in side.name for text in options.side or QUICK_SIDES)

    for name in options.races:
        show(name, RACES[name].run(options.rounds, wanted))


if __name__ == "__main__":
    main()
