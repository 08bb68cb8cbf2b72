# SPDX-License-Identifier: Apache-2.0
"""Measures sending batches of 64 images from one rank to another, over loopback."""

import datetime
import mmap
import os
import tempfile
from functools import partial

import sides
import torch
import torch.distributed as dist
from processes import TIMEOUT
from rows import row

import tensorlease
from tensorlease.distributed import relay

SHAPE = 64, 3, 224, 224
BATCH_BYTES = 4 * torch.Size(SHAPE).numel()
BATCHES = 2
"""The sender sends this many batches in turn, each filled with its own number."""
DEPTH = 2


class Ranks:
    """This link joins two ranks. End 0 has `batches` and `send`, and end 1 has `receive`."""

    def __init__(self, folder):
        self._store = os.path.join(folder, type(self).__name__)

    def open(self, rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(self._store),
            rank=rank,
            world_size=2,
            timeout=datetime.timedelta(seconds=TIMEOUT),
        )
        self._connect(rank)
        if rank == 0:
            self.batches = [self._empty().fill_(number) for number in range(BATCHES)]
        return self


class Bare(Ranks):
    def _connect(self, rank):
        self._buffer = self._empty().zero_() if rank == 1 else None

    def _empty(self):
        return torch.empty(SHAPE)

    def send(self, batch):
        dist.send(batch, 1)

    def receive(self):
        dist.recv(self._buffer, 0)
        return self._buffer


class BareOnPages(Bare):
    """Uses page-aligned tensors, as ours are. Torch's alignment can slow the kernel's copies."""

    def _empty(self):
        pages = mmap.mmap(-1, BATCH_BYTES, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=torch.float32).view(SHAPE)


class Relayed(Ranks):
    def _connect(self, rank):
        self._queue = tensorlease.Domain(f"bench-{os.getpid()}").queue("batches", capacity=DEPTH)
        self.send, self.receive = self._queue.put, self._queue.get
        relay(self._queue, src=0)

    def _empty(self):
        return self._queue.domain.empty(SHAPE, torch.float32)


def send(end, count):
    for number in range(count):
        end.send(end.batches[number % BATCHES])


def receive(end, count):
    for number in range(count):
        if end.receive()[-1, -1, -1, -1].item() != number % BATCHES:
            raise AssertionError(f"batch {number} is wrong")


OURS = "ours"
GLOO = {"Gloo send/recv": Bare, "Gloo send/recv, page-aligned": BareOnPages}


def against_gloo():
    with tempfile.TemporaryDirectory() as folder:
        links = {OURS: Relayed, **GLOO}
        times = sides.compare(
            {name: (partial(link, folder), send, receive) for name, link in links.items()}, 32
        )
    rates = {name: BATCH_BYTES / seconds / 1e9 for name, seconds in times.items()}
    peer, *others = sorted(GLOO, key=rates.get, reverse=True)
    references = [(name, rates[name]) for name in others]
    return row(rates[OURS], rates[peer], peer, "GB/s", 0.9, "higher", references)


CASES = {"relay": against_gloo}
