# SPDX-License-Identifier: Apache-2.0
"""Tests Ctrl-C, which a terminal sends to the main process and to all its workers."""

import _thread
import functools
import os
import signal
import subprocess
import threading
import time

import loading
import pytest
import support
import torch
from loading import Counting, Mapped
from support import wait_until

import tensorlease
from tensorlease.torch import DataLoader
from tensorlease.torch._loader import endpoint, processes

pytestmark = loading.more_workers_than_cores


def in_own_process_group(test):
    @functools.wraps(test)
    def run(**arguments):
        def body():
            os.setpgid(0, 0)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            test(**arguments)

        support.run(body)

    return run


def press_ctrl_c():
    os.killpg(os.getpid(), signal.SIGINT)


def press_and_catch_ctrl_c():
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c()
        time.sleep(support.WAIT_LIMIT)


@pytest.mark.parametrize("has_own_handler", [False, True])
@in_own_process_group
def test_the_same_workers_go_on_after_ctrl_c(has_own_handler):
    def interrupt(*_):
        raise KeyboardInterrupt

    if has_own_handler:
        signal.signal(signal.SIGINT, interrupt)
    loader = DataLoader(Mapped(loading.pid, 12), None, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    workers = [next(batches), next(batches)]
    press_and_catch_ctrl_c()
    assert (list(batches), list(loader)) == (workers * 5, workers * 6)


@in_own_process_group
def test_workers_keep_their_state_if_ctrl_c_interrupts_the_start_of_an_epoch():
    gate = tensorlease.Domain().zeros(1, torch.bool)
    options = {"persistent_workers": True, "collate_fn": lambda n: wait_until(gate.item) or n}
    gate[0] = True
    loader = DataLoader(Counting(), None, num_workers=1, **options)
    assert list(loader) == [1]
    gate[0] = False
    iter(loader)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, press_ctrl_c).start()
        iter(loader)
    gate[0] = True
    assert list(loader) == [3]


@pytest.mark.parametrize("is_in_next", [False, True])
@in_own_process_group
def test_a_worker_that_ctrl_c_ends_as_it_starts_is_replaced_with_the_same_seeds(is_in_next):
    def start(make):
        torch.manual_seed(5)
        return iter(make(Mapped(loading.draws, 3), None, num_workers=1))

    wanted = list(start(torch.utils.data.DataLoader))
    is_starting = tensorlease.Domain().zeros(1, torch.bool)
    run = endpoint.WorkerEndpoint.run

    def start_slowly(*args):
        """Ends as a spawned worker does, or else as a fork server's, if its imports are cut off."""
        if not is_starting:
            ending = (lambda *_: os._exit(1)) if is_in_next else signal.SIG_DFL
            signal.signal(signal.SIGINT, ending)
            is_starting[0] = True
            time.sleep(600)
        run(*args)

    endpoint.WorkerEndpoint.run = start_slowly
    batches = start(DataLoader)
    wait_until(is_starting.item)
    if is_in_next:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, press_ctrl_c).start()
            next(batches)
    else:
        press_and_catch_ctrl_c()
    loading.assert_same(list(batches), wanted)


@in_own_process_group
def test_a_loop_that_ctrl_c_ends_does_not_wait_for_a_slow_batch():
    processes._SECONDS_TO_EXIT = 600
    is_busy = tensorlease.Domain().zeros(1, torch.bool)

    def sample(_index):
        is_busy[0] = True
        for _ in range(60_000):
            time.sleep(0.01)

    batches = iter(DataLoader(Mapped(sample, 1), None, num_workers=1))
    (worker,) = batches._workers
    wait_until(is_busy.item)
    press_and_catch_ctrl_c()
    del batches
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    "interrupt",
    [
        lambda: _thread.start_new_thread(_thread.interrupt_main, ()),
        lambda: os.kill(os.getpid(), signal.SIGINT),
        functools.partial(signal.raise_signal, signal.SIGINT),
    ],
)
@in_own_process_group
def test_a_dataset_can_interrupt_itself_and_its_worker_still_survives_ctrl_c(interrupt):
    def sample(index):
        try:
            interrupt()
            wait_until(lambda: False)
        except KeyboardInterrupt:
            return index

    loader = DataLoader(Mapped(sample, 2), None, num_workers=1, persistent_workers=True)
    assert list(loader) == [0, 1]
    press_and_catch_ctrl_c()
    wait_until(lambda: loader._iterator._pool._get_flag(endpoint.INTERRUPTED))
    assert list(loader) == [0, 1]


@in_own_process_group
def test_a_program_that_a_worker_runs_can_be_interrupted():
    dataset = Mapped(lambda _: subprocess.call(["sh", "-c", "kill -INT $$"]), 1)
    assert list(DataLoader(dataset, None, num_workers=1)) == [-signal.SIGINT]
