# SPDX-License-Identifier: Apache-2.0
"""Provides a Python suite's command line, and the rows that the suite prints."""

import argparse
import atexit
import gc
import json
import os
import signal
import sys
import traceback

import torch

MICROSECONDS = "µs"


def row(ours, peer, peer_name, unit, target, better="lower", references=()):
    """Makes a row. `target` bounds `ours / peer`, and `references` has (name, value) pairs."""
    return {
        "ours": ours,
        "peer": peer,
        "peer_name": peer_name,
        "unit": unit,
        "target": target,
        "better": better,
        "references": [{"name": n, "value": value, "unit": unit} for n, value in references],
    }


def main(cases):
    """Runs a suite. `cases` maps the names of its cases to functions that return a row.

    A case that raises is reported, the rest still run, and the exit status is 1.
    """
    parser = argparse.ArgumentParser()
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--case", choices=list(cases))
    options = parser.parse_args()
    if options.list:
        print(*cases, sep="\n")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.set_num_threads(1)
    # A forked trial would otherwise spend some of its time collecting this process's objects.
    gc.freeze()
    atexit.register(gc.unfreeze)  # Extension modules would report the frozen objects as leaks.
    failed = []
    # Peers log to standard output, where only rows may go.
    with open(os.dup(1), "w", buffering=1) as rows:
        os.dup2(2, 1)
        for name in [options.case] if options.case else cases:
            try:
                measured = cases[name]()
            except Exception:
                traceback.print_exc()
                failed.append(name)
            else:
                print(json.dumps({"case": name, **measured}), file=rows)
    if failed:
        sys.exit(f"bench: could not measure {', '.join(failed)}")
