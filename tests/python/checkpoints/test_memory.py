# SPDX-License-Identifier: Apache-2.0
"""Tests a lone trainer's checkpoints in a domain."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time

import pytest
import torch
from checkpointing import loaded, new_domain, state_of
from support import WAIT_LIMIT, kill, start, wait_until

import tensorlease
from tensorlease.torch import Checkpointer


def test_the_last_save_is_the_newest_even_if_its_step_is_lower():
    domain = new_domain()
    checkpoints = Checkpointer(domain, "run")
    assert checkpoints.load() is None
    for value, step in enumerate([10, 20, 5, 5]):
        checkpoints.save(step, state_of(value))
        assert loaded(Checkpointer(domain, "run")) == (step, value)
    assert Checkpointer(domain, "another").load() is None


def test_a_kill_at_any_moment_leaves_the_last_whole_checkpoint():
    domain, chance = new_domain(), random.Random(0)
    returned = multiprocessing.RawValue("q", 0)

    def train(done):
        checkpoints = Checkpointer(domain, "run")
        for step in itertools.count(done + 1):
            checkpoints.save(step, state_of(step, 20_000))
            returned.value = step

    step = 0
    for _ in range(20):
        trainer = start(train, step)
        wait_until(lambda done=step: returned.value > done)
        time.sleep(chance.uniform(0, 0.003))
        kill(trainer)
        step, value = loaded(Checkpointer(domain, "run"))
        assert step == value and step - returned.value in (0, 1)
    Checkpointer(domain, "run").release()
    domain.check_no_leaks()


def test_two_live_processes_may_not_take_turns_under_one_name():
    def take_over():
        checkpoints.save(3, state_of(3))
        has_saved.set()
        signal.pause()

    domain, has_saved = new_domain(), multiprocessing.get_context("fork").Event()
    checkpoints, second = Checkpointer(domain, "run"), Checkpointer(domain, "run")
    for each in checkpoints, second, checkpoints:
        each.save(1, state_of(1))
    other = start(take_over)
    assert has_saved.wait(WAIT_LIMIT)
    with pytest.raises(ValueError, match="another process is saving checkpoints of 'run'"):
        checkpoints.save(2, state_of(2))
    assert loaded(checkpoints) == (3, 3)
    kill(other)
    checkpoints.save(4, state_of(4))
    assert loaded(checkpoints) == (4, 4)


def test_a_checkpointer_outlives_the_domain_object_that_it_was_given():
    with new_domain() as domain:
        checkpoints = Checkpointer(domain, "run")
    checkpoints.save(1, state_of(1))
    assert loaded(checkpoints) == (1, 1)


def test_a_failed_save_leaves_the_last_checkpoint():
    checkpoints = Checkpointer(new_domain(capacity=16 << 20), "run")
    checkpoints.save(1, state_of(1))
    checkpoints.save(2, state_of(2))
    with pytest.raises(TypeError, match="cannot pickle"):
        checkpoints.save(3, [state_of(3), threading.Lock()])
    with pytest.raises(tensorlease.OutOfMemoryError, match="cannot save a checkpoint of 'run'"):
        checkpoints.save(3, state_of(3, 1 << 20))
    assert loaded(checkpoints) == (2, 2)
    checkpoints.save(3, state_of(3))
    assert loaded(checkpoints) == (3, 3)


def test_two_snapshots_take_turns_and_need_no_new_pages_or_descriptors():
    domain = new_domain()
    checkpoints, tensors = Checkpointer(domain, "run"), [torch.ones(4096) for _ in range(500)]
    costs = []
    for step in range(8):
        domain.trim()  # A long pause would do the same.
        before = domain.stats().committed_bytes
        checkpoints.save(step, {"tensors": tensors, "losses": [0.5] * 100 * step})
        costs.append((domain.stats().committed_bytes - before, len(os.listdir("/proc/self/fd"))))
    assert costs[2:] == [(0, costs[0][1])] * 6
    assert 2 < domain.stats().held.bytes / sum(tensor.nbytes for tensor in tensors) < 2.05


def test_a_save_of_many_tensors_starts_no_round_of_collections():
    checkpoints, tensors = Checkpointer(new_domain(), "run"), [torch.ones(1) for _ in range(3000)]
    checkpoints.save(1, tensors)
    before = sum(generation["collections"] for generation in gc.get_stats())
    checkpoints.save(2, tensors)
    assert sum(generation["collections"] for generation in gc.get_stats()) - before <= 2
    assert gc.isenabled()


def test_a_signal_handler_may_save_in_the_middle_of_a_save():
    class Interrupting:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)
            return int, ()

    checkpoints = Checkpointer(new_domain(), "run")
    handler = signal.signal(signal.SIGUSR1, lambda *_: checkpoints.save(2, state_of(2)))
    try:
        checkpoints.save(1, Interrupting())
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert loaded(checkpoints) == (2, 2)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda domain: Checkpointer("name", "run"), TypeError, "expected a Domain"),
        (lambda domain: Checkpointer(domain, b"run"), TypeError, "expected a string"),
        (lambda domain: Checkpointer(domain, ""), ValueError, "1 to 80 bytes"),
        (lambda domain: Checkpointer(domain, "é" * 41), ValueError, "1 to 80 bytes"),
        (lambda domain: Checkpointer(domain, "run", "s3://bucket/a"), ValueError, "not a URL"),
        (lambda domain: Checkpointer(domain, "run", keep=0), ValueError, "at least 1"),
        (lambda domain: Checkpointer(domain, "run", timeout=-1), ValueError, "timeout is -1"),
        (lambda domain: Checkpointer(domain, "run", group=-100), TypeError, "a ProcessGroup"),
        (lambda domain: Checkpointer(domain, "run").save(-1, {}), ValueError, "step is -1"),
        (lambda domain: Checkpointer(domain, "run").save({}, 1), TypeError, "as an integer"),
    ],
)
def test_bad_arguments_are_refused(domain, call, error, text):
    with pytest.raises(error, match=text):
        call(domain)
