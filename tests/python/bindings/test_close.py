# SPDX-License-Identifier: Apache-2.0
"""Tests `Domain.close` and `with Domain(...)`."""

import gc
import multiprocessing
import os
import pickle
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, finish, run, through, wait_until

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease import Domain, DomainError


@pytest.fixture
def name():
    return f"close-{uuid.uuid4().hex}"


def has_ended(name):
    try:
        Domain.join(name)
    except DomainError:
        return True
    return False


def test_a_closed_object_refuses_every_call(name):
    with Domain(name) as domain:
        members = {domain}
    domain.close()
    for call in [
        lambda: domain.empty(1, "uint8"),
        lambda: domain.copy(b"bytes"),
        lambda: domain.queue("queue"),
        lambda: domain.ticket(np.zeros(1)),
        lambda: pickle.dumps(domain),
        lambda: tensorlease.SharedList([1], domain=domain),
        lambda: tensorlease.ServedLoader(domain, "loader"),
        lambda: tensorlease.serve(domain, "loader", []),
        domain.allocating,
        domain.catalog,
        domain.stats,
        domain.check_no_leaks,
        domain.__enter__,
    ]:
        with pytest.raises(DomainError, match=f"{name}.*is closed"):
            call()
    assert has_ended(name)
    assert domain.name == name and "closed" in repr(domain)
    assert domain in members and domain != Domain(name)


def test_the_block_closes_after_an_exception(name):
    with pytest.raises(KeyError), Domain(name) as domain:
        raise KeyError(domain.name)
    assert has_ended(name)


def test_the_process_really_leaves(name):
    def resources():
        maps = Path("/proc/self/maps").read_text().splitlines()
        shared = [line for line in maps if line.split()[1].endswith("s")]
        return len(os.listdir("/proc/self/task")), os.listdir("/proc/self/fd"), shared

    def body():
        gc.collect()
        before = resources()
        with Domain(name) as domain:
            through(domain.queue("queue"), {"a": torch.ones(9), "b": np.ones(9), "c": {1}})
            domain.catalog().publish("entry", domain.zeros(9, torch.int8))
            domain.cache("cache", 1 << 20).put("key", np.ones(9))
            with domain.allocating():
                torch.ones(1 << 20), np.ones(1 << 20)
            assert resources() != before
        assert has_ended(name)
        wait_until(lambda: resources() == before)

    run(body)


def test_tensors_channels_and_other_objects_stay_usable(name):
    with Domain(name) as domain:
        other, queue, array = Domain(name), domain.queue("queue"), domain.zeros(4, np.int8)
        loader = tensorlease.ServedLoader(domain, "loader", timeout=0)
    queue.domain.close()
    assert other == queue.domain and other.stats().held.bytes == 4
    other.close()
    through(queue, array)[:] = 7
    with pytest.raises(tensorlease.DeadlineError, match="nothing was served"):
        len(loader)
    del queue, loader
    gc.collect()
    assert array.tolist() == [7] * 4 and not has_ended(name)
    del array
    assert has_ended(name)


def test_the_default_domain_is_unharmed():
    queue = mp.Queue()
    with Domain() as default:
        pass
    assert Domain().name == default.name
    assert through(queue, torch.ones(2)).sum() == through(mp.Queue(), 2)


def test_a_child_that_is_starting_still_finds_the_domain(name):
    with Domain(name) as domain:
        # The call fails unless the child has unpickled the domain.
        child = multiprocessing.get_context("forkserver").Process(target=id, args=(domain,))
        child.start()
    finish(child)


def test_a_forked_child_closes_only_its_own_object(name):
    with Domain(name) as domain:
        run(domain.close)
        assert [member.pid for member in domain.stats().members] == [os.getpid()]


def test_a_call_in_progress_finishes_and_then_leaves(name):
    domain = Domain(name)
    entered, closed = threading.Event(), threading.Event()

    class Size:
        def __index__(self):
            entered.set()
            assert closed.wait(WAIT_LIMIT)
            return 3

    with ThreadPoolExecutor() as threads:
        result = threads.submit(lambda: domain.zeros([Size()], np.int8).tolist())
        assert entered.wait(WAIT_LIMIT)
        domain.close()
        assert not has_ended(name)
        closed.set()
        assert result.result(WAIT_LIMIT) == [0, 0, 0]
    assert has_ended(name)


def test_threads_may_race_with_close(name):
    def use(domain, started):
        with pytest.raises(DomainError, match="is closed"):
            while True:
                domain.zeros(1 << 20, "uint8")
                started.set()

    with ThreadPoolExecutor() as threads:
        for _ in range(10):
            domain, started = Domain(name), threading.Event()
            users = [threads.submit(use, domain, started) for _ in range(3)]
            assert started.wait(WAIT_LIMIT)
            for call in [*users, threads.submit(domain.close), threads.submit(domain.close)]:
                call.result(WAIT_LIMIT)
            assert has_ended(name)
