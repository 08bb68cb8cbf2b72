# SPDX-License-Identifier: Apache-2.0
"""Measures a hit from Python, in a process that did not fill the store."""

import collections
import contextlib
import itertools
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import loaders
import stores
import torch
import turns
from processes import Worker
from rows import MICROSECONDS, row

SIZES = {"4kib": (4 << 10, 256), "4mib": (4 << 20, 16)}
"""Each has the bytes in a value, and the number of keys."""
ROUNDS = 5
ALLOWANCE = 5
"""A hit may take this many microseconds more than wrapping a tensor."""

OURS = {"ours": stores.Ours()}
WRAPPING = {
    "torch.from_numpy": stores.Mapped(torch.from_numpy),
    "torch.frombuffer": stores.Mapped(stores.from_buffer),
}
MANAGERS = {
    "Manager().dict() of bytes": stores.ManagedDict(stores.as_bytes, stores.from_buffer),
    "Manager().dict() of numpy arrays": stores.ManagedDict(torch.Tensor.numpy, torch.from_numpy),
    **{
        f"Manager().dict() of tensors, {name}": stores.ManagedDict(
            stores.unchanged, stores.unchanged, name
        )
        for name in loaders.STRATEGIES
    },
}
DISKCACHES = {
    "diskcache, copied from SQLite": stores.DiskCache(file_size=2**30),
    "diskcache, copied from files": stores.DiskCache(file_size=0),
}
LMDBS = {
    "LMDB, copied": stores.Lmdb(copies=True),
    "LMDB, no copy, in one open transaction": stores.Lmdb(copies=False),
}
STORES = OURS | WRAPPING | MANAGERS | DISKCACHES | LMDBS


def value_of(key: int, size: int) -> torch.Tensor:
    return torch.arange(size // 4, dtype=torch.float32) + key


def fill(store: stores.Store, size: int, count: int, folder: Path) -> Any:
    loaders.keep_pages()
    return store.fill([value_of(key, size) for key in range(count)], folder)


class Reader:
    def __init__(self, store: stores.Store, address: Any, size: int, count: int) -> None:
        # The stores that copy would otherwise take page faults for each large value.
        loaders.keep_pages()
        stores.allow_read_only_buffers()
        self._get, self._arguments = store.open(address, count)
        self._size = size

    def check(self) -> None:
        for key, argument in enumerate(self._arguments):
            if not torch.equal(self._get(argument), value_of(key, self._size)):
                raise AssertionError(f"key {key} has a wrong value")

    def time(self, count: int) -> float:
        """Returns the seconds to get a tensor and drop it."""
        arguments = list(itertools.islice(itertools.cycle(self._arguments), count))
        start = time.monotonic()
        collections.deque(map(self._get, arguments), maxlen=0)
        return (time.monotonic() - start) / count


def start_reader(stack: contextlib.ExitStack, store: stores.Store, size: int, count: int) -> Worker:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    address = stack.enter_context(Worker(lambda: store)).call(fill, size, count, folder)
    reader = stack.enter_context(Worker(partial(Reader, store, address, size, count)))
    reader.call(Reader.check)
    return reader


@cache
def measure(size: str) -> dict[str, float]:
    """Returns the microseconds of a hit in each store."""
    with contextlib.ExitStack() as stack:
        readers = {name: start_reader(stack, store, *SIZES[size]) for name, store in STORES.items()}
        timers = {name: partial(reader.call, Reader.time) for name, reader in readers.items()}
        times = turns.interleave(timers, least=16, rounds=ROUNDS)
        for reader in readers.values():
            reader.call(Reader.check)
    return {name: seconds * 1e6 for name, seconds in times.items()}


def against_wrapping(size: str) -> dict:
    times = measure(size)
    wrap = min(WRAPPING, key=times.get)
    allowed, name = times[wrap] + ALLOWANCE, f"wrapping, plus {ALLOWANCE} {MICROSECONDS}"
    references = [(f"wrapping, by {wrap}", times[wrap])]
    return row(times["ours"], allowed, name, MICROSECONDS, 1, references=references)


def against_stores(size: str) -> dict:
    times = measure(size)
    peer = min(MANAGERS, key=times.get)
    references = [(name, times[name]) for name in (min(DISKCACHES, key=times.get), *LMDBS)]
    return row(times["ours"], times[peer], peer, MICROSECONDS, 1 / 20, references=references)


CASES = {
    f"hit-{size}{suffix}": partial(case, size)
    for size in SIZES
    for suffix, case in (("", against_wrapping), ("-vs-manager", against_stores))
}
