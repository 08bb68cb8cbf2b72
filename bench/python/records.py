# SPDX-License-Identifier: Apache-2.0
"""Defines the small messages without arrays, and the queues that are compared on them."""

import dataclasses
import enum
import os
from functools import partial
from typing import NamedTuple

import links
import numpy as np
import sides

DEPTH = 1024
"""This many messages may be in flight on our queues. faster-fifo's default of 1 MB holds more."""
FASTER_FIFO = ("faster-fifo, get", "faster-fifo, get_many")


@dataclasses.dataclass
class Step:
    index: int
    episode: int
    reward: float
    done: bool
    split: str


class Split(enum.Enum):
    TRAIN = "train"


class Position(NamedTuple):
    x: float
    y: float


@dataclasses.dataclass(frozen=True, slots=True)
class Event:
    index: int
    split: Split
    position: Position
    step: Step


def make_dataclass(number):
    return Step(number, 7, 0.5, False, "train")


def make_nested(number):
    return Event(number, Split.TRAIN, Position(0.5, 1.5), make_dataclass(number))


# Indexing is how a program usually comes by numpy scalars.
_REWARDS, _VALUES, _ENDS = np.ones(1, np.float32), np.ones(1), np.ones(1, bool)


def make_scalars(number):
    return np.int64(number), _REWARDS[0], _VALUES[0], _ENDS[0]


def _native_queue():
    import tensorlease

    return tensorlease.Domain().queue(f"bench-{os.getpid()}", capacity=DEPTH, temporary=True)


def _drop_in_queue():
    import tensorlease.multiprocessing

    return tensorlease.multiprocessing.Queue(DEPTH)


def _faster_fifo_queue():
    import faster_fifo

    return faster_fifo.Queue()


class _OneQueue:
    """Each end of this link is the same queue."""

    def __init__(self, make_queue):
        self._queue = make_queue()

    def open(self, _index):
        return self._queue


def _produce(make, queue, count):
    put = queue.put
    for number in range(count):
        put(make(number))


def _consume(make, queue, count):
    get = queue.get
    for _ in range(count):
        message = get()
    assert message == make(count - 1)


def _consume_many(make, queue, count):
    left = count
    while left:
        messages = queue.get_many()
        left -= len(messages)
    assert messages[-1] == make(count - 1)


def _side(make, make_queue, consume):
    return partial(_OneQueue, make_queue), partial(_produce, make), partial(consume, make)


def native_side(make):
    return _side(make, _native_queue, _consume)


def streams(make):
    """Returns each side's seconds per message, for a stream of `make(number)`."""
    compared = {
        links.OURS: native_side(make),
        links.DROP_IN: _side(make, _drop_in_queue, _consume),
        FASTER_FIFO[0]: _side(make, _faster_fifo_queue, _consume),
        FASTER_FIFO[1]: _side(make, _faster_fifo_queue, _consume_many),
    }
    return sides.compare(compared, 1000)
