# SPDX-License-Identifier: Apache-2.0
"""Tests the policy by which a loader sends torch's tensors."""

import pickle
import random
import threading
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import through

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease import InvalidArgumentError, _fallbacks

LARGE = 1 << 19


@pytest.fixture
def channel(queue):
    return queue._by_snapshot()


@pytest.fixture(params=["_in_place", "_by_snapshot"])
def drop_in(request, queue):
    return getattr(queue, request.param)()


def layout_of(tensor):
    return tensor.dtype, tensor.shape, tensor.stride()


def place_of(tensor):
    return tensor.storage_offset(), tensor.untyped_storage().nbytes()


def random_view(rng, base):
    base = base.view(rng.choice([torch.uint8, torch.int16, torch.int64]))
    shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 3))]
    reach = rng.choice([3, len(base) // 20])
    strides = [rng.randint(0, reach) for _ in shape]
    room = len(base) - sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return base.as_strided(shape, strides, rng.randrange(min(room, rng.choice([20, room]))))


@pytest.mark.parametrize("size", [1 << 10, 1 << 13, 1 << 16])
def test_random_views_keep_their_strides_and_their_aliases(channel, size):
    rng, generator = random.Random(size), torch.Generator().manual_seed(size)
    for _ in range(200):
        bases = [torch.randint(256, (size,), dtype=torch.uint8, generator=generator) for _ in "ab"]
        sent = [random_view(rng, rng.choice(bases)) for _ in range(rng.randint(1, 6))]
        sent += rng.sample([*bases, bases[0].view(2, -1), torch.ones(3)], rng.randint(0, 2))
        rng.shuffle(sent)
        got = through(channel, sent)
        assert not any(map(tensorlease.is_shared, sent))
        assert list(map(layout_of, got)) == list(map(layout_of, sent))
        if size <= 4 << 10:
            assert list(map(place_of, got)) == list(map(place_of, sent))
        for number in range(len(sent)):
            assert all(map(torch.equal, got, sent))
            for tensors in got, sent:
                tensors[number][(-1,) * tensors[number].ndim] = number
        assert all(map(torch.equal, got, sent))


def test_overlapping_windows_take_the_memory_of_their_series(domain, channel):
    series = torch.rand(100_000)
    slices = [series[start : start + 1000] for start in range(2000)]
    for sent, size in ([series.unfold(0, 1000, 1)], 400_000), (slices, 11_996):
        got = through(channel, sent)
        assert all(map(torch.equal, got, sent))
        assert {each.untyped_storage().nbytes() for each in got} == {size}
        assert len({each.untyped_storage().data_ptr() for each in got}) == 1


def test_a_row_does_not_take_its_whole_table(channel):
    table = torch.rand(1000, 1000)
    for row in range(3):
        got = through(channel, table[row])
        assert torch.equal(got, table[row]) and place_of(got) == (0, 4000)
    assert not table.is_shared()


def test_two_storages_over_one_array_arrive_independent(channel):
    array = np.zeros(4)
    inputs, labels, rest = through(channel, [*map(torch.from_numpy, (array, array, array[1:]))])
    labels += 1
    assert not inputs.any() and not rest.any()


def test_an_empty_tensor_arrives_private_and_can_grow(domain, channel):
    for got in through(channel, [torch.ones(2, 0), domain.empty((2, 0), torch.float32)]):
        assert got.shape == (2, 0) and not got.is_shared()
        assert got.resize_(5).fill_(1).sum() == 5


def test_a_storage_that_shrinks_during_the_send_is_refused(channel):
    view = torch.ones(100)[1:]

    class Shrinker:
        def __reduce__(self):
            view.untyped_storage().resize_(8)
            return int, ()

    with pytest.raises(InvalidArgumentError, match="shrunk"):
        channel.put([view, Shrinker()])


@pytest.mark.parametrize("kind", ["domain", "descriptor", "file name"])
def test_a_shared_tensor_is_a_reference(domain, channel, kind):
    table = domain.zeros(24, torch.float32) if kind == "domain" else torch.zeros(24)
    if kind == "descriptor":
        table.untyped_storage()._share_fd_cpu_()
    elif kind == "file name":
        table.untyped_storage()._share_filename_cpu_()
    strategy = mp.get_sharing_strategy()
    mp.set_sharing_strategy("file_system" if kind == "file name" else "file_descriptor")
    try:
        sent = [table, table.view(4, 6).t()[1:, 1:], torch.nn.Parameter(table[3:])]
        got = through(channel, sent)
    finally:
        mp.set_sharing_strategy(strategy)
    table += torch.arange(24)
    for received, view in zip(got, sent, strict=True):
        assert (layout_of(received), place_of(received)) == (layout_of(view), place_of(view))
        assert torch.equal(received, view) and type(received) is type(view)


def test_a_mapped_file_is_copied_since_torch_cannot_send_it(channel, tmp_path):
    mapped = torch.from_file(str(tmp_path / "table"), shared=True, size=LARGE).fill_(2)
    for _ in range(4):
        assert torch.equal(through(channel, mapped), mapped)
    assert mapped.untyped_storage().filename == str(tmp_path / "table")


def test_a_wide_view_that_is_mostly_gaps_is_compacted(channel):
    volume = torch.rand(128, 128, 128)
    crop = volume[3:40, 5:37, 7:39].permute(2, 0, 1)
    sent = [crop, crop[...], volume[:, 2, 2], volume[::127, ::127, ::127], volume[9, :, 4]]
    got = through(channel, sent)
    assert all(map(torch.equal, got, sent))
    assert [each.stride() for each in got] == [(1, 1024, 32)] * 2 + [(1,), (4, 2, 1), (128,)]
    assert got[0].data_ptr() == got[1].data_ptr()
    assert sum(each.untyped_storage().nbytes() for each in got) < 400_000


def test_a_buffer_and_the_batches_sent_from_it_never_change_each_other(channel):
    buffer, got = torch.zeros(LARGE), []
    for number in range(12):
        if number % 4 == 0:
            buffer.fill_(number)
        got.append(through(channel, buffer).add_(1))
    assert [int(each[-1]) for each in got] == [1] * 4 + [5] * 4 + [9] * 4


@pytest.mark.parametrize("index", [..., 1])
def test_a_tensor_over_the_array_of_a_shared_tensor_is_private(domain, drop_in, index):
    shared = domain.zeros((2, 3), torch.int32)
    sent = torch.from_numpy(shared.numpy()[index])
    assert shared.is_shared() and not sent.is_shared()
    assert through(drop_in, sent).add_(1).all() and not shared.any()


def test_a_tensor_over_a_domains_array_is_a_reference(domain, drop_in):
    array = domain.zeros((2, 3), np.int32)
    through(drop_in, torch.from_numpy(array[1])).add_(1)
    assert array.tolist() == [[0] * 3, [1] * 3]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_strided_nested_tensor_is_a_value(drop_in):
    sent = torch.nested.nested_tensor([torch.zeros(3), torch.zeros(2)])
    got = through(drop_in, sent)
    assert not tensorlease.is_shared(got.values().add_(1))
    assert [part.tolist() for part in got.unbind()] == [[1] * 3, [1] * 2]
    assert not sent.values().any()


class Clip:
    def __init__(self, frames):
        self.frames, self.lock = frames, threading.Lock()


class Frames(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "sent", [Clip(1), torch.ones(1), torch.nn.Parameter(torch.ones(1)), Frames([1])], ids=type
)
def test_a_registered_reducer_is_used(drop_in, sent, monkeypatch):
    monkeypatch.setitem(ForkingPickler._extra_reducers, type(sent), lambda _: (str, ("mine",)))
    assert through(drop_in, {"sent": sent}) == {"sent": "mine"}


def test_a_replaced_dumps_is_used(drop_in, monkeypatch):
    monkeypatch.setattr(ForkingPickler, "dumps", lambda obj: pickle.dumps(obj.__name__))
    assert through(drop_in, lambda: None) == "<lambda>"


def test_tensors_are_values_if_the_program_removes_the_reducer_of_storages(drop_in, monkeypatch):
    for kind in torch.UntypedStorage, torch.TypedStorage:
        monkeypatch.delitem(ForkingPickler._extra_reducers, kind)
    sent = torch.arange(3)
    with warnings.catch_warnings(action="ignore"):
        got = through(drop_in, sent)
    assert torch.equal(got, sent) and not got.is_shared() and not sent.is_shared()


class OnGpu(torch.Tensor):
    """Stands in for a GPU's tensor."""

    is_cuda, device = True, torch.device("cuda", 0)


def rebuild_by_torch(*_):
    return "torch's"


def test_a_rocm_tensor_is_left_to_torch(drop_in, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(_fallbacks, "reasons", {})
    monkeypatch.setattr(torch.Tensor, "_reduce_ex_internal", lambda *_: (str, ()))
    monkeypatch.setattr(torch._tensor, "_rebuild_from_type_v2", rebuild_by_torch)
    assert through(drop_in, OnGpu([1])) == "torch's"
    assert list(_fallbacks.reasons) == ["ROCm tensors"]
