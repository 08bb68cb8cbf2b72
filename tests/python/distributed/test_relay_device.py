# SPDX-License-Identifier: Apache-2.0
"""Tests which GPU a rank of a relay receives on. The host is made to seem to have four."""

from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
import torch

from tensorlease.distributed import _device


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({}, 0),
        ({"count": 0, "local_rank": "1"}, None),
        ({"local_rank": "2"}, 2),
        ({"local_rank": "5"}, 1),
        ({"local_rank": "3", "count": 1}, 0),
        ({"local_rank": "-1"}, 0),
        ({"local_rank": "2", "bound": "cuda:3"}, 3),
        ({"local_rank": "2", "bound": "cpu"}, 2),
        ({"local_rank": "2", "default_bound": "cuda:1"}, 1),
        ({"bound": "cuda:3", "default_bound": "cuda:1"}, 3),
        ({"local_rank": "2", "current": 0}, 0),
        ({"bound": "cuda:3", "current": 0}, 3),
        ({"bound": "cuda:3", "current": 1, "contexts": [1]}, 1),
    ],
    ids=str,
)
def test_the_most_explicit_choice_of_a_gpu_wins(monkeypatch, state, expected):
    def group(key):
        return SimpleNamespace(bound_device_id=torch.device(state[key]) if key in state else None)

    def has_context(device):
        return device in state.get("contexts", [])

    monkeypatch.setenv("LOCAL_RANK", state.get("local_rank", ""))
    monkeypatch.setattr(_device._native, "_device_count", lambda: state.get("count", 4))
    monkeypatch.setattr(_device, "compat", SimpleNamespace(cuda_has_primary_context=has_context))
    monkeypatch.setattr(_device.dist, "group", SimpleNamespace(WORLD=group("default_bound")))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: "current" in state)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state["current"])
    assert _device.choose_device(group("bound")) == expected
