# SPDX-License-Identifier: Apache-2.0
"""Tests what a checkpoint carries, with `torch.save` and `torch.load` as the control."""

import io
import random
import types

import numpy as np
import pytest
import torch
from checkpointing import new_domain

import tensorlease
from tensorlease.torch import Checkpointer


class Tagged(torch.Tensor):
    pass


def training_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    table = torch.arange(24.0).view(4, 6)
    moments = {0: {"step": torch.tensor(3.0), "exp_avg": torch.randn(4, 4)}}
    return {
        "model": model.state_dict(),
        "optimizer": {"state": moments, "param_groups": [{"betas": (0.9, 0.99), "params": [0]}]},
        "views": [table, table.t(), table[1:, ::2], table[0].expand(3, 6), table[2, 3], table[:0]],
        "dtypes": [
            torch.ones(3).to(dtype)
            for dtype in (torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.uint16)
        ],
        "others": [
            torch.nn.Parameter(torch.ones(2)),
            torch.ones(2, requires_grad=True),
            torch.randn(2, dtype=torch.cfloat).conj(),
            torch.empty(0),
            torch.ones(2, device="meta"),
        ],
        "random": torch.get_rng_state(),
    }


def python_state():
    large = np.arange(1 << 18, dtype=">i8").reshape(512, 512)
    noted = torch.ones(2)
    noted.note = "a note"
    return {
        "arrays": [
            np.arange(3),
            large,
            large.T,
            large[::-1],
            np.broadcast_to(large[0], (512, 512)),
        ],
        "generators": [random.Random(1).getstate(), np.random.default_rng(1).bit_generator.state],
        "object": types.SimpleNamespace(weights=torch.ones(2), raw=b"\xff\0", names={"a"}),
        "tensors": [noted, torch.ones(2).as_subclass(Tagged), torch.eye(3).to_sparse()],
    }


def describe(value, storages):
    """Returns all that a program can tell of a state, with which tensors share a storage."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            return kind, value.to_dense().tolist()
        layout = value.dtype, value.device, value.shape, value.stride(), value.storage_offset()
        storage = value.untyped_storage()
        number = storages.setdefault(storage._cdata, (len(storages), storage))[0]
        content = None if value.is_meta else storage.tolist()
        return kind, layout, number, content, value.requires_grad, value.is_conj(), vars(value)
    if isinstance(value, np.ndarray):
        native = value.astype(value.dtype.newbyteorder("="))
        return kind, native.dtype, value.shape, value.flags.writeable, native.tobytes()
    if isinstance(value, dict):
        items = [(key, describe(item, storages)) for key, item in value.items()]
        return kind, items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return kind, [describe(item, storages) for item in value]
    if isinstance(value, types.SimpleNamespace):
        return kind, describe(vars(value), storages)
    return kind, value


@pytest.mark.parametrize("make", [training_state, python_state])
def test_a_state_comes_back_as_from_torch_save(make, tmp_path):
    control = io.BytesIO()
    torch.save(make(), control)
    control.seek(0)
    expected = describe(torch.load(control, weights_only=False), {})

    checkpoints = Checkpointer(new_domain(), "run", tmp_path)
    checkpoints.save(7, make())
    assert describe(checkpoints.load(), {}) == (tuple, [(int, 7), expected])
    checkpoints.release()
    assert describe(checkpoints.load(), {}) == (tuple, [(int, 7), expected])
    (path,) = tmp_path.rglob("*.pt")
    for mmap in False, True:
        state = torch.load(path, weights_only=make is training_state, mmap=mmap)
        assert describe(state, {}) == expected
    if make is training_state:
        assert {tensor.data_ptr() % 64 for tensor in state["model"].values()} == {0}


def test_views_with_several_dtypes_stay_views(tmp_path):
    data = torch.arange(10, dtype=torch.uint8)
    checkpoints = Checkpointer(new_domain(), "run", tmp_path)
    checkpoints.save(1, [data[:8].view(torch.int32), data, data.view(torch.int16)])
    checkpoints.wait()
    for words, octets, pairs in checkpoints.load()[1], torch.load(*tmp_path.rglob("*.pt")):
        assert words.equal(data[:8].view(torch.int32)) and pairs.equal(data.view(torch.int16))
        octets.zero_()
        assert not words.any() and not pairs.any()


def test_neither_the_saved_nor_the_loaded_state_is_inside_the_checkpoint(domain):
    checkpoints = Checkpointer(domain, "run")
    state = [domain.zeros(1 << 18, torch.float32), domain.zeros(1 << 18, np.float32)]
    state += [torch.zeros(3), np.zeros(3)]
    checkpoints.save(1, state)
    for _ in range(3):
        for array in state:
            array += 1
        _, state = checkpoints.load()
        assert not any(array.any() or tensorlease.is_shared(array) for array in state)
    checkpoints.release()
    assert checkpoints.load() is None


def test_a_generator_goes_on_where_it_was():
    generator = torch.Generator().manual_seed(3)
    checkpoints = Checkpointer(new_domain(), "run")
    checkpoints.save(1, generator)
    expected = torch.rand(4, generator=generator)
    assert torch.rand(4, generator=checkpoints.load()[1]).equal(expected)


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(tensorlease.InvalidArgumentError, match="has been shrunk or freed"):
        Checkpointer(new_domain(), "run").save(1, tensor)
