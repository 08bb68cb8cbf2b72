# SPDX-License-Identifier: Apache-2.0
"""Compares CUDA tensors with stock torch's. docs/reference/benchmarks.md has the methods."""

import argparse
import gc
import json
import sys
from functools import cache, partial
from pathlib import Path

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "support")]

import exchanges
import pairs
import rows
import runner
import simulation
import table
import torch
import uploads
from pairs import DROP_IN, NATIVE

COPYING = "native queue, copying to the pool"
COUNTED_TRIPS = 100


def timed_row(figures, ours, peer, unit, target, better="lower", references=()):
    """A time on the simulation says nothing about a GPU, so it is labelled and has no target."""
    if simulation.is_active():
        unit, target = f"simulated {unit}", None
    others = [(name, figures[name]) for name in references]
    return rows.row(figures[ours], figures[peer], peer, unit, target, better, others)


@cache
def message_times(exchange, quick):
    transports, least = pairs.TRANSPORTS, 20
    if exchange is exchanges.StateDict:
        transports, least = {**transports, COPYING: partial(pairs.native, in_pool=False)}, 2
    seconds = exchanges.times(transports, exchange, least, rounds=3 if quick else 7)
    return {name: 1e6 * value for name, value in seconds.items()}


def message_row(exchange, ours, target, quick):
    times = message_times(exchange, quick)
    references = times.keys() & {COPYING} if ours == NATIVE else ()
    peer = min(pairs.STOCK, key=times.get)
    return timed_row(times, ours, peer, rows.MICROSECONDS, target, references=references)


@cache
def loader_rates(quick):
    return uploads.rates(rounds=3 if quick else 5, round_seconds=0.5)


def loader_row(peers, target, quick):
    rates = loader_rates(quick)
    return timed_row(rates, uploads.OURS, max(peers, key=rates.get), "/s", target, "higher")


@cache
def driver_calls():
    counted = exchanges.driver_calls(pairs.TRANSPORTS, exchanges.NewTensors, COUNTED_TRIPS)
    for name, calls in counted.items():
        listing = (f"{call} {count:.2g}" for call, count in sorted(calls.items()) if count >= 0.05)
        print(f"{name} calls {', '.join(listing)}", file=sys.stderr)
    return counted


def calls_row(is_counted):
    totals = {
        name: sum(count for call, count in calls.items() if is_counted(call))
        for name, calls in driver_calls().items()
    }
    peer = min(pairs.STOCK, key=totals.get)
    references = [(DROP_IN, totals[DROP_IN])]
    return rows.row(totals[NATIVE], totals[peer], peer, "calls", None, references=references)


def cases(quick):
    found = {}
    for name, exchange, target in (
        ("gpu-handoff", exchanges.SameTensor, 0.1),
        ("gpu-handoff-new", exchanges.NewTensors, 0.1),
        ("gpu-state-dict", exchanges.StateDict, 0.2),
    ):
        found[name] = partial(message_row, exchange, NATIVE, target, quick)
        found[f"{name}-drop-in"] = partial(message_row, exchange, DROP_IN, target, quick)
    found["gpu-loader"] = partial(loader_row, uploads.STOCK, 2, quick)
    found["gpu-loader-vs-bare"] = partial(loader_row, [uploads.BARE], 0.9, quick)
    if simulation.is_active():
        found["gpu-handoff-calls"] = partial(calls_row, lambda _: True)
        found["gpu-handoff-slow-calls"] = partial(calls_row, simulation.SLOW_CALLS.__contains__)
    return found


def print_table(chosen):
    """Prints what was measured even if a later case fails."""
    torch.set_num_threads(1)
    gc.freeze()
    measured = []
    try:
        for name, case in chosen.items():
            measured.append(runner.judge("cuda", json.dumps({"case": name, **case()})))
    finally:
        gc.unfreeze()
        print(table.text_table(measured))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="run 3 rounds")
    parser.add_argument("--only", default="", metavar="PREFIX", help="pick cases by name")
    parser.add_argument("--table", action="store_true", help="print a table in place of JSON")
    options, sys.argv[1:] = parser.parse_known_args()
    chosen = {k: v for k, v in cases(options.quick).items() if k.startswith(options.only)}
    if not chosen:
        parser.error(f"no case starts with {options.only!r}")
    if options.table:
        print_table(chosen)
    else:
        rows.main(chosen)


if __name__ == "__main__":
    main()
