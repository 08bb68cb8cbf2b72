# SPDX-License-Identifier: Apache-2.0
"""The classes that `Domain.stats` returns.

Each has the name and the fields of a struct in the C++ header `tensorlease/stats.hpp`. The native
module passes the fields by name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Usage:
    """An amount of shared memory.

    - `storages` is the number of storages.
    - `bytes` is the sum of their sizes.
    """

    storages: int
    bytes: int


@dataclass(frozen=True)
class MemberStats:
    """What one process of a domain holds.

    - `id` is the member's number in the domain.
    - `pid` is the process's id, in its own pid namespace.
    - `command` is the name of its program.
    - `held` is the host storages that the member holds, and `device_held` is the GPU storages.
    - `limbo` is the host storages that the member produced and dropped, and that others still hold.
      `device_limbo` is the same for GPU storages.
    - `device_mapped` is the blocks of GPU memory that the member exports or has imported.
    """

    id: int
    pid: int
    command: str
    held: Usage
    limbo: Usage
    device_held: Usage
    device_limbo: Usage
    device_mapped: Usage


@dataclass(frozen=True)
class QueueStats:
    """The state of one queue.

    - `name` is the queue's name.
    - `capacity` is how many messages may wait, or None if the queue is unbounded.
    - `depth` is how many messages are waiting.
    - `sent` and `received` count the messages since the queue was created.
    - `closed` is whether the queue is closed.
    - `held` is the host storages that the waiting messages and the unfinished tasks hold, and
      `device_held` is the GPU storages.
    - `taken` is how many tasks takers have now, and `failed` is how many have used up their
      attempts.
    """

    name: str
    capacity: int | None
    depth: int
    sent: int
    received: int
    closed: bool
    held: Usage
    device_held: Usage
    taken: int = 0
    failed: int = 0


@dataclass(frozen=True)
class SubscriberStats:
    """The state of one subscription to a topic.

    - `pid` is the id of the subscriber's process.
    - `unread` is how many messages the subscriber has yet to read.
    """

    pid: int
    unread: int


@dataclass(frozen=True)
class TopicStats:
    """The state of one topic.

    - `name`, `policy` and `capacity` are those of the `Topic`.
    - `depth` is how many messages the topic keeps.
    - `sent` counts the messages since the topic was created.
    - `closed` is whether the topic is closed.
    - `held` is the host storages that the kept messages hold, and `device_held` is the GPU
      storages.
    - `subscribers` has a `SubscriberStats` for each subscription.
    """

    name: str
    policy: Literal["wait", "latest"]
    capacity: int
    depth: int
    sent: int
    closed: bool
    held: Usage
    device_held: Usage
    subscribers: list[SubscriberStats]


@dataclass(frozen=True)
class EntryStats:
    """The state of one entry of the catalog.

    - `name` is the entry's name, and `version` is its current version.
    - `held` is the host storages that this version holds, and `device_held` is the GPU storages.
    """

    name: str
    version: int
    held: Usage
    device_held: Usage


@dataclass(frozen=True)
class CacheStats:
    """The state of one cache. The counts cover all processes, since the cache was created.

    - `name`, `policy` and `capacity` are those that the cache was created with.
    - `bytes` is what counts against the capacity: the host and GPU memory of the values, their keys
      and their records.
    - `entries` is the number of values.
    - `hits` and `misses` count the calls of `get` and `get_or_compute`. A call that waited for
      another's result is a hit.
    - `evictions` counts the values that made room for others, and `rejections` those that were not
      kept, for lack of room.
    - `held` is the host storages that the values hold, and `device_held` is the GPU storages.
    """

    name: str
    policy: Literal["lru", "keep"]
    capacity: int
    bytes: int
    entries: int
    hits: int
    misses: int
    evictions: int
    rejections: int
    held: Usage
    device_held: Usage

    @property
    def hit_rate(self) -> float:
        """The share of lookups that were hits, or 0 before the first lookup."""
        return self.hits / max(self.hits + self.misses, 1)


@dataclass(frozen=True)
class ScopeStats:
    """The state of one scope of tickets.

    - `name` is the scope's name. It is empty for the domain's own scope.
    - `tickets` is how many of its tickets are unredeemed.
    - `held` is the host storages that those tickets hold, and `device_held` is the GPU storages.
    """

    name: str
    tickets: int
    held: Usage
    device_held: Usage


@dataclass(frozen=True)
class Stats:
    """A snapshot of a domain, which `Domain.stats` returns. It is exact while nothing changes.

    A storage counts once in the totals, and once for each holder in the lists.

    - `name`, `backing` and `capacity` are those of the `Domain`.
    - `committed_bytes` is all the memory that the domain takes from the machine.
    - `registry_bytes` is the part of that memory which is bookkeeping and not heap.
    - `held` is the host storages that anything holds, and `device_held` is the GPU storages.
    - `limbo` is the host storages that their producers have dropped and that others still hold.
      `device_limbo` is the same for GPU storages.
    - `device_mapped` is the blocks of GPU memory that members export or have imported, each counted
      once.
    - `members`, `queues`, `scopes`, `topics`, `catalog` and `caches` list a `MemberStats`,
      `QueueStats`, `ScopeStats`, `TopicStats`, `EntryStats` or `CacheStats` for each.
    """

    name: str
    backing: Literal["shm", "memfd"]
    capacity: int
    committed_bytes: int
    registry_bytes: int
    held: Usage
    limbo: Usage
    device_held: Usage
    device_limbo: Usage
    device_mapped: Usage
    members: list[MemberStats]
    queues: list[QueueStats]
    scopes: list[ScopeStats]
    topics: list[TopicStats]
    catalog: list[EntryStats]
    caches: Sequence[CacheStats] = ()
