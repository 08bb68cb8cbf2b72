# SPDX-License-Identifier: Apache-2.0
"""Measures publishing a shared tensor to 8 subscriber processes."""

import collections
from functools import partial

import sides
import torch
from processes import fork
from rows import MICROSECONDS, row

import tensorlease

SUBSCRIBERS = 8
DEPTH = 64
"""A subscriber may fall this many messages behind, which is a topic's default."""
TENSORS = 2
"""The publisher sends this many tensors in turn, each filled with its own number."""
SMALL, LARGE = 4 << 10, 1 << 30

OURS, OURS_LARGE = "ours at 4 KiB", "ours at 1 GiB"
IN_STEP = ", one at a time"


class Link:
    """End 0 is the publisher's, and has `tensors` and `publish`. The other ends have `receive`."""

    def __init__(self, size):
        self._numel = size // 4
        self.arrivals = fork.Semaphore(0)

    def open(self, index):
        if index == 0:
            self.tensors = [self._empty(self._numel).fill_(number) for number in range(TENSORS)]
            self.publish = self._publisher()
        else:
            self.receive = self._subscriber(index - 1)
        return self


class Topic(Link):
    keeps = 0

    def __init__(self, size):
        super().__init__(size)
        self._topic = tensorlease.Domain().topic("bench", capacity=DEPTH)

    def _empty(self, numel):
        return self._topic.domain.empty(numel, torch.float32)

    def _publisher(self):
        self._topic.wait_for_subscribers(SUBSCRIBERS)
        return self._topic.put

    def _subscriber(self, _):
        return self._topic.subscribe().get


class QueueForEach(Link):
    keeps = TENSORS
    """Torch maps a storage again unless the subscriber still has a tensor over it."""

    def __init__(self, make_queue, strategy):
        super().__init__(SMALL)
        torch.multiprocessing.set_sharing_strategy(strategy)
        self._queues = [make_queue() for _ in range(SUBSCRIBERS)]

    def _empty(self, numel):
        return torch.empty(numel).share_memory_()

    def _publisher(self):
        def publish(tensor):
            for queue in self._queues:
                queue.put(tensor)

        return publish

    def _subscriber(self, number):
        return self._queues[number].get


TORCH = {
    f"torch {kind}, {strategy}": partial(QueueForEach, make_queue, strategy)
    for kind, make_queue in (
        ("Queue", partial(torch.multiprocessing.Queue, DEPTH)),
        ("SimpleQueue", torch.multiprocessing.SimpleQueue),
    )
    for strategy in ("file_descriptor", "file_system")
}


def publish(in_step, end, count):
    for number in range(count):
        end.publish(end.tensors[number % TENSORS])
        if in_step:
            for _ in range(SUBSCRIBERS):
                end.arrivals.acquire()


def subscribe(in_step, end, count):
    kept = collections.deque(maxlen=end.keeps)
    for number in range(count):
        tensor = end.receive()
        if tensor[-1].item() != number % TENSORS:
            raise AssertionError(f"message {number} is wrong")
        kept.append(tensor)
        del tensor
        if in_step:
            end.arrivals.release()


def seconds_per_message(links, in_step=False, **options):
    bodies = partial(publish, in_step), *[partial(subscribe, in_step)] * SUBSCRIBERS
    compared = {name: (link, *bodies) for name, link in links.items()}
    return sides.compare(compared, DEPTH, **options)


def against_torch():
    links = {OURS: partial(Topic, SMALL), **TORCH}
    rates, in_step = (
        {name: 1 / seconds for name, seconds in seconds_per_message(links, in_step).items()}
        for in_step in (False, True)
    )
    peer, peer_in_step = (max(TORCH, key=figures.get) for figures in (rates, in_step))
    references = [
        ("ours" + IN_STEP, in_step[OURS]),
        (peer_in_step + IN_STEP, in_step[peer_in_step]),
    ]
    return row(rates[OURS], rates[peer], peer, "/s", 20, "higher", references)


def against_small():
    links = {OURS: partial(Topic, SMALL), OURS_LARGE: partial(Topic, LARGE)}
    # The sides differ little, and 9 processes on a few cores vary much from round to round.
    times = seconds_per_message(links, rounds=31)
    return row(times[OURS_LARGE] * 1e6, times[OURS] * 1e6, OURS, MICROSECONDS, 1.2)


CASES = {"topic-vs-torch": against_torch, "topic-1gib": against_small}
