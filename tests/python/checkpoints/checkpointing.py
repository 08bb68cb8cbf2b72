# SPDX-License-Identifier: Apache-2.0
"""Provides the states and the observations that the tests of checkpoints share."""

import contextlib
import os
import signal
import uuid
from pathlib import Path

import torch
from support import wait_until

import tensorlease


def new_domain(**options):
    return tensorlease.Domain(f"test-{uuid.uuid4().hex}", **options)


def state_of(value, size=1000):
    return {"value": value, "tensors": [torch.full((size,), value) for _ in range(4)]}


def value_of(state):
    """Returns the value that a state was made from, and checks that the state is whole."""
    assert all(tensor.eq(state["value"]).all() for tensor in state["tensors"])
    return state["value"]


def loaded(checkpoints):
    step, state = checkpoints.load()
    return step, value_of(state)


def steps_in(folder, shard="rank-0-of-1"):
    """Returns the steps of the files of "run", from the oldest to the newest."""
    names = (path.stem.split("-") for path in (folder / "run" / shard).glob("step-*-*.pt"))
    return [step for _, step in sorted((int(serial), int(step)) for _, step, serial in names)]


def writers_of(folder):
    """Returns the pids of the live processes that write checkpoints in a folder."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            command = path.read_bytes()
            if b"_checkpoints.writer" in command and bytes(folder) + b"/" in command:
                pids.append(int(path.parent.name))
    return pids


@contextlib.contextmanager
def stopped(pid):
    """Stops a process while it sleeps, so that it has no lock of the domain."""
    wait_until(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "S")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
