# SPDX-License-Identifier: Apache-2.0
"""Runs a short storm. `scripts/storm` runs longer ones."""

import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from storm import messages
from storm.caches import KEYS, CacheScene
from storm.ledger import Faults, Stream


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


@pytest.fixture
def scene():
    """Makes a cache scene whose first reader acts in this process."""
    scene = CacheScene("lru", killable_readers=True, patience=0.05)
    scene.readers[0].faults, scene.readers[0].random = Faults(), random.Random(1)
    yield scene
    scene.cache.clear()
    scene.cache.domain.remove_cache(scene.cache.name)


def test_the_cache_scene_finds_wrong_values(scene):
    actor = scene.readers[0]
    scene.put(4, actor)
    replaced = scene.get(4, actor)
    scene.put(4, actor)
    scene.get(4, actor)
    assert not actor.faults.read()

    for index in 4, 5:
        scene.cache.put(KEYS[index], replaced)
        scene.get(index, actor)
    assert actor.faults.count() == {"repeated": 1, "corrupt": 1}


def test_the_cache_scene_tells_a_second_computer_from_a_takeover(scene, monkeypatch):
    first, second = scene.readers
    second.faults, second.random = first.faults, first.random
    second.note_start(os.getpid())
    make = messages.make

    def compute_again(*label):
        monkeypatch.undo()
        scene.compute(0, 0, first)
        second.count_death()
        scene.compute(0, 0, first)
        return make(*label)

    monkeypatch.setattr(messages, "make", compute_again)
    scene.compute(1, 0, second)
    assert first.faults.count() == {"repeated": 1}


def test_the_cache_scene_finds_a_stuck_key_and_an_entry_of_no_key(scene):
    faults = Faults()
    scene.cache.put("stray", 1)

    def audit_on_another_thread():
        thread = threading.Thread(target=scene.audit, args=(faults,))
        thread.start()
        thread.join(30)

    scene.cache.get_or_compute(KEYS[0], audit_on_another_thread)
    assert faults.count() == {"wedged": 1, "miscounted": 1}
