# SPDX-License-Identifier: Apache-2.0
"""Tests serving one loader to several trainers."""

import itertools
import os
import pickle
import signal
import threading
import time
from functools import partial

import loading
import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, die, finish, kill, run, run_script, start, wait_until
from torch.utils.data import DistributedSampler, default_collate

from tensorlease import ServedLoader, ServerError, serve
from tensorlease.torch import DataLoader

pytestmark = loading.more_workers_than_cores

LENGTH = 12
WHOLE = list(range(LENGTH))


class Batches:
    """Yields arrays that are each filled with their index, and calls `before(index)` first."""

    def __init__(self, before=lambda index: None):
        self.before = before

    def __len__(self):
        return LENGTH

    def __iter__(self):
        for index in WHOLE:
            self.before(index)
            yield np.full(1000, index)


@pytest.fixture
def domain(domain):
    yield domain
    domain.check_no_leaks()
    wait_until(lambda: not domain.stats().topics)


def start_server(domain, batches=None, **options):
    # No test may pass only because the server's patience ran out.
    options.setdefault("patience", 10 * WAIT_LIMIT)
    return start(partial(serve, domain, "data", batches or Batches(), **options))


def open_loader(domain):
    return ServedLoader(domain, "data", timeout=WAIT_LIMIT)


def indices(batches):
    return [int(batch[0]) for batch in batches]


def train(domain, epochs, between=lambda: None):
    loader = open_loader(domain)
    for epoch in epochs:
        assert (indices(loader), loader.epoch) == (WHOLE, epoch)
        between()


def asking_for(domain, epoch):
    topics = [t for t in domain.stats().topics if t.name.endswith(f"/{epoch}/batches")]
    return sum(len(topic.subscribers) for topic in topics)


def test_trainers_share_every_epoch_though_one_is_slow_between_them(domain):
    loaded = domain.zeros(LENGTH, np.int64)

    def count(index):
        loaded[index] += 1

    trainers = [start(train, domain, range(3), partial(time.sleep, s)) for s in (0, 0, 0.1)]
    server = start_server(domain, Batches(count), trainers=3, epochs=3)
    for child in *trainers, server:
        finish(child)
    assert loaded.tolist() == [3] * LENGTH


def test_the_first_epoch_waits_for_the_trainers(domain):
    server = start_server(domain, trainers=2, epochs=1)
    assert len(open_loader(domain)) == LENGTH
    loader = ServedLoader(domain, "data", timeout=0.1)
    epoch = iter(loader)
    with pytest.raises(TimeoutError, match="no epoch started"):
        next(epoch)
    other = start(train, domain, [0])
    wait_until(lambda: any(topic.depth == 4 for topic in domain.stats().topics))
    loader._timeout = WAIT_LIMIT
    assert indices(epoch) == WHOLE
    finish(other)
    finish(server)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_data_loaders_batches_are_reshuffled_and_not_copied(domain, persistent):
    def collate(samples):
        batch = default_collate(samples)
        return batch, batch.data_ptr()

    def serve_images():
        dataset = loading.Mapped(lambda index: torch.full((10_000,), index), 2 * LENGTH)
        sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
        options = {"collate_fn": collate, "num_workers": 2, "persistent_workers": persistent}
        loader = DataLoader(dataset, batch_size=2, sampler=sampler, **options)
        serve(domain, "data", loader, epochs=2, set_epoch=sampler.set_epoch)

    server = start(serve_images)
    loader, orders = open_loader(domain), [[], []]
    for order in orders:
        for batch, address in loader:
            # Forked processes have the domain at one address.
            assert batch.data_ptr() == address
            order += batch[:, 0].tolist()
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(2 * LENGTH))
    finish(server)


def test_a_late_trainer_gets_the_next_whole_epoch(domain):
    server = start_server(domain, epochs=2)
    loader = open_loader(domain)
    epoch = iter(loader)
    next(epoch)
    late = start(train, domain, [1])
    wait_until(lambda: asking_for(domain, 1) == 1)
    assert indices(epoch) == WHOLE[1:]
    assert indices(loader) == WHOLE
    finish(late)
    finish(server)


@pytest.mark.parametrize("after", [0, 3, LENGTH, LENGTH + 1])
def test_a_killed_trainer_holds_nothing_back(domain, after):
    def doomed():
        loader = open_loader(domain)
        epoch = iter(loader)
        wait_until(lambda: asking_for(domain, 0) == 2 and any_sent())
        _kept = list(itertools.islice(epoch, after))
        die()

    def any_sent():
        return any(t.sent for t in domain.stats().topics if t.name.endswith("/batches"))

    server = start_server(domain, trainers=2, epochs=2)
    victim = start(doomed)
    train(domain, range(2))
    finish(victim, -signal.SIGKILL)
    finish(server)


def test_what_a_killed_trainer_had_not_read_is_freed_while_the_server_is_idle(domain):
    def read_nothing():
        _epoch = iter(open_loader(domain))
        time.sleep(WAIT_LIMIT)

    server = start_server(domain, [np.ones(10)] * 3)
    trainer = start(read_nothing)
    wait_until(lambda: any(topic.closed for topic in domain.stats().topics))
    assert domain.stats().held.storages == 3
    kill(trainer)
    domain.check_no_leaks(timeout=5)
    kill(server)


@pytest.mark.parametrize("sent", [1, LENGTH])
def test_a_trainer_that_asks_just_after_an_epoch_began_gets_the_next(domain, monkeypatch, sent):
    other, loader = open_loader(domain), open_loader(domain)
    server = start_server(domain, epochs=2)
    stale = [loader._connect()]
    epoch = iter(other)
    indices(epoch if sent == LENGTH else itertools.islice(epoch, sent))
    with monkeypatch.context() as patch:
        patch.setattr(loader, "_connect", stale.pop)
        late = iter(loader)
    other.close()
    assert (indices(late), loader.epoch) == (WHOLE, 1)
    finish(server)


def test_a_trainer_that_breaks_and_stays_holds_nothing_back(domain):
    server = start_server(domain, trainers=2, epochs=3)
    other = start(train, domain, range(3))
    loader = open_loader(domain)
    for _ in loader:
        break
    finish(other)
    finish(server)


def test_when_all_break_the_epoch_is_given_up_and_they_share_the_next(domain):
    def take_two(pause):
        loader = open_loader(domain)
        for epoch in range(3):
            assert (indices(itertools.islice(loader, 2)), loader.epoch) == ([0, 1], epoch)
            time.sleep(pause)

    def refuse_the_last(index):
        assert index < LENGTH - 1

    server = start_server(domain, Batches(refuse_the_last), trainers=2, epochs=3)
    for child in start(take_two, 0), start(take_two, 0.1), server:
        finish(child)


@pytest.mark.parametrize("closes", [False, True])
def test_a_trainer_that_does_not_return_is_left_behind(domain, closes):
    server = start_server(domain, trainers=2, **({} if closes else {"patience": 0.1}))
    other = start(train, domain, range(3))
    loader = open_loader(domain)
    assert indices(loader) == WHOLE
    if closes:
        loader.close()
    finish(other)
    assert (indices(loader), loader.epoch) == (WHOLE, 3)
    kill(server)


def test_a_new_iter_ends_the_last(domain):
    server = start_server(domain, epochs=2)
    loader = open_loader(domain)
    first = iter(loader)
    next(first)
    second = iter(loader)
    assert indices(second) == WHOLE and indices(second) == []
    with pytest.raises(RuntimeError, match=r"ended by a later iter\(\)"):
        next(first)
    finish(server)
    assert len(loader) == LENGTH
    with pytest.raises(ServerError, match="no epoch left"):
        iter(loader)


def test_the_servers_death_is_an_error_and_a_new_server_takes_over(domain):
    def die_with_a_worker_alive(index):
        if index == 3:
            # Like a loader's worker, this child inherits all of the server's handles.
            if os.fork() == 0:
                cue.get(timeout=WAIT_LIMIT)
                os._exit(0)
            wait_until(lambda: asking_for(domain, 1) == 1)
            die()

    def wait_in_vain():
        with pytest.raises(ServerError, match="'data' died"):
            list(open_loader(domain))

    cue = domain.queue("cue")
    server = start_server(domain, Batches(die_with_a_worker_alive))
    loader = open_loader(domain)
    epoch = iter(loader)
    next(epoch)
    late = start(wait_in_vain)
    assert indices(itertools.islice(epoch, 2)) == [1, 2]
    for _ in range(2):
        with pytest.raises(ServerError, match="'data' died"):
            next(epoch)
    finish(late)
    restarted = start_server(domain, epochs=1)
    assert indices(loader) == WHOLE
    finish(restarted)
    cue.put(None)
    finish(server, -signal.SIGKILL)


def test_a_death_between_epochs_is_an_error_at_once(domain):
    server = start_server(domain)
    loader = open_loader(domain)
    assert indices(loader) == WHOLE
    kill(server)
    with pytest.raises(ServerError, match="died"):
        iter(loader)


@pytest.mark.parametrize("bad", [0, 5])
def test_the_iterables_exception_reaches_server_and_trainer(domain, bad):
    def fail(index):
        if index == bad:
            raise OSError("a bad JPEG")

    def serve_and_fail():
        with pytest.raises(OSError, match="a bad JPEG"):
            serve(domain, "data", Batches(fail))

    server = start(serve_and_fail)
    received = []
    with pytest.raises(ServerError, match=r"(?s)failed:\nTraceback.*OSError: a bad JPEG"):
        for batch in open_loader(domain):
            received += indices([batch])
    assert received == WHOLE[:bad]
    finish(server)


def test_a_second_server_is_refused_and_the_first_goes_on(domain):
    first = threading.Thread(target=serve, args=(domain, "data", iter(Batches())), daemon=True)
    first.start()
    loader = open_loader(domain)
    with pytest.raises(TypeError, match=r"has no len\(\)"):
        len(loader)
    with pytest.raises(ServerError, match="has a server already"):
        serve(domain, "data", [1])
    assert indices(loader) == WHOLE
    first.join(WAIT_LIMIT)
    assert not first.is_alive()


def test_of_servers_that_start_at_once_one_serves(domain):
    def try_to_serve():
        try:
            serve(domain, "data", Batches(), epochs=1)
        except ServerError:
            os._exit(7)

    servers = [start(try_to_serve) for _ in range(4)]
    wait_until(lambda: [server.exitcode for server in servers].count(7) == 3)
    train(domain, [0])
    wait_until(lambda: {server.exitcode for server in servers} == {0, 7})


def test_an_empty_epoch_and_a_loader_that_is_pickled_or_inherited(domain):
    server = start(partial(serve, domain, "data", [], epochs=3))
    loader = open_loader(domain)
    assert (len(loader), list(loader)) == (0, [])
    loader.close()
    run(lambda: list(loader) == [] or die())
    assert list(pickle.loads(pickle.dumps(loader))) == []
    finish(server)


def test_waits_end_at_their_timeouts(domain):
    with pytest.raises(TimeoutError, match="nothing was served as 'data'"):
        len(ServedLoader(domain, "data", timeout=0.02))
    with pytest.raises(TimeoutError, match="0 of 2 trainers asked for epoch 0"):
        serve(domain, "data", [1], trainers=2, timeout=0.02)

    def take_nothing():
        _epoch = iter(open_loader(domain))
        time.sleep(WAIT_LIMIT)

    def is_held_up():
        with pytest.raises(TimeoutError) as failure:
            serve(domain, "data", Batches(), timeout=0.2)
        return "the slowest trainer took no batch for 0.2 s" in str(failure.value)

    stuck = start(take_nothing)
    wait_until(is_held_up)
    kill(stuck)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"name": ""}, ValueError, "0 bytes"),
        ({"name": "é" * 76}, ValueError, "152 bytes"),
        ({"name": 1}, TypeError, "a string"),
        ({"batches": 3}, TypeError, "an iterable"),
        ({"batches": iter([1]), "epochs": 2}, ValueError, "has only one"),
        ({"trainers": 0}, ValueError, "trainers is 0"),
        ({"epochs": -1}, ValueError, "epochs is -1"),
        ({"patience": float("nan")}, ValueError, "patience is nan"),
        ({"set_epoch": 1}, TypeError, "a function"),
    ],
)
def test_bad_arguments_are_named(domain, arguments, error, text):
    with pytest.raises(error, match=text):
        serve(domain, **{"name": "data", "batches": [1], "timeout": 0} | arguments)


def test_unrelated_programs_need_no_torch(domain):
    server = start_server(domain, [{"step": 1}, {"step": 2}], epochs=1)
    source = """
        import sys, tensorlease
        loader = tensorlease.ServedLoader(tensorlease.Domain(sys.argv[1]), "data")
        print(len(loader), list(loader), "torch" in sys.modules)
    """
    assert run_script(source, domain.name) == "2 [{'step': 1}, {'step': 2}] False\n"
    finish(server)
