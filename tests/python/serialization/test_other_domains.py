# SPDX-License-Identifier: Apache-2.0
"""Tests tensors of a named domain on the channels of `tensorlease.multiprocessing`."""

import dataclasses
import os
import signal
from queue import Full

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, die, finish, run, start, through

import tensorlease
import tensorlease.multiprocessing as mp
import tensorlease.torch

LARGE = 2 << 20


@pytest.fixture(autouse=True)
def nothing_leaks():
    yield
    tensorlease.Domain().check_no_leaks()


@dataclasses.dataclass
class Box:
    content: object


class PipeAsQueue:
    def __init__(self):
        self.reader, self.writer = mp.Pipe(duplex=False)
        self.put = self.writer.send

    def empty(self):
        return not self.reader.poll()

    def get(self):
        return self.reader.recv()


def take(channel):
    assert not channel.empty()
    return channel.get()


every_channel = pytest.mark.parametrize(
    "make", [mp.Queue, mp.SimpleQueue, mp.JoinableQueue, PipeAsQueue]
)


def everything_in(domain, size):
    tensor = domain.copy(torch.arange(size))
    return {
        "view": tensor[1::2],
        "boxed": Box(torch.nn.Parameter(tensor, requires_grad=False)),
        "own": domain.copy(b"abc"),
        "numpy": domain.copy(np.arange(3)),
        "list": tensorlease.SharedList("xyz", domain=domain),
    }


def check_everything(got, size):
    tensor = got["boxed"].content
    assert torch.equal(tensor, torch.arange(size)) and torch.equal(got["view"], tensor[1::2])
    assert got["view"].untyped_storage().data_ptr() == tensor.data_ptr()
    assert (bytes(got["own"]), got["numpy"].tolist()) == (b"abc", [0, 1, 2])
    assert list(got["list"]) == ["x", "y", "z"]


@every_channel
@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("is_alone", [False, True])
def test_they_outlive_a_killed_sender_and_even_their_domain(domain, make, size, is_alone):
    channel = make()

    def send():
        home = tensorlease.Domain(f"alone-{os.getpid()}") if is_alone else domain
        channel.put(everything_in(home, size))
        die()

    finish(start(send), -signal.SIGKILL)
    domain.trim()
    got = take(channel)
    check_everything(got, size)
    assert (got["own"].domain == domain) != is_alone


@every_channel
@pytest.mark.parametrize("size", [4, LARGE])
def test_writes_are_shared_after_the_sender_has_gone(domain, make, size):
    channel, tensor = make(), domain.zeros(size, torch.int8)
    run(lambda: channel.put([tensor, tensorlease.from_dlpack(tensor)]))
    assert tensorlease.Domain().stats().held.bytes < LARGE

    def write():
        as_torch, own = take(channel)
        as_torch[0], own.torch()[-1] = 1, 2

    run(write)
    assert (tensor[0], tensor[-1]) == (1, 2)


def make_in_a_domain_of_its_own(size):
    return everything_in(tensorlease.Domain(f"worker-{os.getpid()}"), size)


def test_the_results_of_pool_workers_that_exit():
    with mp.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for got in pool.map_async(make_in_a_domain_of_its_own, [4] * 4, 1).get(WAIT_LIMIT):
            check_everything(got, 4)


def test_a_loader_whose_workers_have_ended():
    loader = tensorlease.torch.DataLoader(
        [4, 4], batch_size=None, num_workers=1, collate_fn=make_in_a_domain_of_its_own
    )
    for got in list(loader):
        assert got["view"].tolist() == [1, 3] and list(got["list"]) == ["x", "y", "z"]


@every_channel
def test_an_unread_tensor_is_freed_with_its_channel(domain, make):
    channel = make()
    run(lambda put: [put(domain.zeros(3, torch.int8)) for _ in range(3)], channel.put)
    take(channel)
    assert domain.stats().held.storages == 2
    del channel
    assert domain.stats().held.storages == 0
    assert not [queue for queue in tensorlease.Domain().stats().queues if "tickets" in queue.name]


@every_channel
def test_other_channels_leave_the_tickets_of_an_open_one_alone(domain, make):
    channel, tensor = make(), domain.zeros(3, torch.int8)
    channel.put(tensor)
    through(mp.Queue(), tensor)
    assert take(channel).data_ptr() == tensor.data_ptr()


def test_a_put_that_finds_no_room_holds_nothing(domain):
    channel = mp.Queue(1)
    channel.put(None)
    with pytest.raises(Full):
        channel.put_nowait(domain.zeros(3, torch.int8))
    domain.check_no_leaks()
    assert not any(
        queue.depth for queue in tensorlease.Domain().stats().queues if "tickets" in queue.name
    )


@every_channel
def test_the_tickets_of_a_killed_owner_are_freed_by_the_next_channel(domain, make):
    tensorlease.Domain()

    def put_and_die():
        channel = make()
        channel.put(domain.zeros(3, torch.int8))
        die()

    finish(start(put_and_die), -signal.SIGKILL)
    assert domain.stats().held.storages == 1
    through(mp.Queue(), domain.zeros(3, torch.int8))
    assert domain.stats().held.storages == 0


def test_a_read_only_tensor_stays_read_only(domain):
    tensor = tensorlease.from_dlpack(memoryview(domain.zeros(3, "uint8")).toreadonly())
    for channel in (mp.Queue(), PipeAsQueue()):
        channel.put(tensor)
        assert take(channel).read_only


class FailsOnce:
    has_failed = False

    def __reduce__(self):
        return FailsOnce.arrive, ()

    @staticmethod
    def arrive():
        if not FailsOnce.has_failed:
            FailsOnce.has_failed = True
            raise KeyboardInterrupt


def test_a_message_can_be_decoded_again_after_an_interruption(domain):
    channel, tensor = mp.Queue(), domain.zeros(3, torch.int8)
    channel.put([tensor, FailsOnce()])
    with pytest.raises(KeyboardInterrupt):
        channel.get_nowait()
    channel.get_nowait()[0].fill_(1)
    assert tensor.all()
