# SPDX-License-Identifier: Apache-2.0
"""Lays out benchmark rows for a terminal or for Markdown.

Run as a program, this module turns the output of `scripts/bench --json` into Markdown.
"""

import json
import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

Row = dict[str, Any]

HEADINGS = ["suite", "case", "ours", "peer", "peer is", "ratio", "target", "met"]


def figure(value: float) -> str:
    """Formats a value with three significant digits, without an exponent."""
    return f"{Decimal(f'{value:#.3g}'):,f}"


def cells(rows: list[Row]) -> Iterator[list[str]]:
    for row in rows:
        bound = "<=" if row["better"] == "lower" else ">="
        judged = ["none", ""]
        if row["target"] is not None:
            judged = [f"{bound} {row['target']:g}", "yes" if row["met"] else "NO"]
        yield [
            row["suite"],
            row["case"],
            f"{figure(row['ours'])} {row['unit']}",
            f"{figure(row['peer'])} {row['unit']}",
            row["peer_name"],
            figure(row["ratio"]),
            *judged,
        ]
        for reference in row["references"]:
            value = f"{figure(reference['value'])} {reference['unit']}"
            yield ["", "", "", value, reference["name"], "", "", ""]


def text_table(rows: list[Row]) -> str:
    lines = [HEADINGS, *cells(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def markdown_table(rows: list[Row]) -> str:
    lines = [HEADINGS, ["---"] * len(HEADINGS), *cells(rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(markdown_table(json.load(sys.stdin)))
