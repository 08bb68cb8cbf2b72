# SPDX-License-Identifier: Apache-2.0
"""Runs a short storm. `scripts/storm` runs longer ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from storm.ledger import Stream


@pytest.mark.timeout(900)
def test_the_storm_finds_no_fault():
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    result = subprocess.run(
        [sys.executable, "-m", "storm", "--signals", "1000", "--seed", "1"],
        env=os.environ | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=840,
    )
    assert result.returncode == 0, result.stdout
    assert " s: 1000 signals" in result.stdout.splitlines()[-1]


def test_the_ledger_tells_lost_and_repeated_messages_from_the_rest():
    stream = Stream(receivers=2)
    for outcome in Stream.UNKNOWN, Stream.SENT, Stream.REFUSED:
        for receipts in (0, 0), (0, 1), (1, 1):
            serial = stream.take_serial()
            stream.outcomes[serial] = outcome
            stream.receipts[0][serial], stream.receipts[1][serial] = receipts
    assert (stream.missing(), stream.surplus()) == ([3], [2, 5, 7, 8])
