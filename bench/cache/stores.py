# SPDX-License-Identifier: Apache-2.0
"""Defines the stores whose hits are compared. Each gives its reader a flat float32 torch tensor."""

import mmap
import os
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import diskcache
import lmdb
import numpy as np
import torch
from processes import fork
from torch import float32, frombuffer

import tensorlease

Lookup = tuple[Callable[[Any], torch.Tensor], Sequence[Any]]
"""A function that makes a hit, and its argument for each value."""


class Store(ABC):
    """One process fills a store and stays alive, and another reads it."""

    @abstractmethod
    def fill(self, values: list[torch.Tensor], folder: Path) -> Any:
        """Stores the values, and returns the address for `open`. Files go in the empty folder."""

    @abstractmethod
    def open(self, address: Any, count: int) -> Lookup:
        """Prepares all that a reader can prepare before its first hit."""


class Ours(Store):
    def fill(self, values: list[torch.Tensor], folder: Path) -> str:
        self._domain = tensorlease.Domain(f"bench-{os.getpid()}")
        cache = self._domain.cache("hits", capacity=2**30)
        for key, value in enumerate(values):
            cache.put(key, value)
        return self._domain.name

    def open(self, address: str, count: int) -> Lookup:
        return tensorlease.Domain.join(address).cache("hits").get, range(count)


class Mapped(Store):
    """This is no store: the reader has a view of each value already, and only wraps it."""

    def __init__(self, wrap: Callable[[np.ndarray], torch.Tensor]) -> None:
        self._wrap = wrap

    def fill(self, values: list[torch.Tensor], folder: Path) -> Path:
        torch.stack(values).numpy().tofile(folder / "values")
        return folder / "values"

    def open(self, address: Path, count: int) -> Lookup:
        with address.open("r+b") as file:
            values = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32)
        return self._wrap, list(values.reshape(count, -1))


class ManagedDict(Store):
    """A manager's dict holds what `encode` makes of each value, and `decode` gives the tensor."""

    def __init__(self, encode: Callable, decode: Callable, strategy: str = "file_descriptor"):
        self._encode, self._decode, self._strategy = encode, decode, strategy

    def fill(self, values: list[torch.Tensor], folder: Path) -> bytes:
        torch.multiprocessing.set_sharing_strategy(self._strategy)
        self._manager = fork.Manager()
        self._dict = self._manager.dict()
        for key, value in enumerate(values):
            self._dict[key] = self._encode(value)
        # The proxy travels as bytes, so that the coordinator does not connect to the manager.
        return pickle.dumps(self._dict)

    def open(self, address: bytes, count: int) -> Lookup:
        get, decode = pickle.loads(address).get, self._decode
        return lambda key: decode(get(key)), range(count)


class DiskCache(Store):
    """diskcache keeps bytes in SQLite's rows, or in a file each from `file_size` bytes on."""

    def __init__(self, file_size: int) -> None:
        self._file_size = file_size

    def fill(self, values: list[torch.Tensor], folder: Path) -> Path:
        settings = {"disk_min_file_size": self._file_size, "sqlite_mmap_size": 2**30}
        with diskcache.Cache(folder, eviction_policy="none", **settings) as cache:
            for key, value in enumerate(values):
                cache[key] = as_bytes(value)
        return folder

    def open(self, address: Path, count: int) -> Lookup:
        get = diskcache.Cache(address).get
        return lambda key: frombuffer(get(key), dtype=float32), range(count)


class Lmdb(Store):
    """LMDB's memory is valid only in a transaction, so a reader keeps one open, or else copies."""

    def __init__(self, copies: bool) -> None:
        self._copies = copies

    def fill(self, values: list[torch.Tensor], folder: Path) -> str:
        with lmdb.open(str(folder), map_size=2**30) as database, database.begin(write=True) as out:
            for key, value in enumerate(values):
                out.put(key.to_bytes(8), as_bytes(value))
        return str(folder)

    def open(self, address: str, count: int) -> Lookup:
        database = lmdb.open(address, readonly=True)
        keys = [key.to_bytes(8) for key in range(count)]
        if not self._copies:
            get = database.begin(buffers=True).get
            return lambda key: frombuffer(get(key), dtype=float32), keys

        def get_copy(key: bytes) -> torch.Tensor:
            with database.begin() as transaction:
                return frombuffer(transaction.get(key), dtype=float32)

        return get_copy, keys


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()


def from_buffer(buffer: Any) -> torch.Tensor:
    return frombuffer(buffer, dtype=float32)


def unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def allow_read_only_buffers() -> None:
    warnings.filterwarnings("ignore", "The given buffer is not writable")
