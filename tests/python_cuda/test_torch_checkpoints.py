# SPDX-License-Identifier: Apache-2.0
"""Tests checkpoints of CUDA tensors."""

import threading
import uuid

import pytest
from driver import hold_up
from on_torch import (
    SETTLING_TIME,
    alone,
    driver_calls,
    fill,
    filled,
    needs_simulation,
    pinned,
    torch,
    values,
)

import tensorlease
from tensorlease.torch import Checkpointer, status

pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture
def domain():
    return tensorlease.Domain(f"test-{uuid.uuid4().hex}")


def test_a_checkpoint_has_the_queued_work_and_returns_to_the_gpu(domain, tmp_path):
    def save():
        weight, source = filled(1), pinned().fill_(2)
        checkpoints = Checkpointer(domain, "run", tmp_path, keep=1)
        state = {"weight": weight, "tail": weight[8:], "step": torch.tensor(4)}
        for step in range(2):  # Pinning would wait for the GPU by itself.
            checkpoints.save(step, state)
        gate = hold_up(torch.cuda.current_stream().cuda_stream)
        threading.Timer(SETTLING_TIME, gate.set).start()
        weight.copy_(source, non_blocking=True)
        checkpoints.save(4, state)
        fill(weight, 3)

    def load():
        for state in Checkpointer(domain, "run").load()[1], torch.load(*tmp_path.rglob("*.pt")):
            assert state["weight"].is_cuda and values(state["weight"]) == {2}
            assert state["tail"].data_ptr() == state["weight"][8:].data_ptr()
            assert state["step"].is_cpu and state["step"] == 4

    alone(save)
    alone(load)


@needs_simulation
def test_the_two_snapshots_are_pinned_once(domain):
    def registrations():
        return sum(count for name, count in driver_calls().items() if "HostRegister" in name)

    def body():
        checkpoints, weight, costs = Checkpointer(domain, "run"), filled(0, 1 << 20), []
        for step in range(6):
            staged = checkpoints.stager(step).stage({"weight": fill(weight, step)})
            assert staged["weight"].is_cpu and values(staged["weight"]) == {step}
            del staged
            costs.append((registrations(), domain.stats().committed_bytes))
        assert costs[0][0] > 0 and costs[2:] == [costs[1]] * 4, costs
        assert not status().left_to_torch

    alone(body)
