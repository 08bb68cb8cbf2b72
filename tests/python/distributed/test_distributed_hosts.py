# SPDX-License-Identifier: Apache-2.0
"""Tests relays between two hosts, which are network namespaces with a /dev/shm each."""

import json
import multiprocessing
import os
import re
import time
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from support import WAIT_LIMIT, finish, kill, wait_until
from test_distributed import SHORT, drain, until_broken
from test_examples import EXAMPLES

import tensorlease
from tensorlease.distributed import RelayError, relay

fork = multiprocessing.get_context("fork")
BATCH = 1_000_000


@pytest.fixture
def hosts():
    try:
        with ranks.two_hosts() as both:
            yield both
    except ranks.NoNamespacesError as error:
        pytest.skip(f"network namespaces cannot be made here: {error}")


def open_domain():
    """Opens this host's domain. Every host has its own domain of the same name."""
    return tensorlease.Domain("job", backing="shm")


def used_in(folder):
    usage = os.statvfs(folder)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def bytes_received(pid="self"):
    line = re.search(rf"{ranks.Host.INTERFACE}: *(\d+)", Path(f"/proc/{pid}/net/dev").read_text())
    return int(line[1])


def test_a_message_crosses_once_into_the_far_hosts_memory(hosts, tmp_path):
    def send():
        topic = open_domain().topic("batches")
        with relay(topic, src=0):
            batch = topic.domain.copy(torch.arange(BATCH))
            topic.put({"batch": batch, "ticket": topic.domain.ticket(batch)})
            topic.close()
        dist.barrier()

    def receive():
        topic = open_domain().topic("batches")
        subscription = topic.subscribe()
        with relay(topic, src=0):
            (got,) = drain(subscription)
        assert torch.equal(got["batch"], torch.arange(BATCH))
        for taken in bytes_received(), used_in("/dev/shm"):
            assert got["batch"].nbytes < taken < 1.5 * got["batch"].nbytes
        with pytest.raises(tensorlease.TicketError):
            tensorlease.redeem(got["ticket"])
        dist.barrier()

    ranks.run_ranks(tmp_path, send, receive, receive, hosts=[*hosts, hosts[1]])


def send_until_broken(match):
    queue = open_domain().queue("batches", capacity=2)
    with pytest.raises(RelayError, match=match), relay(queue, src=0, timeout=SHORT):
        while True:
            queue.put(torch.ones(BATCH), timeout=WAIT_LIMIT)
    drain(queue)
    queue.domain.check_no_leaks()


def receive_until_broken(match, flowing):
    queue = open_domain().queue("batches", capacity=2)
    with (
        pytest.raises(RelayError, match=match),
        relay(queue, src=0, timeout=SHORT),
    ):
        while queue.get(timeout=WAIT_LIMIT).all():
            flowing.set()
    until_broken(queue, match)
    queue.domain.remove_queue("batches")


def test_a_silent_network_is_an_error_on_both_sides(hosts, tmp_path):
    flowing = fork.Event()

    def receive():
        domain = open_domain()
        receive_until_broken("rank 0 gave no answer for 1 s", flowing)
        domain.check_no_leaks()

    children = ranks.start_ranks(
        tmp_path, lambda: send_until_broken("rank 1 gave no answer"), receive, hosts=hosts
    )
    assert flowing.wait(WAIT_LIMIT)
    hosts[0].unplug()
    unplugged = time.monotonic()
    ranks.finish_all(children)
    assert time.monotonic() - unplugged < WAIT_LIMIT / 2, "the group's timeout ended it"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_is_an_error_and_leaves_no_memory_on_either_host(hosts, tmp_path, victim):
    flowing = fork.Event()
    children = ranks.start_ranks(
        tmp_path,
        lambda: send_until_broken("rank 1"),
        lambda: receive_until_broken("rank 0", flowing),
        hosts=hosts,
    )
    assert flowing.wait(WAIT_LIMIT)
    folders = [f"/proc/{host.pid}/root/dev/shm" for host in hosts]
    assert all(map(used_in, folders))
    kill(children[victim])
    finish(children[1 - victim])
    wait_until(lambda: not any(map(used_in, folders)))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_in_the_middle_of_a_transfer_is_an_error(hosts, tmp_path, victim):
    def send():
        queue = open_domain().queue("batches")
        queue.put(torch.ones(64 * BATCH))
        dist.barrier()  # Getting so much new memory can take longer than the relay's timeout.
        with pytest.raises(RelayError, match="rank 1"):
            relay(queue, src=0, timeout=SHORT).wait(WAIT_LIMIT)
        queue.domain.check_no_leaks()

    def receive():
        queue = open_domain().queue("batches")
        queue.domain.reserve(65 * 4 * BATCH)
        dist.barrier()
        with pytest.raises(RelayError, match="rank 0"):
            relay(queue, src=0, timeout=SHORT).wait(WAIT_LIMIT)
        until_broken(queue, "rank 0")
        queue.domain.check_no_leaks()

    children = ranks.start_ranks(tmp_path, send, receive, hosts=hosts)
    wait_until(lambda: bytes_received(hosts[1].pid) > 4 * BATCH)
    kill(children[victim])
    finish(children[1 - victim])


def test_ddp_learns_the_same_with_either_loader(hosts):
    outputs = ranks.torchrun(hosts, Path(__file__).with_name("ddp_training.py"))
    weights = [weight for output in outputs for weight in json.loads(output.splitlines()[-1])]
    assert weights == [weights[0]] * 6


def test_the_example_trains_on_another_hosts_batches(hosts):
    _, trainer = ranks.torchrun(hosts, EXAMPLES / "two_hosts.py")
    losses = dict(re.findall(r"step (\d+): loss (\S+)", trainer))
    assert list(losses) == ["16", "32", "48", "64"]
    assert float(losses["64"]) < 0.2
