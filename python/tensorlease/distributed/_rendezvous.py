# SPDX-License-Identifier: Apache-2.0
"""Lets the ranks of a group agree on a relay, through the group's store and with no collective."""

import json
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from tensorlease import _timeouts
from tensorlease._torch import compat
from tensorlease.distributed._outcome import RelayError, describe_error


class Rendezvous:
    """Every rank makes a rendezvous for each relay, and then takes the same steps."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.rank: int = dist.get_rank()
        self.ranks: list[int] = sorted(dist.get_process_group_ranks(group))
        self.has_nccl = "nccl" in dist.get_backend_config(group)
        self.timeout = timeout
        self._steps = 0
        has_method = hasattr(group, "get_group_store")
        store = group.get_group_store() if has_method else compat.process_group_store(group)
        number = store.add(f"tensorlease/relays-of/{self.rank}", 1)
        self._store = PrefixStore(f"tensorlease/relay-{number}", store)

    def store_for(self, rank: int) -> Store:
        """Returns the store for the connection between that rank and the root."""
        return PrefixStore(f"connection-{rank}", self._store)

    def step(self, work: Callable[[], Any]) -> dict[int, Any]:
        """Returns the result of `work` on each rank. If it raises on one rank, all ranks raise."""
        self._steps += 1
        keys = {rank: f"step-{self._steps}/{rank}" for rank in self.ranks}
        try:
            try:
                result = work()
            except RelayError:
                # A rank that fails says why before it disconnects, and that is the better reason.
                self._read({rank: key for rank, key in keys.items() if self._store.check([key])})
                raise
        except BaseException as error:
            self._store.set(keys[self.rank], json.dumps([None, describe_error(error)]))
            raise
        self._store.set(keys[self.rank], json.dumps([result, None]))
        self._wait_for(keys)
        return self._read(keys)

    def _read(self, keys: dict[int, str]) -> dict[int, Any]:
        """Returns the results that these ranks have stored, or raises if one of them has failed."""
        results = {}
        for rank, text in zip(keys, self._store.multi_get(list(keys.values())), strict=True):
            results[rank], failure = json.loads(text)
            if failure is not None:
                raise RelayError(f"rank {rank} could not start the relay: {failure}")
        return results

    def _wait_for(self, keys: dict[int, str]) -> None:
        # The store's own wait would block Ctrl-C, and the other threads that use the store.
        start = time.monotonic()
        for seconds in _timeouts.slices(self.timeout):
            if self._store.check(list(keys.values())):
                return
            time.sleep(min(0.001 + (time.monotonic() - start) / 8, seconds))
        if late := [str(rank) for rank, key in keys.items() if not self._store.check([key])]:
            raise RelayError(
                f"rank {', '.join(late)} did not join the relay within "
                f"{self.timeout:g} s; every rank of the group must call relay()"
            )
