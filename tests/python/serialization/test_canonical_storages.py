# SPDX-License-Identifier: Apache-2.0
"""A storage that is shared in place must stay one object in a process, without being kept alive."""

import gc
import weakref

import pytest
import torch
from support import through

VIEWS = {
    "whole": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.t(),
    "start": lambda tensor: tensor[:2],
    "middle": lambda tensor: tensor[1:3, 1::2],
    "element": lambda tensor: tensor[2, 1],
    "expanded": lambda tensor: tensor[1].expand(3, 4),
    "bytes": lambda tensor: tensor.view(torch.uint8)[1:, 3:],
}


@pytest.fixture
def channel(queue):
    return queue._in_place()


def new_tensor(domain):
    return domain.copy(torch.arange(16.0).view(4, 4))


def layout(tensor):
    size = tensor.untyped_storage().nbytes()
    return tensor.dtype, tensor.storage_offset(), tensor.stride(), size, tensor.tolist()


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_arrive_on_one_storage(domain, channel, view, is_kept):
    tensor = new_tensor(domain)
    expected = layout(view(tensor)), layout(tensor)
    channel.put(view(tensor))
    channel.put(tensor)
    if not is_kept:
        del tensor
    first, second = channel.get_nowait(), channel.get_nowait()
    assert (layout(first), layout(second)) == expected
    assert first.untyped_storage() is second.untyped_storage()
    assert not is_kept or first.untyped_storage() is tensor.untyped_storage()


def test_live_storages_stay_known_while_dead_ones_are_forgotten(domain, channel):
    def count_dead():
        return sum(type(each) is weakref.ref and each() is None for each in gc.get_objects())

    kept, before = [], count_dead()
    for size in range(1, 2000):
        tensor = through(channel, domain.empty(size, torch.uint8))
        if size % 50 == 0:
            kept.append(tensor)
    for tensor in kept:
        channel.put(domain.share(tensor).torch())
        assert channel.get_nowait().untyped_storage() is tensor.untyped_storage()
    assert count_dead() - before < 300


def test_a_storage_that_was_pointed_elsewhere_is_not_used(domain, channel):
    tensor = new_tensor(domain)
    if not hasattr(storage := tensor.untyped_storage(), "_swap_data_ptr_"):
        pytest.skip("this torch cannot move a storage")
    channel.put(tensor)
    storage._swap_data_ptr_(torch.zeros(16).untyped_storage())
    assert channel.get_nowait().sum() == 120
