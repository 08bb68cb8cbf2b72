# SPDX-License-Identifier: Apache-2.0
"""Tests `TENSORLEASE_GUARD`. tests/ipc/guard_test.cpp has the tests that need no Python."""

import ctypes
import faulthandler
import inspect
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest
import support
import torch
from support import WAIT_LIMIT

import tensorlease
import tensorlease.torch

STOPPED = -signal.SIGSEGV


@pytest.fixture
def run(capfd, monkeypatch):
    """Runs `body(domain)` in a child that has a new domain, and returns its standard error."""

    def enter(body):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        body(tensorlease.Domain(f"guard-{uuid.uuid4().hex}"))

    def run(body, exit_code=0, guard="1"):
        monkeypatch.setenv("TENSORLEASE_GUARD", guard)
        child = support.start(enter, body)
        child.join(WAIT_LIMIT)
        errors = capfd.readouterr().err
        assert child.exitcode == exit_code, errors
        return errors

    return run


def frame_of(function, text):
    """Returns how a report shows the function's line that has `text`."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(index for index, line in enumerate(lines) if text in line)
    return f'File "{__file__}", line {number} in {function.__name__}\n'


def double(batch):
    batch.mul_(2)


def check_report(errors, origin):
    assert errors.count(f"wrote to a tensor that it received from {origin}: ") == 1, errors
    assert frame_of(double, "mul_") in errors


def from_topic(domain, value):
    with domain.topic("batches").subscribe() as subscription:
        domain.topic("batches").put(value)
        return subscription.get(timeout=WAIT_LIMIT)


def from_catalog(domain, value):
    domain.catalog().publish("état\x1b", value)
    return domain.catalog().get("état\x1b")[1]


def from_cache(domain, value):
    domain.cache("values").put(0, value)
    return domain.cache("values").get(0)


def from_task(domain, value):
    domain.queue("tasks").put(value)
    with domain.queue("tasks").take(WAIT_LIMIT) as task:
        return task


def from_computation(domain, value):
    return domain.cache("values").get_or_compute(0, lambda: value)


def from_weights(domain, value):
    model = torch.nn.Linear(len(value), 1)
    tensorlease.torch.publish_state_dict(domain.catalog(), "model", model)
    tensorlease.torch.load_state_dict(domain.catalog(), "model", model)
    model(value)
    return model.weight


TOPIC = 'topic "batches"'


@pytest.mark.parametrize(
    ("receive", "origin"),
    [
        (from_topic, TOPIC),
        (from_catalog, r'catalog entry "état\x1b"'),
        (from_cache, 'cache "values"'),
        (from_computation, 'cache "values"'),
        (from_task, 'queue "tasks"'),
        (from_weights, 'catalog entry "model"'),
    ],
)
def test_a_write_stops_the_process_with_the_channel_and_the_line(run, receive, origin):
    check_report(run(lambda domain: double(receive(domain, torch.ones(4))), STOPPED), origin)


def test_only_the_thread_that_wrote_is_shown(run):
    def body(domain):
        thread = threading.Thread(target=double, args=(from_topic(domain, torch.ones(4)),))
        thread.start()
        thread.join(WAIT_LIMIT)

    errors = run(body, STOPPED)
    check_report(errors, TOPIC)
    assert frame_of(body, "thread.join") not in errors


def test_a_write_by_several_threads_of_openmp_is_reported_once(run):
    def body(domain):
        batch = from_topic(domain, torch.ones(1 << 20))
        torch.set_num_threads(4)
        double(batch)

    check_report(run(body, STOPPED), TOPIC)


def test_a_write_by_a_thread_without_python_shows_every_thread(run):
    def body(domain):
        batch, libc, thread = from_topic(domain, torch.ones(4)), ctypes.CDLL(None), ctypes.c_ulong()
        # The function `time` stores its result at its argument.
        libc.pthread_create(
            ctypes.byref(thread), None, libc.time, ctypes.c_void_p(batch.data_ptr())
        )
        libc.pthread_join(thread, None)

    errors = run(body, STOPPED)
    assert TOPIC in errors
    assert frame_of(body, "pthread_join") in errors


def test_a_later_faulthandler_does_not_hide_the_report(run):
    def body(domain):
        faulthandler.disable()
        batch = from_topic(domain, torch.ones(4))
        faulthandler.enable(2)
        double(batch)

    check_report(run(body, STOPPED), TOPIC)


def test_another_fault_still_reaches_faulthandler(run):
    def body(domain):
        faulthandler.enable(2)
        from_topic(domain, torch.ones(4))
        ctypes.string_at(0)

    errors = run(body, STOPPED)
    assert errors.count("Fatal Python error: Segmentation fault") == 1
    assert "tensorlease: pid" not in errors


PROJECT = """
import ctypes, resource

def test_write(tensorlease_domain):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    value = tensorlease_domain.zeros(4, "uint8")
    value = tensorlease_domain.cache("values").get_or_compute(0, lambda: value)
    ctypes.c_uint8.from_address(value.data_ptr()).value = 1
"""


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_pytest_shows_the_report_once(tmp_path, capture):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_project.py").write_text(PROJECT)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", f"--capture={capture}", tmp_path],
        env=os.environ | {"TENSORLEASE_GUARD": "1"},
        capture_output=True,
        text=True,
        timeout=WAIT_LIMIT,
    )
    assert result.returncode == STOPPED, result.stdout
    assert result.stderr.count('received from cache "values"') == 1
    assert result.stderr.count('test_project.py", line 8 in test_write') == 1


class Doubling:
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return double(self.table)


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, tensorlease.torch.DataLoader])
def test_a_loaders_worker_reports_a_write_to_what_it_inherited(run, loader):
    def body(domain):
        dataset = Doubling(from_topic(domain, torch.ones(4)))
        with pytest.raises(RuntimeError, match="worker"):
            list(loader(dataset, num_workers=1, multiprocessing_context="fork"))
        os._exit(0)

    check_report(run(body), TOPIC)


def train_with_two_crashes(domain):
    """Saves step 10, and resumes from it twice. A crash loses the three steps after it."""
    weight = torch.nn.Parameter(torch.ones(4))

    def train(steps, state=None):
        optimiser = torch.optim.Adam([weight])
        if state is not None:
            optimiser.load_state_dict(state)
        for _ in range(steps):
            weight.grad = torch.ones(4)
            optimiser.step()
        return optimiser.state_dict()

    domain.catalog().publish("checkpoint", train(10))
    for steps in 3, 3, 30:
        state = train(steps, domain.catalog().get("checkpoint")[1])
    os.write(2, f"step {state['state'][0]['step']:.0f} after 40".encode())


def test_an_optimiser_that_resumes_inside_a_catalog_entry_is_caught(run):
    torch.optim.Adam([torch.ones(1)])  # This imports what both children need.
    assert run(train_with_two_crashes, guard="0") == "step 46 after 40"
    errors = run(train_with_two_crashes, STOPPED)
    assert 'received from catalog entry "checkpoint"' in errors
    assert re.search(r'first\):\n  File ".*/adam\.py", line \d+', errors)
    assert frame_of(train_with_two_crashes, "state = train(") in errors


def test_a_guarded_tensor_is_shared_and_is_passed_on_without_a_copy(run):
    def body(domain):
        own = domain.zeros(8, torch.float32)
        guarded = from_catalog(domain, own)
        assert guarded.data_ptr() != own.data_ptr()
        assert tensorlease.is_shared(guarded) and guarded.share_memory_().is_shared()
        view = guarded[2:]
        others = [
            support.through(domain.queue("queue"), view),
            tensorlease.redeem(domain.ticket(view)).torch(),
            from_topic(domain, view),
            from_cache(domain, view.numpy()),
            np.from_dlpack(tensorlease.from_dlpack(view)),
            torch.from_dlpack(view),
        ]
        own += torch.arange(8)
        assert [other.tolist() for other in others] == [[2, 3, 4, 5, 6, 7]] * len(others)
        support.run(lambda: np.testing.assert_equal(view.tolist(), [2, 3, 4, 5, 6, 7]))

    assert run(body) == ""


def test_the_drop_in_keeps_guarded_and_writable_storages_apart():
    # A forked child would inherit a default domain that was opened without the guard.
    source = """if True:
        import torch, tensorlease, tensorlease.multiprocessing as mp
        own, queue = tensorlease.Domain().zeros(4, torch.float32), mp.Queue()
        topic = tensorlease.Domain().topic("batches", policy="latest")
        topic.put(own)
        guarded = topic.subscribe().get_nowait()
        for sent in guarded, own, guarded:
            queue.put(sent)
            queue.get(timeout=60).add_(1)
        print(guarded.tolist() == own.tolist() == [3] * 4, flush=True)
        guarded.mul_(2)
    """
    result = subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | {"TENSORLEASE_GUARD": "1"},
        capture_output=True,
        text=True,
        timeout=WAIT_LIMIT,
    )
    assert (result.returncode, result.stdout) == (STOPPED, "True\n"), result.stderr
    assert f"received from {TOPIC}: " in result.stderr


def test_empty_and_freed_memory_reads_as_nan(run):
    def body(domain):
        names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64"
        for dtype in (getattr(torch, name) for name in names.split()):
            assert domain.empty(9, dtype).to(torch.complex128).isnan().all()
        batch = from_topic(domain, domain.zeros(4, torch.float32))
        stale = ctypes.c_float.from_address(batch.data_ptr())
        assert stale.value == 0
        del batch
        assert np.isnan(stale.value)

    assert run(body) == ""


def test_a_bad_value_is_refused(monkeypatch):
    monkeypatch.setenv("TENSORLEASE_GUARD", "on")
    with pytest.raises(ValueError, match='TENSORLEASE_GUARD is "on", but must be 0 or 1'):
        tensorlease.Domain(f"guard-{uuid.uuid4().hex}")
