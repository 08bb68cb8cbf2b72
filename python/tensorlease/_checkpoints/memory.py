# SPDX-License-Identifier: Apache-2.0
"""The checkpoints in a domain. Each is one catalog entry, so it appears whole or not at all."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorlease._checkpoints.names import Key, Shard
from tensorlease._native import Catalog, Tensor

ALIGNMENT = 64


class Snapshot(NamedTuple):
    """A state in shared memory, as the records of torch's file format.

    The records lie in `data`, each at a multiple of `ALIGNMENT`. `sizes` has those of the storages
    in the order of their numbers, and then that of the pickle.
    """

    data: Tensor
    sizes: list[int]

    def ranges(self) -> list[slice]:
        ranges, start = [], 0
        for size in self.sizes:
            ranges.append(slice(start, start + size))
            start += size + -size % ALIGNMENT
        return ranges


class Memory:
    """One shard's snapshots in a domain."""

    def __init__(self, catalog: Catalog, name: str, shard: Shard) -> None:
        self.domain, self.name, self.shard = catalog.domain, name, shard
        self._catalog = catalog

    def of_all_shards(self) -> Iterator[tuple[Shard, Key]]:
        for entry in self._catalog.names():
            match entry.split("/", 3):
                case ["checkpoints", shard_text, key_text, self.name]:
                    if (shard := Shard.parse(shard_text)) and (key := Key.parse(key_text)):
                        yield shard, key

    def snapshots(self) -> list[Key]:
        return sorted(key for shard, key in self.of_all_shards() if shard == self.shard)

    def get(self, key: Key) -> Snapshot | None:
        try:
            return Snapshot(*self._catalog.get(self._entry(key)).value)
        except KeyError:
            return None

    def publish(self, key: Key, snapshot: Snapshot) -> None:
        self._catalog.publish(self._entry(key), tuple(snapshot))

    def remove(self, key: Key) -> None:
        self._catalog.remove(self._entry(key))

    def _entry(self, key: Key) -> str:
        return f"checkpoints/{self.shard}/{key}/{self.name}"
