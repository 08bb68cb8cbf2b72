# SPDX-License-Identifier: Apache-2.0
"""Compares the hand-off of a CUDA tensor with torch.multiprocessing's, on a real GPU."""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import links
import rows
import sides
import suite
import torch


def exchange(goes_first, end, count):
    """Each end sends its own tensor, since torch cannot forward a CUDA tensor that it received."""
    tensor = end.empty(suite.SMALL, device="cuda").fill_(count)
    for _ in range(count):
        if goes_first:
            end.send(tensor)
        # Keeping the last tensor until the next one arrives lets torch keep the memory open.
        received = end.receive()
        if not goes_first:
            end.send(tensor)
    assert torch.equal(received, tensor)


def hand_off():
    compared = {
        suite.OURS: links.native,
        suite.DROP_IN: partial(links.multiprocessing_queues, "tensorlease.multiprocessing"),
        **suite.torch_links(),
    }
    bodies = partial(exchange, True), partial(exchange, False)
    trips = sides.compare({name: (link, *bodies) for name, link in compared.items()}, 20)
    times = {name: seconds / 2 for name, seconds in trips.items()}
    return suite.against_torch(times, suite.OURS, 0.1, rows.MICROSECONDS)


if __name__ == "__main__":
    rows.main({"gpu-handoff-vs-torch": hand_off})
