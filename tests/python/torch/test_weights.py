# SPDX-License-Identifier: Apache-2.0
"""Tests publishing models in the catalog, and loading them from it."""

import os
import signal
import time

import pytest
import torch
from support import WAIT_LIMIT, die, finish, kill, run, start, wait_until
from torch import nn

import tensorlease
from tensorlease.torch import load_state_dict, publish_state_dict

os.environ["HF_HUB_OFFLINE"] = "1"


class Model(nn.Module):
    """This model has tied weights, persistent and non-persistent buffers, and extra state."""

    def __init__(self, width=8):
        super().__init__()
        self.embed = nn.Embedding(1000, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 1000)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(width))
        self.register_buffer("scale", torch.arange(1.0, width + 1), persistent=False)
        self.notes = {"steps": 0}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)) * self.scale + self.shift)


def on_meta(make=Model):
    with torch.device("meta"):
        return make()


def output(model):
    return model.eval()(torch.arange(5))


def train_a_step(model):
    model.train()(torch.arange(5)).square().mean().backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= parameter.grad


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [Model, on_meta])
def test_a_model_outlives_its_publisher_and_runs_in_the_entrys_memory(catalog, make, dtype):
    original = Model().to(dtype)
    original.notes = {"steps": 3}
    publisher = start(lambda: (publish_state_dict(catalog, "model", original), die()))
    finish(publisher, -signal.SIGKILL)

    model = make().to(dtype)
    assert load_state_dict(catalog, "model", model) == 1
    assert torch.equal(output(model), output(original)) and model.notes == {"steps": 3}
    assert model.head.weight is model.embed.weight and type(model.head.weight) is nn.Parameter
    entry = catalog.get("model").value
    assert list(entry) == list(original.state_dict())
    for key in "embed.weight", "head.bias", "shift":
        assert tensors(model)[key].data_ptr() == entry[key].data_ptr()
    assert catalog.domain.stats().held.bytes < 1.5 * original.embed.weight.nbytes


@pytest.mark.parametrize("as_dict", [False, True])
def test_training_changes_no_published_version_even_from_shared_memory(catalog, as_dict):
    learner = Model()
    for tensor in tensors(learner).values():
        tensor.data = catalog.domain.copy(tensor.detach())
    learner.notes = {"seen": catalog.domain.zeros(3, torch.int32)}
    expected = output(learner)
    publish_state_dict(catalog, "model", learner.state_dict() if as_dict else learner)
    train_a_step(learner)
    learner.notes["seen"] += 1

    model = Model()
    load_state_dict(catalog, "model", model)
    assert torch.equal(output(model), expected) and not torch.equal(output(learner), expected)
    assert model.notes["seen"].tolist() == [0, 0, 0]


def test_a_reader_does_not_change_the_entry_by_accident(catalog):
    original, careless, model = Model(), on_meta(), on_meta()
    original.notes = torch.zeros(2)
    publish_state_dict(catalog, "model", original)
    load_state_dict(catalog, "model", careless)
    with pytest.raises(RuntimeError, match="does not require grad"):
        train_a_step(careless)
    assert careless.norm.num_batches_tracked == 1
    careless.notes += 1
    careless.scale += 1
    load_state_dict(catalog, "model", model)
    assert torch.equal(output(model), output(original)) and model.notes.tolist() == [0, 0]


@pytest.mark.parametrize("state", ["own", "meta", "attached"])
def test_a_copy_trains_and_leaves_the_entry_alone(catalog, state):
    original, model = Model(), on_meta() if state == "meta" else Model()
    model.norm.bias.requires_grad_(False)
    publish_state_dict(catalog, "first", Model())
    publish_state_dict(catalog, "model", original)
    for _ in range(2 if state == "attached" else 0):
        load_state_dict(catalog, "first", model)
    first, before = catalog.get("first").value["head.bias"].clone(), tensors(model)

    load_state_dict(catalog, "model", model, copy=True)
    assert torch.equal(output(model), output(original)) and model.head.weight is model.embed.weight
    assert state == "meta" or all(before[key] is value for key, value in tensors(model).items())
    assert not any(map(tensorlease.is_shared, tensors(model).values()))
    assert [k for k, p in model.named_parameters() if not p.requires_grad] == ["norm.bias"]
    train_a_step(model)
    assert not torch.equal(model.head.bias, original.head.bias)
    assert torch.equal(catalog.get("model").value["head.bias"], original.head.bias)
    assert torch.equal(catalog.get("first").value["head.bias"], first)


def test_a_copy_keeps_the_models_dtype_whatever_torch_noted_in_the_state_dict(catalog):
    state = Model().bfloat16().state_dict()
    Model().load_state_dict(state, assign=True)
    publish_state_dict(catalog, "model", state)
    model = Model()
    load_state_dict(catalog, "model", model, copy=True)
    assert model.head.bias.dtype == torch.float32
    assert torch.equal(model.head.bias, state["head.bias"].float())


# Torch 2.11 gives this warning for the first sparse tensor, whatever `check_invariants` says.
@pytest.mark.filterwarnings("ignore:Sparse invariant checks are implicitly disabled")
def test_views_of_one_storage_stay_so_and_only_what_is_viewed_is_stored(catalog):
    def make():
        flat, large = torch.rand(30_000), torch.rand(1000, 1000)
        image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
        parts = {"a": flat[10_001:20_000], "b": flat[15_000:25_000].view(100, 100).t()}
        parts |= {"column": large[:, 7], "image": image, "none": torch.empty(0, 3)}
        model = nn.ParameterDict(parts)
        model.register_buffer("bytes", flat.view(torch.uint8)[40_003:40_010])
        model.register_buffer("sparse", torch.eye(3).to_sparse())
        return model

    original, model = make(), make()
    publish_state_dict(catalog, "model", original)
    assert catalog.domain.stats().held.bytes < 80_000
    load_state_dict(catalog, "model", model)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert model["a"].untyped_storage() is model["b"].untyped_storage()
    assert model["b"].data_ptr() - model["a"].data_ptr() == 4 * 4999
    assert model["a"].data_ptr() - model.bytes.data_ptr() == 1
    assert model["image"].stride() == original["image"].stride()


@pytest.mark.parametrize("copy", [False, True])
def test_a_mismatch_names_its_keys_and_changes_nothing(catalog, copy):
    state = Model().state_dict()
    del state["norm.bias"]
    state |= {"spare": torch.ones(1), "head.bias": torch.ones(2), "shift": "text"}
    state["head.weight"] = state["head.weight"] + 1
    publish_state_dict(catalog, "model", state)
    model = Model()
    before, expected = tensors(model), output(model)
    with pytest.raises(ValueError) as failure:
        load_state_dict(catalog, "model", model, copy=copy)
    assert str(failure.value).splitlines() == [
        "cannot load version 1 of 'model' into this Model:",
        "  in the entry: 'shift' is a str, not float32[8], "
        "'head.bias' is float32[2], not float32[1000]",
        "  tied in the model, but unequal in the entry: 'embed.weight' and 'head.weight'",
        "  missing from the entry: 'norm.bias'",
        "  not in the model: 'spare'",
    ]
    assert all(before[key] is value for key, value in tensors(model).items())
    assert torch.equal(output(model), expected)


@pytest.mark.parametrize("copy", [False, True])
def test_a_module_that_refuses_its_extra_state_changes_nothing(catalog, copy):
    class Picky(Model):
        def set_extra_state(self, notes):
            if notes["steps"] > 1:
                raise ValueError("too many steps")
            self.notes = notes

    original, model = nn.Sequential(Model(), Model()), nn.Sequential(Picky(), Picky())
    original[0].notes, original[1].notes = {"steps": 1}, {"steps": 2}
    publish_state_dict(catalog, "model", original)
    before, expected = tensors(model), [output(part) for part in model]
    with pytest.raises(ValueError, match="too many steps"):
        load_state_dict(catalog, "model", model, copy=copy)
    assert all(before[key] is value for key, value in tensors(model).items())
    assert all(map(torch.equal, map(output, model), expected)) and model[0].notes == {"steps": 0}


def test_without_strict_the_common_keys_load_and_ties_hold(catalog):
    weight = torch.rand(1000, 8)
    publish_state_dict(catalog, "part", {"embed.weight": weight, "spare": weight})
    model = Model()
    bias = model.head.bias
    load_state_dict(catalog, "part", model, strict=False)
    assert model.head.weight is model.embed.weight and torch.equal(model.head.weight, weight)
    assert model.head.bias is bias and bias.requires_grad


def test_a_meta_model_is_told_of_buffers_that_a_state_dict_lacks(catalog):
    publish_state_dict(catalog, "model", Model().state_dict())
    with pytest.raises(ValueError, match=r"published from a Module has: 'scale'"):
        load_state_dict(catalog, "model", on_meta())


def test_modules_that_load_in_their_own_way(catalog):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    original = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.GRU(4, 2))
    publish_state_dict(catalog, "model", original)
    for copy in False, True:
        model = nn.Sequential(nn.LazyLinear(4), checkpoint_wrapper(nn.Linear(4, 4)), nn.GRU(4, 2))
        load_state_dict(catalog, "model", model, copy=copy)
        torch.testing.assert_close(model(torch.ones(2, 3)), original(torch.ones(2, 3)))
        assert all(tensorlease.is_shared(p) != copy for p in model.parameters())


def test_a_reader_sees_whole_versions_while_publishers_are_killed(catalog):
    def publish_for_ever():
        for step in range(1_000_000):
            publish_state_dict(catalog, "model", {k: torch.full((5000,), step / 1) for k in "abcd"})

    model, version = nn.ParameterDict({key: torch.empty(5000) for key in "abcd"}), 0
    for turn in range(10):
        publisher = start(publish_for_ever)
        for _ in range(5):
            last, version = version, load_state_dict(catalog, "model", model, newer_than=version)
            assert version > last and len(torch.cat(list(model.values())).unique()) == 1
        time.sleep(turn / 5000)
        kill(publisher)
    load_state_dict(catalog, "model", model)
    wait_until(lambda: catalog.domain.stats().held.storages == 4)


def test_bad_arguments_are_named(catalog):
    with pytest.raises(TimeoutError, match="nothing was published as 'model'"):
        load_state_dict(catalog, "model", Model(), timeout=0)
    with pytest.raises(ValueError, match=r"no data: 'weight', 'bias'"):
        publish_state_dict(catalog, "model", nn.Linear(1, 1, device="meta"))
    with pytest.raises(TypeError, match="not list"):
        publish_state_dict(catalog, "model", [])
    catalog.publish("model", 7)
    with pytest.raises(ValueError, match="not a state dict"):
        load_state_dict(catalog, "model", Model())
    with pytest.raises(TypeError, match="not dict"):
        load_state_dict(catalog, "model", {})


@pytest.mark.frameworks
def test_a_language_model_with_tied_weights(catalog):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=4000, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    original, tokens = LlamaForCausalLM(config).eval(), torch.arange(6)[None]
    publish_state_dict(catalog, "llama", original)
    size = sum(parameter.nbytes for parameter in original.parameters())
    assert size <= catalog.domain.stats().held.bytes < 1.1 * size

    def generate():
        model = on_meta(lambda: LlamaForCausalLM(config)).eval()
        load_state_dict(catalog, "llama", model, timeout=WAIT_LIMIT)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert all(map(tensorlease.is_shared, model.parameters()))
        assert torch.equal(model(tokens).logits, original(tokens).logits)

    run(generate)
