# SPDX-License-Identifier: Apache-2.0
"""Compares stock torch with the drop-ins on random programs, or on a program from a file."""

import argparse
import sys
from pathlib import Path

from differential import programs
from differential.comparison import SETUPS, Interpreter, compare


def main():
    parser = argparse.ArgumentParser("python -m differential", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--count", type=int, default=1, help="how many seeds (default: 1)")
    parser.add_argument("--file", type=Path, help="run this program, such as part of a report")
    parser.add_argument(
        "--setup",
        choices=[setup for setup in SETUPS if setup != "stock"],
        default="both",
        help="which drop-ins to use (default: both, with the loader through install)",
    )
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"--count is {options.count}, but must be at least 1")

    if options.file:
        lines = options.file.read_text().splitlines()
        cases = [(options.file, "\n".join(x for x in lines if x and not x.startswith("#")))]
    else:
        seeds = range(options.seed, options.seed + options.count)
        cases = ((f"seed {seed}", programs.program(seed)) for seed in seeds)
    reports = []
    with Interpreter("stock") as stock, Interpreter(options.setup) as ours:
        for name, program in cases:
            reports.append(compare(program, stock, ours))
            if reports[-1]:
                print(f"# {name}\n{reports[-1]}\n", flush=True)
    print(f"{reports.count(None)} of {len(reports)} programs agree")
    return any(reports)


sys.exit(main())
