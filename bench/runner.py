# SPDX-License-Identifier: Apache-2.0
"""Finds the benchmark suites, runs them, and compares their rows with the targets."""

import argparse
import json
import math
import operator
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from table import Row, markdown_table, text_table

SUITES = {path.parent.name: path for path in sorted(Path(__file__).parent.glob("*/run"))}


class SuiteError(Exception):
    """A suite failed, or printed something that is not a row."""


def output_of(suite: str, *arguments: str) -> Iterator[str]:
    """Yields the lines that a suite prints. The suite never outlives the iterator."""
    with subprocess.Popen(
        [SUITES[suite], *arguments], stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        try:
            yield from process.stdout or ()
            status = process.wait()
        finally:
            # Send SIGTERM and wait, so that the suite can stop the processes that it started.
            process.terminate()
            process.wait()
    if status != 0:
        raise SuiteError(f"the {suite} suite ended with status {status}")


def judge(suite: str, line: str) -> Row:
    """Parses a row that a suite printed, and adds `suite`, `ratio` and `met` to it."""
    try:
        row = {"suite": suite, "references": [], **json.loads(line)}
        ratio = row["ours"] / row["peer"]
        is_within = {"lower": operator.le, "higher": operator.ge}[row["better"]]
        met = None if row["target"] is None else is_within(ratio, row["target"])
        if missing := {"case", "unit", "peer_name"} - row.keys():
            raise KeyError(*sorted(missing))
        if not math.isfinite(ratio):
            raise ValueError("the ratio is not finite")
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise SuiteError(f"the {suite} suite printed a bad row ({error!r}): {line!r}") from error
    return {**row, "ratio": ratio, "met": met}


def suites_with_case(suites: list[str], case: str) -> list[str]:
    cases = {suite: [line.strip() for line in output_of(suite, "--list")] for suite in suites}
    if found := [suite for suite in suites if case in cases[suite]]:
        return found
    choices = "".join(f"\n  {suite}: {', '.join(names)}" for suite, names in cases.items())
    raise SuiteError(f"there is no case {case!r}. The cases are:{choices}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Builds and runs benchmarks, and compares each result with its target.",
    )
    parser.add_argument(
        "suite",
        nargs="?",
        choices=list(SUITES),
        metavar="SUITE",
        help=f"one of {', '.join(SUITES)} (default: all)",
    )
    parser.add_argument("--case", metavar="NAME", help="run only this case")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a JSON list of rows")
    formats.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    return parser.parse_args()


def run(suites: list[str], arguments: list[str]) -> tuple[list[Row], bool]:
    """Returns the rows, and whether every suite ran to its end."""
    rows = []
    complete = True
    for suite in suites:
        try:
            for line in output_of(suite, *arguments):
                rows.append(judge(suite, line))
                print(f"bench: measured {rows[-1]['case']}", file=sys.stderr)
        except SuiteError as error:
            print(f"bench: {error}", file=sys.stderr)
            complete = False
    return rows, complete


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    suites = [options.suite] if options.suite else list(SUITES)
    try:
        if options.case is None:
            rows, complete = run(suites, [])
        else:
            rows, complete = run(suites_with_case(suites, options.case), ["--case", options.case])
    except SuiteError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("bench: interrupted", file=sys.stderr)
        return 130

    if options.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print(markdown_table(rows) if options.markdown else text_table(rows))
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
