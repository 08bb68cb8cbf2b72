# SPDX-License-Identifier: Apache-2.0
"""Measures the time of a hit, the memory and the descriptors of a cache with 1,000,000 keys."""

import collections
import contextlib
import os
import time
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import psutil
import torch
import turns
from processes import Worker
from rows import MICROSECONDS, row
from usage import memory

import tensorlease

FEW, MANY = 100_000, 1_000_000
VALUE_BYTES = 64


def usage() -> tuple[int, int]:
    """Returns this process's bytes of private memory, and its number of descriptors."""
    process = psutil.Process()
    return memory([process], "Anonymous"), process.num_fds()


class Member:
    """A member fills the cache or reads it. Its value for a key is 8 copies of that key."""

    def __init__(self, domain: str, keys: int) -> None:
        self._keys, self._random = keys, np.random.default_rng(0)
        # A forked process inherits the memory, and the pipes to the earlier workers.
        self._inherited = usage()
        self._cache = tensorlease.Domain(domain).cache("keys", capacity=2**30)

    def fill(self) -> None:
        value = torch.empty(VALUE_BYTES // 8, dtype=torch.int64)
        for key in range(self._keys):
            self._cache.put(key, value.fill_(key))

    def check(self) -> None:
        for key in range(self._keys):
            if self._cache.get(key).tolist() != [key] * (VALUE_BYTES // 8):
                raise AssertionError(f"key {key} has a wrong value")

    def committed_bytes(self) -> int:
        return self._cache.domain.stats().committed_bytes

    def growth(self) -> list[int]:
        return [now - before for now, before in zip(usage(), self._inherited, strict=True)]

    def time(self, count: int) -> float:
        """Returns the seconds to get the tensor of a random key and drop it."""
        keys = self._random.integers(self._keys, size=count).tolist()
        start = time.monotonic()
        collections.deque(map(self._cache.get, keys), maxlen=0)
        seconds = time.monotonic() - start
        if self._cache.stats().misses:
            raise AssertionError("the cache has lost keys")
        return seconds / count


class Side(NamedTuple):
    reader: Worker
    bytes: int
    descriptors: int


def start_side(stack: contextlib.ExitStack, keys: int) -> Side:
    join = partial(Member, f"bench-{os.getpid()}-{keys}", keys)
    filler, reader = (stack.enter_context(Worker(join)) for _ in range(2))
    filler.call(Member.fill)
    reader.call(Member.check)
    private, descriptors = zip(filler.call(Member.growth), reader.call(Member.growth), strict=True)
    return Side(reader, reader.call(Member.committed_bytes) + sum(private), sum(descriptors))


@cache
def measure() -> tuple[dict[int, Side], dict[int, float]]:
    """Returns the side and the seconds of a hit for each number of keys."""
    with contextlib.ExitStack() as stack:
        sides = {keys: start_side(stack, keys) for keys in (FEW, MANY)}
        timers = {keys: partial(side.reader.call, Member.time) for keys, side in sides.items()}
        return sides, turns.interleave(timers, least=10_000)


def hit_time() -> dict:
    _, times = measure()
    return row(times[MANY] * 1e6, times[FEW] * 1e6, f"ours at {FEW:,}", MICROSECONDS, 1.5)


def overhead() -> dict:
    sides, _ = measure()
    return row(sides[MANY].bytes / MANY - VALUE_BYTES, 300, "the allowance", "B", 1)


def descriptors() -> dict:
    sides, _ = measure()
    return row(sides[MANY].descriptors, sides[FEW].descriptors, f"ours at {FEW:,}", "open", 1)


CASES = {"keys-time": hit_time, "keys-overhead": overhead, "keys-descriptors": descriptors}
