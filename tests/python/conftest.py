# SPDX-License-Identifier: Apache-2.0
"""Defines the fixtures that all the Python tests share."""

import gc
import importlib
import multiprocessing
import signal
import uuid

import local_functions
import pytest
import torch

import tensorlease

# If torch had used its thread pool before a fork, the child would hang in that pool.
torch.set_num_threads(1)
# A shell starts a background job with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Pytest imports this when a destructor raises, as that of an inherited iterator of torch's does in
# a forked worker. On Python 3.11, that would break an import which the collection has interrupted.
importlib.import_module("tracemalloc")
# Forkserver is the default from Python 3.14, and each of its children would import these again.
multiprocessing.set_forkserver_preload(["torch", "tensorlease", "pytest"])
local_functions.send_by_value()


@pytest.fixture(autouse=True, scope="module")
def imports_are_not_collected():
    """Freezes the imports, so that the leak checks' many garbage collections need not walk them."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    # Triton reports its objects as leaks if they are still frozen at exit.
    gc.unfreeze()


@pytest.fixture
def domain():
    """Gives the test a new domain, and fails the test if it leaves a leak there."""
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}")
    yield domain
    domain.check_no_leaks()


@pytest.fixture
def catalog(domain):
    catalog = domain.catalog()
    yield catalog
    for name in catalog.names():
        catalog.remove(name)


@pytest.fixture
def queue(domain):
    return domain.queue("queue")


@pytest.fixture
def forking():
    """Makes fork the default start method, for a test of what a forked child inherits."""
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


@pytest.fixture(autouse=True)
def no_child_is_left():
    yield
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
