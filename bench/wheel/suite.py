# SPDX-License-Identifier: Apache-2.0
"""Compares the wheel for the stable ABI with a build from source for this one version of Python."""

import sys
from functools import partial
from pathlib import Path

import links
import records
import rows
import sides
from ping_pong import ping, pong

FOLDER = Path(__file__).parents[2] / "build" / "bench-wheel"
WHEEL, SOURCE = "wheel", "source"
# A side's speed depends on where its processes land, so each comparison starts new ones.
COMPARISONS, ROUNDS = 7, 5


def link_of(build, make_link):
    """Imports one of the two builds, in the side's own process, and makes a link with it."""
    sys.path.insert(0, str(FOLDER / build))
    from tensorlease import _native

    module = Path(_native.__file__)
    assert module.is_relative_to(FOLDER / build) and (".abi3." in module.name) == (build == WHEEL)
    return make_link()


def compare(make_link, bodies, messages_per_repetition=1, target=None):
    builds = {build: (partial(link_of, build, make_link), *bodies) for build in (WHEEL, SOURCE)}
    results = [sides.compare(builds, 1000, rounds=ROUNDS) for _ in range(COMPARISONS)]
    middle = sorted(results, key=lambda seconds: seconds[WHEEL] / seconds[SOURCE])[COMPARISONS // 2]
    ours, peer = (middle[build] * 1e6 / messages_per_repetition for build in builds)
    return rows.row(ours, peer, "a build for this Python", rows.MICROSECONDS, target)


def compare_records(make):
    make_link, *bodies = records.native_side(make)
    return compare(make_link, bodies)


drop_in = partial(links.multiprocessing_queues, "tensorlease.multiprocessing")
CASES = {
    "abi3-handoff": partial(compare, links.native, (ping, pong), 2, 1.1),
    "abi3-handoff-drop-in": partial(compare, drop_in, (ping, pong), 2, 1.1),
    "abi3-dataclasses": partial(compare_records, records.make_dataclass),
    "abi3-nested-dataclasses": partial(compare_records, records.make_nested),
}

if __name__ == "__main__":
    rows.main(CASES)
