# SPDX-License-Identifier: Apache-2.0
"""Tests the state dict of a CUDA model in the catalog."""

import pytest
from driver import hold_up
from on_torch import (
    Cue,
    alone,
    fill,
    needs_arithmetic,
    pinned,
    stays_busy,
    together,
    torch,
    values,
)
from support import WAIT_LIMIT

from tensorlease.torch import load_state_dict, publish_state_dict

pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture
def catalog(default_domain):
    yield default_domain.catalog()
    default_domain.catalog().remove("model")


def make_model(device):
    """Makes the same model each time. Its two layers share their weight."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(device)
    model[1].weight = model[0].weight
    model.register_buffer("steps", torch.arange(3).to(device))
    return model.requires_grad_(False)


def is_as_made(model):
    made = make_model("cpu").state_dict()
    return all(tensor.cpu().equal(made[key]) for key, tensor in model.state_dict().items())


def test_a_model_is_copied_once_and_outlives_its_publisher(catalog):
    def publish():
        model = make_model("cuda")
        publish_state_dict(catalog, "model", model)
        fill(model[0].weight, 3)

    def load():
        model = make_model("meta")
        load_state_dict(catalog, "model", model)
        weight = model[0].weight
        assert weight.is_cuda and model[1].weight is weight and is_as_made(model)
        assert weight.data_ptr() == catalog.get("model").value["0.weight"].data_ptr()
        assert torch.cuda.memory_allocated() == 0

        for device in "cpu", "cuda":
            copy = make_model(device)
            fill(copy[0].weight, 0)
            load_state_dict(catalog, "model", copy, copy=True)
            assert copy[0].weight.device.type == device and is_as_made(copy)
            assert copy[0].weight.data_ptr() != weight.data_ptr()

    alone(publish)
    alone(load)


def test_a_new_version_follows_the_trainers_stream_and_leaves_the_old_one_alone(catalog):
    loaded, queued = Cue(), Cue()

    def train():
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        model, twos = make_model("cuda"), torch.full((8, 8), 2.0).cuda()
        publish_state_dict(catalog, "model", model)
        loaded.wait()
        gate = hold_up(stream.cuda_stream)
        model[0].weight.copy_(twos)
        publish_state_dict(catalog, "model", model)
        queued.wait()
        assert not stream.query()
        gate.set()

    def serve():
        old, new, host = make_model("meta"), make_model("meta"), pinned(64).view(torch.float32)
        version = load_state_dict(catalog, "model", old, timeout=WAIT_LIMIT)
        assert is_as_made(old)
        loaded.give()
        load_state_dict(catalog, "model", new, newer_than=version, timeout=WAIT_LIMIT)
        host.copy_(new[0].weight.flatten(), non_blocking=True)
        assert stays_busy(torch.cuda.current_stream())
        queued.give()
        torch.cuda.synchronize()
        assert values(host) == {2} and is_as_made(old)

    together(train, serve)


@needs_arithmetic
def test_a_loaded_model_computes_what_the_published_one_does(catalog):
    def serve():
        model, inputs = make_model("meta"), torch.ones(2, 8)
        load_state_dict(catalog, "model", model, timeout=WAIT_LIMIT)
        expected = make_model("cpu")(inputs)
        assert torch.allclose(model(inputs.cuda()).cpu(), expected, atol=1e-2)

    together(lambda: publish_state_dict(catalog, "model", make_model("cuda")), serve)
