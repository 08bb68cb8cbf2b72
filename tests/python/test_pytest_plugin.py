# SPDX-License-Identifier: Apache-2.0
"""Runs pytest on another project, which finds the plugin by its entry point."""

import re
import subprocess
import sys

from support import WAIT_LIMIT

PROJECT = """
import multiprocessing
import sys

import pytest

names, kept = [], []

def send(queue):
    queue.put(queue.domain.zeros(1000, "uint8"))

def run_child(queue, method):
    child = multiprocessing.get_context(method).Process(target=send, args=(queue,))
    child.start()
    child.join()

@pytest.fixture
def batch(tensorlease_domain):
    return tensorlease_domain.zeros(8, "uint8")

def test_the_package_is_not_imported():
    assert "_tensorlease_pytest" in sys.modules and "tensorlease" not in sys.modules

@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_clean(tensorlease_domain, batch, method):
    assert tensorlease_domain.name not in names
    names.append(tensorlease_domain.name)
    queue = tensorlease_domain.queue("queue")
    run_child(queue, method)
    received = queue.get(timeout=60)
    assert received.nbytes == 1000

def test_failure_is_not_also_a_leak(tensorlease_domain):
    held = tensorlease_domain.zeros(8, "uint8")
    assert not held.nbytes

@pytest.fixture
def missing(tensorlease_domain):
    held = tensorlease_domain.zeros(8, "uint8")
    pytest.skip(f"{held.nbytes} bytes are too few")

def test_a_skip_is_not_a_leak(missing):
    pass

def test_leak(tensorlease_domain):
    run_child(tensorlease_domain.queue("unread"), "fork")
    tensorlease_domain.close()

def test_the_domains_have_ended():
    import tensorlease

    for name in names:
        with pytest.raises(tensorlease.DomainError):
            tensorlease.Domain.join(name)
"""


def test_the_fixture_finds_a_leak_and_nothing_else(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n  ignore:.*fork")
    (tmp_path / "test_project.py").write_text(PROJECT)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tmp_path],
        capture_output=True,
        text=True,
        timeout=2 * WAIT_LIMIT,
    )
    problems = re.findall(r"(?m)^(FAILED|ERROR) \S+::(\w+)", result.stdout)
    assert problems == [("FAILED", "test_failure_is_not_also_a_leak"), ("ERROR", "test_leak")], (
        result.stdout + result.stderr
    )
    assert re.search(r"LeakError: .* queue .unread. holds 1000 B", result.stdout)
    assert "5 passed" in result.stdout
