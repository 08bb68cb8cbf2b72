# SPDX-License-Identifier: Apache-2.0
"""`tensorlease top` has one row for each live loader, and does not judge a loader by its queues."""

import json
import multiprocessing
import os
import subprocess
import time

import loading
import pytest
import support
from loading import Mapped

import tensorlease
from tensorlease.torch import DataLoader

COMMAND = support.find_program("tensorlease")
pytestmark = [
    loading.more_workers_than_cores,
    pytest.mark.skipif(COMMAND is None, reason="the command has not been built"),
]


def top(*flags):
    command = [COMMAND, "top", tensorlease.Domain().name, "--interval", "0.05", *flags]
    return subprocess.check_output(command, text=True, timeout=support.WAIT_LIMIT)


def report():
    return json.loads(top("--json"))["domains"][0]


def rows_of(name):
    return [row for row in report()["loaders"] if row["dataset"] == name]


def named(name, sample=abs):
    return type(name, (Mapped,), {})(sample, 1000)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("forking")
def test_a_sleeping_trainer_is_blamed_and_no_queue_is_judged(workers):
    queue = tensorlease.Domain().queue("loader-1-mine", temporary=True)
    loader = DataLoader(named("Instant"), num_workers=workers)
    batches = iter(loader)
    next(batches)
    time.sleep(0.2)
    (row,) = rows_of("Instant")
    assert (row["bottleneck"], row["batches"], row["workers"]) == ("trainer", 1, workers)
    assert (row["pid"], row["wait_share"]) == (os.getpid(), 0)
    verdicts = {each["name"]: each["bottleneck"] for each in report()["queues"]}
    assert verdicts[queue.name] == "idle"
    assert sum(verdict == "loader" for verdict in verdicts.values()) >= workers
    text = top()
    assert "receivers: the trainer" in text and "senders:" not in text
    assert queue.name in text and f"loader-{os.getpid()}" not in text

    del batches
    assert [row["bottleneck"] for row in rows_of("Instant")] == ["idle"]
    del loader
    assert rows_of("Instant") == []


@pytest.mark.parametrize("part", ["dataset", "collation"])
def test_a_stuck_first_batch_is_judged_and_a_killed_trainer_leaves_no_row(part):
    is_stuck = multiprocessing.get_context("fork").Event()

    def stick(_argument):
        is_stuck.set()
        time.sleep(600)

    def train():
        dataset = named("Stuck", stick if part == "dataset" else abs)
        batches = iter(DataLoader(dataset, collate_fn=stick, num_workers=1))
        next(batches)

    tensorlease.Domain()
    trainer = support.start(train)
    assert is_stuck.wait(support.WAIT_LIMIT)
    support.wait_until(lambda: [row["bottleneck"] for row in rows_of("Stuck")] == [part])
    support.kill(trainer)
    support.wait_until(lambda: rows_of("Stuck") == [])


def test_a_forked_child_keeps_no_row_of_a_dropped_loader():
    tensorlease.Domain()
    loader = DataLoader(named("Dropped"))
    next(iter(loader))
    child = support.start(time.sleep, 600)
    assert len(rows_of("Dropped")) == 1
    del loader
    assert rows_of("Dropped") == []
    support.kill(child)


def test_two_loaders_of_an_oddly_named_dataset_have_two_rows_of_text():
    tensorlease.Domain()
    name = 'Été\x1b[2J\n"\\'
    loaders = [DataLoader(dataset) for dataset in [named(name)] * 2]
    for loader in loaders:
        next(iter(loader))
    assert len({row["id"] for row in rows_of(name)}) == 2
    assert top().count("Été\\x1b[2J\\x0a") == 2


def test_idle_rows_are_limited():
    tensorlease.Domain()
    loaders = [DataLoader(named("Many")) for _ in range(40)]
    in_use = iter(loaders[0])
    for loader in loaders[1:]:
        next(iter(loader))
    assert len(rows_of("Many")) == 17 and next(in_use) == 0
