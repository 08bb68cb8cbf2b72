# SPDX-License-Identifier: Apache-2.0
"""A job that is suspended for longer than its timeouts must not time out when it resumes."""

import os
import signal
import time
from functools import partial

import loading
import pytest
import torch
from loading import Mapped
from ranks import finish_all, start_ranks
from support import WAIT_LIMIT, finish, start, wait_until

import tensorlease
from tensorlease import ServedLoader, _timeouts, serve
from tensorlease.distributed import relay
from tensorlease.torch import DataLoader, set_max_idle_pools
from tensorlease.torch._loader import pool as loader_pool
from tensorlease.torch._loader import processes as loader_processes

pytestmark = loading.more_workers_than_cores

TIMEOUT = 2.0


@pytest.fixture
def flags():
    """Gives two shared flags. A child sets the first as it waits, and the second ends its wait."""
    return tensorlease.Domain().zeros(2, torch.bool)


def suspend(*children):
    """Stops the children for longer than `TIMEOUT`, then resumes them one at a time."""
    time.sleep(0.1)
    for child in children:
        os.kill(child.pid, signal.SIGSTOP)
    time.sleep(TIMEOUT + 0.2)
    for child in children:
        os.kill(child.pid, signal.SIGCONT)
        time.sleep(0.2)


def suspend_while_waiting(body, flags):
    child = start(body)
    wait_until(flags[0].item)
    suspend(child)
    flags[1] = True
    finish(child)


@pytest.mark.parametrize("timeout", [0, 0.01, 0.3])
def test_slices_last_for_their_timeout(timeout):
    start_time = time.monotonic()
    asked = [seconds for seconds in _timeouts.slices(timeout) if time.sleep(seconds) is None]
    assert time.monotonic() - start_time >= timeout
    assert asked and max(asked) <= 0.05


def test_slices_end_although_each_is_late():
    assert len([time.sleep(0.11) for _ in _timeouts.slices(0.01)]) in (8, 9)


def test_a_loaders_timeout(flags):
    def body():
        dataset = Mapped(lambda index: wait_until(flags[1].item) or index, 1)
        batches = iter(DataLoader(dataset, None, num_workers=1, timeout=TIMEOUT))
        flags[0] = True
        assert list(batches) == [0]

    suspend_while_waiting(body, flags)


def test_a_workers_time_to_leave(flags, monkeypatch):
    monkeypatch.setattr(loader_processes, "_SECONDS_TO_EXIT", TIMEOUT)

    def body():
        dataset = Mapped(sample, 2)
        batches = iter(DataLoader(dataset, None, num_workers=1))
        next(batches)
        (worker,) = batches._workers
        wait_until(flags[0].item)
        del batches
        assert worker.exitcode == 0

    def sample(index):
        if index:
            # Torch's handler would turn a premature SIGTERM into the exit code 0.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            flags[0] = True
            wait_until(flags[1].item)

    suspend_while_waiting(body, flags)


def test_a_workers_time_to_save_its_random_state(flags, monkeypatch):
    monkeypatch.setattr(loader_pool, "_SECONDS_TO_SAVE_RANDOM_STATE", TIMEOUT)

    def body():
        dataset = Mapped(lambda index: index and wait_until(flags[1].item), 2)
        loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
        next(iter(loader))
        flags[0] = True
        set_max_idle_pools(0)
        assert loader._iterator._pool.workers[0].random_state is not None

    suspend_while_waiting(body, flags)


def test_a_trainers_waits_for_a_server_and_for_a_batch(domain):
    def train():
        loader = ServedLoader(domain, "data", timeout=TIMEOUT)
        assert list(loader) == [0, 1]

    def batches():
        yield 0
        suspend(trainer)
        yield 1

    trainer = start(train)
    suspend(trainer)
    serve(domain, "data", batches(), timeout=WAIT_LIMIT)
    finish(trainer)


def test_a_servers_waits_for_trainers_to_ask_and_to_take_a_batch(domain):
    server = start(partial(serve, domain, "data", range(9), epochs=1, timeout=TIMEOUT))
    with ServedLoader(domain, "data", timeout=WAIT_LIMIT) as loader:
        assert len(loader) == 9
        suspend(server)
        batches = iter(loader)
        assert next(batches) == 0
        suspend(server)
        assert list(batches) == list(range(1, 9))
    finish(server)


def test_a_servers_patience(domain):
    server = start(partial(serve, domain, "data", [0], trainers=2, epochs=2, patience=TIMEOUT))
    early, late = (ServedLoader(domain, "data", timeout=WAIT_LIMIT) for _ in range(2))
    with early, late:
        assert [list(batches) for batches in [iter(early), iter(late)]] == [[0], [0]]
        batches = iter(early)
        suspend(server)
        assert [list(late), list(batches)] == [[0], [0]]
    finish(server)


def test_a_relays_rendezvous_and_heartbeats(domain, tmp_path, flags):
    source = domain.queue("queue", temporary=True)
    sink = tensorlease.Domain(f"{domain.name}-far").queue("queue", temporary=True)

    def send():
        flags[0] = True
        with relay(source, src=0, timeout=TIMEOUT):
            pass

    def receive():
        wait_until(flags[1].item)
        with relay(sink, src=0, timeout=TIMEOUT) as running:
            running.wait(WAIT_LIMIT)

    ranks = start_ranks(tmp_path, send, receive)
    wait_until(flags[0].item)
    suspend(ranks[0])
    flags[1] = True
    for order in ranks, ranks[::-1]:
        source.put(1)
        assert sink.get(timeout=WAIT_LIMIT) == 1
        suspend(*order)
    source.close()
    finish_all(ranks)
    assert sink.ended()
