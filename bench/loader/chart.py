# SPDX-License-Identifier: Apache-2.0
"""Draws the loader suite's rates as an SVG bar chart.

scripts/bench loader --json | python3 bench/loader/chart.py > docs/reference/loader.svg
"""

import argparse
import json
import sys
from html import escape
from pathlib import Path

CASES = {
    "images": ("Ready images", "64 x 3 x 224 x 224 floats"),
    "tokens": ("Token dicts", "4 keys of 16 x 512"),
    "detection": ("Detection", "16 images, 112 small tensors"),
    "jpeg": ("JPEG photographs", "64 decoded and augmented"),
}
WIDTH, TOP, GROUP, BAR = 760, 48, 78, 20
BARS_LEFT, LONGEST_BAR = 290, 340
# The chart has its own background, which keeps it readable on a light page and on a dark one.
STYLE = """text { font: 13px sans-serif; fill: #1f2328 } .strong { font-weight: bold }
.faint { fill: #59636e } .ours { fill: #0969da } .other { fill: #afb8c1 }"""


def text(x, y, words, kind="", anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" class="{kind}" text-anchor="{anchor}">{escape(words)}</text>'


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def group(row, top):
    title, detail = CASES[row["case"]]
    yield text(16, top + 22, title, "strong")
    yield text(16, top + 40, detail, "faint")
    others = [(other["name"].split(",")[0], other["value"]) for other in row["references"]]
    bars = [("tensorlease", row["ours"]), ("torch", row["peer"]), *others]
    scale = LONGEST_BAR / max(value for _, value in bars)
    for place, (name, value) in enumerate(bars):
        y, is_ours = top + place * BAR, place == 0
        label = figure(value) + (f" ({row['ours'] / row['peer']:.1f}x)" if is_ours else "")
        yield text(BARS_LEFT - 8, y + 13, name, anchor="end")
        yield (
            f'<rect x="{BARS_LEFT}" y="{y}" width="{value * scale:.1f}" height="{BAR - 4}" '
            f'class="{"ours" if is_ours else "other"}"/>'
        )
        yield text(BARS_LEFT + value * scale + 6, y + 13, label, "strong" if is_ours else "")


def draw(rows):
    rows = [row for row in rows if row["suite"] == "loader" and row["case"] in CASES]
    if not rows:
        raise ValueError("it has none of the loader suite's rates")
    height = TOP + GROUP * len(rows)
    title = "Batches a second with 2 workers. Longer is better; each workload has its own scale."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<title>{title}</title>",
            f"<style>{STYLE}</style>",
            f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
            text(16, 26, title, "faint"),
            *(part for place, row in enumerate(rows) for part in group(row, TOP + GROUP * place)),
            "</svg>",
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "json",
        nargs="?",
        type=Path,
        default="/dev/stdin",
        help="the output of scripts/bench --json (default: standard input)",
    )
    try:
        print(draw(json.loads(parser.parse_args().json.read_text())))
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        sys.exit(f"chart: cannot draw this input: {error!r}")


if __name__ == "__main__":
    main()
