# SPDX-License-Identifier: Apache-2.0
"""Runs the loader's example, and the program that draws the chart of its benchmark."""

import gzip
import json
import random
import re
import runpy
import struct
import sys
from pathlib import Path
from xml.etree import ElementTree

import loading
import pytest

pytestmark = loading.more_workers_than_cores

ROOT = Path(__file__).parents[3]
EXAMPLE, CHART = "examples/train_fashion_mnist.py", "bench/loader/chart.py"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *map(str, arguments)])
        runpy.run_path(str(ROOT / program), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def random_images(tmp_path):
    """Gives a folder with files in the format of Fashion-MNIST."""
    rng = random.Random(0)
    images = struct.pack(">4I", 0x803, 200, 28, 28) + rng.randbytes(200 * 28 * 28)
    labels = struct.pack(">2I", 0x801, 200) + bytes(rng.choices(range(10), k=200))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return tmp_path


def test_the_example_has_equal_losses_with_both_loaders(run, random_images):
    *epochs, verdict = run(EXAMPLE, "--epochs=2", "--data", random_images).splitlines()
    assert [line.split()[0] for line in epochs] == ["torch"] * 2 + ["tensorlease"] * 2
    assert "equal" in verdict


@pytest.mark.frameworks
def test_the_example_has_equal_losses_with_and_without_the_cache(run, random_images):
    *lines, verdict = run(EXAMPLE, "--cache", "--epochs=2", "--data", random_images).splitlines()
    rows = [
        re.fullmatch(r"(\w+) +(\w+) +epoch (\d)  loss [\d.]+  [\d.]+ s", line) for line in lines
    ]
    assert [row.groups() for row in rows] == [
        (loader, mode, epoch)
        for loader in ("torch", "tensorlease")
        for mode in ("uncached", "cached")
        for epoch in "12"
    ]
    assert verdict == "The losses are equal, to the last bit."


def test_the_example_says_what_data_it_lacks(run, tmp_path):
    with pytest.raises(SystemExit, match="train-images-idx3"):
        run(EXAMPLE, "--data", tmp_path)


def _rates(tmp_path, **ours):
    others = [{"name": "Grain, threads", "value": 20}]
    row = {"suite": "loader", "peer": 40, "references": others}
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([row | {"case": case, "ours": ours[case]} for case in ours]))
    return path


def test_the_table_has_the_weakest_case(run, tmp_path):
    path = _rates(tmp_path, webdataset=30, canvas=200, images=400)
    _, _, first, last = run(CHART, "--table", path).splitlines()
    assert first.startswith("| Default collation") and first.endswith("| 400 | 40.0 | 10.0x |")
    assert last.startswith("| WebDataset") and last.endswith("| 30.0 | 40.0 | 0.75x |")


def test_the_charts_bars_are_in_proportion(run, tmp_path):
    path = _rates(tmp_path, jpeg=20, images=400, unknown=800)
    chart = ElementTree.fromstring(run(CHART, path))
    widths = [float(bar.get("width")) for bar in chart.findall("{*}rect[@class]")]
    assert [width / widths[0] for width in widths] == [1, 0.1, 0.05, 0.05]
    assert {"10.0x", "0.50x", "400", "Grain: 20.0"} <= set(chart.itertext())

    path.write_text("[]")
    with pytest.raises(SystemExit, match="none of the loader suite's rates"):
        run(CHART, path)
