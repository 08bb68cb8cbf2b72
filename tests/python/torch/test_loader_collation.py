# SPDX-License-Identifier: Apache-2.0
"""A worker's default collation gives what collation gives with no workers."""

import itertools

import loading
import numpy as np
import pytest
import torch
from torch.utils import data

import tensorlease
from tensorlease.torch import DataLoader

pytestmark = [loading.more_workers_than_cores, pytest.mark.filterwarnings("ignore::UserWarning")]


class Tagged(torch.Tensor):
    pass


class RefusesOut(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if kwargs and kwargs.get("out") is not None:
            raise NotImplementedError
        return super().__torch_function__(func, types, args, kwargs)


class Doubled(torch.Tensor):
    """This subclass has no memory of its own, and stands for twice the tensor that it wraps."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return torch.stack([2 * each.inner if type(each) is cls else each for each in args[0]])


DTYPES = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float32 float64 complex64"


def numbers():
    values = torch.tensor([300.5, -16777217.0], dtype=torch.float64)
    tensors = [values.to(getattr(torch, name)) for name in DTYPES.split()]
    arrays = [np.array([1, 2], np.uint8), np.array([300.5, 0.1]), np.arange(4)[::2]]
    return [*tensors, torch.ones(2).to(torch.float8_e4m3fn), *arrays]


def odd_samples():
    ones, waves = torch.ones(2), torch.tensor([1 + 2j, 3j])
    return [
        *(ones, torch.tensor([300, 7]), ones[0], ones[:0], torch.ones(3), ones[:1].expand(2)),
        *(ones.clone().requires_grad_(), torch.nn.Parameter(ones), torch.nn.Parameter(ones, False)),
        *(ones.as_subclass(Tagged), ones.double().as_subclass(RefusesOut), Doubled(ones)),
        *(waves.conj(), waves.conj().imag, ones.to("meta"), ones.to_sparse(), 1.5, None),
        torch.quantize_per_tensor(ones, 0.5, 0, torch.qint8),
        torch.nested.nested_tensor([ones]),
    ]


def describe_collation(samples):
    try:
        batch = data.default_collate(samples)
    except Exception as error:
        return type(error).__name__, str(error)
    values = None if batch.is_meta else (batch.dequantize() if batch.is_quantized else batch)
    facts = type(batch), batch.dtype, batch.shape, batch.stride(), batch.device, batch.requires_grad
    return str(facts), values is not None and str(values.tolist())


@pytest.mark.parametrize("make_samples", [numbers, odd_samples])
def test_every_pair_of_samples_gives_the_batch_or_the_error_of_no_workers(make_samples):
    samples = make_samples()
    pairs = list(itertools.product(range(len(samples)), repeat=2))

    def outcomes(workers):
        options = {"batch_sampler": pairs, "collate_fn": describe_collation}
        return dict(zip(pairs, DataLoader(samples, num_workers=workers, **options), strict=True))

    assert outcomes(1) == outcomes(0)


def test_a_promoted_batch_is_still_stacked_in_shared_memory():
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, tensorlease.is_shared(batch)

    samples = [torch.tensor(1, dtype=torch.uint8), torch.tensor(300)]
    ((batch, is_shared),) = DataLoader(samples, 2, num_workers=1, collate_fn=collate)
    assert (batch.tolist(), batch.dtype, is_shared) == ([1, 300], torch.int64, True)


@pytest.mark.parametrize("odd_one", ["none", "transposed", "promoted", "conjugated", "longer"])
def test_a_batch_beyond_the_caches_is_stacked_like_any_other(odd_one):
    # The samples' size is no multiple of a cache line, and one of them starts in mid-line.
    torch.manual_seed(0)
    first, last = torch.rand(2, 1025, 1025, dtype=torch.complex64)
    changed = {
        "transposed": last.T,
        "promoted": last.view(torch.int64),
        "conjugated": last.conj(),
        "longer": last.view(25, -1),
    }
    samples = [first, changed.get(odd_one, last)]
    loader = DataLoader(samples, 2, num_workers=1)
    if odd_one == "longer":
        with pytest.raises(RuntimeError, match="equal size"):
            list(loader)
    else:
        assert torch.equal(*loader, torch.stack(samples))


def test_permuted_images_give_the_strides_of_torchs_workers():
    images = [torch.rand(4, 5, 3).permute(2, 0, 1)] * 2
    (ours,), (stock,) = (make(images, 2, num_workers=1) for make in (DataLoader, data.DataLoader))
    assert ours.stride() == stock.stride() and torch.equal(ours, stock)
