# SPDX-License-Identifier: Apache-2.0
"""Defines the fixtures of the GPU tests. Torch is imported only by the fixtures that need it."""

import gc
import multiprocessing
import uuid
from multiprocessing.reduction import ForkingPickler

import pytest

import tensorlease

_leaks = []


@pytest.fixture(autouse=True, scope="session")
def imports_are_not_collected():
    """Freezes the imports, so that neither leak checks nor forked children need walk them."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_child_is_left():
    yield
    _kill_children()


def _kill_children():
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


@pytest.fixture
def default_domain():
    """Gives the default domain, and fails the test if it leaves a leak there."""
    yield tensorlease.Domain()
    _kill_children()
    # A leak stays in the domain, so only the test that made it is failed for it.
    if not _leaks:
        try:
            tensorlease.Domain().check_no_leaks(timeout=10)
        except tensorlease.LeakError as leak:
            _leaks.append(leak)
            raise


@pytest.fixture
def new_queue(request, default_domain, monkeypatch):
    """Gives a function that makes queues of the kind that `on_torch.routes` has chosen."""
    import on_torch

    import tensorlease.multiprocessing as mp

    kind, _, allocator = request.param.partition("-")
    monkeypatch.setattr(on_torch, "expandable_segments", allocator in ("expandable", "fabric"))
    if kind == "native":
        return lambda size=None: default_domain.queue(
            uuid.uuid4().hex, capacity=size, temporary=True
        )
    if kind == "drop_in":
        return mp.Queue
    if allocator == "expandable" and not on_torch.stock_can_share_expandable_segments():
        pytest.skip("torch needs pidfd_getfd to share expandable segments")
    monkeypatch.delattr(ForkingPickler, "reducer_override")
    return on_torch.StockQueue
