# SPDX-License-Identifier: Apache-2.0
"""Draws the loader suite's rates as an SVG bar chart, or lists some for the README's table.

scripts/bench loader --json | python3 bench/loader/chart.py > docs/reference/loader.svg
"""

import argparse
import json
import sys
from html import escape
from pathlib import Path

CASES = {
    "images": ("Default collation", "64 images, 38.5 MB"),
    "torch-stack": ("torch.stack", "64 images, 38.5 MB"),
    "numpy-stack": ("numpy.stack", "64 images, 38.5 MB"),
    "pad-sequence": ("pad_sequence", "32 sequences, 39 MB"),
    "canvas": ("Zeroed canvas", "16 images of mixed sizes, 50 MB"),
    "volumes": ("New 12 MiB volumes", "batches of 4, the worst round"),
    "tokens": ("Token dicts", "4 keys of 16 x 512"),
    "detection": ("Detection", "16 images, 112 small tensors"),
    "bursts": ("Bursts", "12 batches of images, 5 s apart"),
    "forkserver": ("Short epochs, forkserver", "8 batches from new workers"),
    "spawn": ("Short epochs, spawn", "8 batches from new workers"),
    "stateful": ("StatefulDataLoader", "images, after install()"),
    "jpeg": ("JPEG photographs", "decoded and augmented, the worst round"),
    "hugging-face": ("Hugging Face", "its padding collator"),
    "timm-mixup": ("timm", "fast_collate with mixup"),
    "webdataset": ("WebDataset", "JPEGs from tar files"),
}
IN_TABLE = ("images", "torch-stack", "pad-sequence", "tokens", "jpeg")
# The chart notes these references, each under a shorter name.
NOTED = {"SPDL": "SPDL", "Grain": "Grain", "torch, preloaded": "torch preloaded by hand"}

WIDTH, TOP, ROW, BAR = 800, 62, 38, 15
BARS_LEFT, LONGEST_BAR = 270, 290
OURS_RIGHT, PEER_RIGHT = 710, 784
TITLE = "Speed with 2 workers, as a multiple of torch's DataLoader"
# The chart has its own background, which keeps it readable on a light page and on a dark one.
STYLE = """text { font: 13px sans-serif; fill: #1f2328 } .strong { font-weight: bold }
.faint { font-size: 11px; fill: #59636e } .ours { fill: #0969da } .other { fill: #afb8c1 }"""


def text(x, y, words, kind="", anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" class="{kind}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(y, width, kind):
    return f'<rect x="{BARS_LEFT}" y="{y}" width="{width:.1f}" height="{BAR}" class="{kind}"/>'


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def gain(row):
    return row["ours"] / row["peer"]


def times(row):
    return f"{gain(row):.{2 if gain(row) < 2 else 1}f}x"


def note(row):
    return ", ".join(
        f"{short}: {figure(other['value'])}"
        for other in row["references"]
        for start, short in NOTED.items()
        if other["name"].startswith(start)
    )


def line(row, top, scale):
    title, detail = CASES[row["case"]]
    yield f'<path d="M16 {top}H{PEER_RIGHT}" stroke="#e4e8ec"/>'
    yield text(16, top + 17, title, "strong")
    yield text(16, top + 31, detail, "faint")
    yield bar(top + 5, gain(row) * scale, "ours")
    yield bar(top + 5, min(1, gain(row)) * scale, "other")
    yield text(BARS_LEFT + gain(row) * scale + 6, top + 17, times(row), "strong")
    yield text(OURS_RIGHT, top + 17, figure(row["ours"]), "strong", "end")
    yield text(PEER_RIGHT, top + 17, figure(row["peer"]), anchor="end")
    if others := note(row):
        yield text(PEER_RIGHT, top + 31, others, "faint", "end")


def rates(rows):
    """Returns the loader suite's rates, with the largest gain first."""
    rows = [row for row in rows if row["suite"] == "loader" and row["case"] in CASES]
    if not rows:
        raise ValueError("it has none of the loader suite's rates")
    return sorted(rows, key=gain, reverse=True)


def draw(rows):
    height, scale = TOP + ROW * len(rows) + 6, LONGEST_BAR / gain(rows[0])
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<title>{escape(TITLE)}</title>",
            f"<style>{STYLE}</style>",
            f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
            text(16, 26, TITLE, "strong"),
            text(BARS_LEFT, TOP - 8, "The grey part of a bar is torch's speed.", "faint"),
            text(PEER_RIGHT, TOP - 26, "batches a second", "faint", "end"),
            text(OURS_RIGHT, TOP - 8, "tensorlease", "strong", "end"),
            text(PEER_RIGHT, TOP - 8, "torch", anchor="end"),
            *(part for n, row in enumerate(rows) for part in line(row, TOP + ROW * n, scale)),
            "</svg>",
        ]
    )


def tabulate(rows):
    """Lists the commonest cases, and the weakest of all."""
    lines = ["| batches a second | tensorlease | torch | gain |", "| --- | --: | --: | --: |"]
    for row in rows:
        if row["case"] in IN_TABLE or row is rows[-1]:
            cells = ": ".join(CASES[row["case"]]), figure(row["ours"]), figure(row["peer"])
            lines.append(f"| {' | '.join(cells)} | {times(row)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "json",
        nargs="?",
        type=Path,
        default="/dev/stdin",
        help="the output of scripts/bench --json (default: standard input)",
    )
    parser.add_argument("--table", action="store_true", help="print the table, as Markdown")
    options = parser.parse_args()
    try:
        rows = rates(json.loads(options.json.read_text()))
        print(tabulate(rows) if options.table else draw(rows))
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        sys.exit(f"chart: cannot draw this input: {error!r}")


if __name__ == "__main__":
    main()
