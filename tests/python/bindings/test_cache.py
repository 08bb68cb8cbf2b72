# SPDX-License-Identifier: Apache-2.0
"""Tests a cache's keys and values in Python, and computing a key among processes."""

import dataclasses
import multiprocessing
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, die, finish, kill, run_script, start

import tensorlease

MIB = 1 << 20


@pytest.fixture
def cache(domain):
    cache = domain.cache("c", capacity=MIB)
    yield cache
    cache.clear()


@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    tags: set


def test_values_are_what_a_queue_carries_and_a_hit_copies_nothing(cache):
    value = {"a": np.arange(6).reshape(2, 3).T, "rest": [Sample(torch.ones(2), {1}), None]}
    assert cache.put("k", value)
    value["a"][0, 0] = 9
    first, second = cache.get("k"), pickle.loads(pickle.dumps(cache)).get("k")
    assert first["a"].tolist() == [[0, 3], [1, 4], [2, 5]] and not first["a"].flags.writeable
    assert first["a"].ctypes.data == second["a"].ctypes.data
    assert first["rest"][0].image.data_ptr() == second["rest"][0].image.data_ptr()
    assert first["rest"][0].tags == {1}

    own = cache.domain.zeros(4, torch.int32)
    cache.put("own", own)
    assert cache.get("own").data_ptr() == own.data_ptr()


def test_a_miss_differs_from_a_value_of_none(cache):
    cache.put(1, None)
    assert (cache.get(1, "absent"), cache.get(2, "absent"), cache.get(2)) == (None, "absent", None)
    assert cache.get_or_compute(1, pytest.fail) is None
    assert (1 in cache, 2 in cache, len(cache)) == (True, False, 1)
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.hit_rate, stats.entries) == (2, 2, 0.5, 1)
    assert cache.domain.stats().caches == [stats]
    assert (cache.remove(1), cache.remove(1), len(cache)) == (True, False, 0)


def test_keys_are_equal_as_in_a_dict(cache):
    keys = [1, "1", b"1", -1, 2**64 - 1, 2**200, "", b"", "é", "é".encode(), "\udcc3\udca9", "\0"]
    for index, key in enumerate(keys):
        cache.put(key, index)
    assert [cache.get(key) for key in keys] == list(range(len(keys)))
    assert [cache.get(key) for key in (True, np.int8(1), torch.tensor(1), np.str_("1"))] == [
        0,
        0,
        0,
        1,
    ]


@pytest.mark.parametrize("key", [1.0, None, (1, 2), bytearray(b"1")])
def test_other_keys_are_refused(cache, key):
    for call in cache.get, cache.remove, cache.__contains__, lambda key: cache.put(key, 1):
        with pytest.raises(TypeError, match="an integer, a string or bytes, not"):
            call(key)


def test_bad_input_changes_nothing(cache):
    cache.put(1, "old")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        cache.put(1, lambda: None)
    with pytest.raises(ValueError, match="4097 bytes"):
        cache.put("k" * 4097, 1)
    with pytest.raises(TypeError, match="needs a function to call, not int"):
        cache.get_or_compute(1, 5)
    with pytest.raises(ValueError, match="not 'lru' or 'keep'"):
        cache.domain.cache("d", policy="LRU")
    with pytest.raises(ValueError, match="capacity is -1"):
        cache.domain.cache("d", -1)
    assert (cache.get(1), len(cache), cache.domain.find_cache("d")) == ("old", 1, None)


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: Sample(array, set()), bytes])
def test_a_value_too_large_to_keep_is_not_even_copied(wrap):
    domain = tensorlease.Domain(f"small-{os.getpid()}", capacity=2 * MIB)
    cache = domain.cache("c", MIB, temporary=True)
    large = wrap(np.ones(3 * MIB, np.uint8))
    assert cache.get_or_compute(1, lambda: large) is large
    cache.put(1, "old")
    assert not cache.put(1, large)
    assert (len(cache), cache.stats().rejections) == (0, 2)


def test_an_exhausted_domain_fails_a_put_but_loses_no_computed_value():
    domain = tensorlease.Domain(f"small-{os.getpid()}", capacity=2 * MIB)
    cache = domain.cache("c", 100 * MIB, temporary=True)
    value = np.ones(MIB, np.uint8)
    cache.put(1, value)
    with pytest.raises(tensorlease.OutOfMemoryError, match=r'cache "c" holds 1\.0 MiB'):
        cache.put(2, value)
    assert cache.get_or_compute(2, lambda: value) is value
    assert (len(cache), cache.stats().rejections) == (1, 1)


def test_shuffled_epochs_hit_under_keep_and_hardly_under_lru(domain):
    rates = {}
    for policy in "keep", "lru":
        cache = domain.cache(policy, 100 * 16384, policy=policy, temporary=True)
        random = np.random.default_rng(0)
        for epoch in range(3):
            before = cache.stats().hits
            for index in random.permutation(200):
                cache.get_or_compute(index, lambda: np.zeros(16384, np.uint8))
            rates[policy, epoch] = (cache.stats().hits - before) / 200
        assert cache.stats().bytes <= cache.capacity and cache.policy == policy
    assert rates["keep", 2] >= 0.48 and rates["lru", 2] < 0.3


def test_processes_compute_each_key_once(cache):
    computed = cache.domain.queue("computed", capacity=1000)

    def compute(key):
        computed.put(key)
        time.sleep(0.001)
        return np.full(8, key)

    def read_all():
        for key in range(100):
            assert cache.get_or_compute(key, lambda: compute(key), WAIT_LIMIT)[7] == key  # noqa: B023

    for child in [start(read_all) for _ in range(4)]:
        finish(child)
    computed.close()
    assert sorted(computed) == list(range(100))


def test_a_waiter_runs_handlers_and_threads_and_then_takes_over(cache, queue):
    child = start(lambda: cache.get_or_compute(1, lambda: (queue.put(0), time.sleep(WAIT_LIMIT))))
    queue.get(timeout=WAIT_LIMIT)
    with pytest.raises(TimeoutError, match=f"pid {child.pid} .* is computing it"):
        cache.get_or_compute(1, pytest.fail, timeout=0.01)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        cache.get_or_compute(1, pytest.fail, timeout=WAIT_LIMIT)
    killer = threading.Timer(0.05, kill, (child,))
    killer.start()
    assert cache.get_or_compute(1, lambda: "mine", timeout=WAIT_LIMIT) == "mine"
    killer.join()


@pytest.mark.parametrize("function", [lambda: 1 / 0, lambda: threading.Lock()])
def test_a_failure_leaves_the_key_to_others_while_its_traceback_lives(cache, function):
    with pytest.raises((ZeroDivisionError, TypeError)) as kept:
        cache.get_or_compute(1, function)
    finish(start(cache.get_or_compute, 1, lambda: "child", 0))
    assert cache.get(1) == "child" and kept.traceback


class UnloadableError(Exception):
    def __init__(self, first, _second):
        super().__init__(first)


def test_a_result_that_cannot_be_unpickled_is_not_kept(cache):
    with pytest.raises(TypeError, match="_second"):
        cache.get_or_compute("key", lambda: UnloadableError(1, 2))
    assert cache.get_or_compute("key", lambda: 1) == 1


def test_a_child_that_returns_from_the_function_leaves_the_claim_to_its_parent(cache):
    def fork_and_fail():
        if (pid := os.fork()) == 0:
            raise ChildProcessError
        os.waitpid(pid, 0)
        finish(start(pytest.raises, TimeoutError, cache.get_or_compute, 1, int, 0))
        return "parent"

    try:
        assert cache.get_or_compute(1, fork_and_fail) == "parent"
    except ChildProcessError:
        os._exit(0)


def test_an_unrelated_process_reads_what_a_killed_one_put(cache):
    finish(start(lambda: (cache.put("k", {"x": np.arange(3)}), die())), -signal.SIGKILL)
    source = """
        import sys, tensorlease
        print(tensorlease.Domain.join(sys.argv[1]).cache("c").get("k")["x"])
    """
    assert run_script(source, cache.domain.name) == "[0 1 2]\n"


def test_a_temporary_cache_reaches_a_spawned_child_and_ends_with_its_handles(domain):
    cache = domain.cache("t", temporary=True)
    child = multiprocessing.get_context("spawn").Process(target=cache.put, args=(1, b"v" * 999))
    child.start()
    finish(child)
    assert cache.get(1) == b"v" * 999
    del cache, child
    assert domain.find_cache("t") is None
