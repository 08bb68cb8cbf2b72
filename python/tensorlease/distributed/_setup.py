# SPDX-License-Identifier: Apache-2.0
"""Finds which ranks share a domain, chooses one in each, and connects those to the hub.

The hub is the rank that was named as `src` or `dst`.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tensorlease import _native
from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Subscription, Topic
from tensorlease._serialization import transport
from tensorlease.distributed import _outcome, _pumps
from tensorlease.distributed._channels import Channel
from tensorlease.distributed._link import Link
from tensorlease.distributed._meeting import Meeting
from tensorlease.distributed._outcome import Outcome

_LONGEST_BEAT = 0.1
_LONGEST_GRACE = 5.0


@dataclasses.dataclass
class Part:
    """What one process does. It relays for its domain, or follows the one that does."""

    channel: Channel
    grace: float = _LONGEST_GRACE
    """How long a broken relay, as it closes, lets receivers make room for its error."""
    receives: bool = True
    stop: _pumps.Stop = dataclasses.field(default_factory=_pumps.Stop)
    pumps: list[Callable[[], Outcome]] = dataclasses.field(default_factory=list)
    boards: list[Topic] = dataclasses.field(default_factory=list)
    followed: Subscription | None = None


def _own_device() -> int | None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return torch.cuda.current_device()
    return 0 if _native._device_count() else None


def _claim_board(channel: Channel, name: str) -> Topic:
    board = _outcome.open_board(channel.domain, name)
    if _outcome.read(board.subscribe(), 0) is not None:  # a dead relay's
        channel.domain.remove_topic(name)
        board = _outcome.open_board(channel.domain, name)
    board.begin_sending()
    return board


class Setup:
    def __init__(
        self, channel: Channel, group: dist.ProcessGroup, hub: int, hub_sends: bool, timeout: float
    ) -> None:
        self._channel, self._hub, self._hub_sends, self._timeout = channel, hub, hub_sends, timeout
        self._meeting = Meeting(group, timeout)
        self._device = _own_device()
        self._has_nccl = self._device is not None and "nccl" in dist.get_backend_config(group)
        # Whoever can find this topic is in the same domain.
        self._board = _claim_board(channel, transport.unique_name("relay"))
        self._part = Part(channel, min(timeout, _LONGEST_GRACE))
        self._links: list[Link] = []

    def run(self) -> Part:
        try:
            ranks = self._meeting.step(self._introduce)
            leaders = self._meeting.step(partial(self._choose_leader, ranks))
            self._meeting.step(partial(self._connect, ranks, leaders))
        except BaseException:
            # A traceback must keep no connection and no subscription.
            self._part.pumps.clear()
            for link in self._links:
                link.close()
            for board in self._part.boards:
                _outcome.post(board, Outcome(False, "it could not start"))
            raise
        return self._part

    def _introduce(self) -> dict[str, Any]:
        call = (
            f"relay({self._channel.kind}, {'src' if self._hub_sends else 'dst'}={self._hub}, "
            f"timeout={self._timeout:g})"
        )
        build = f"tensorlease {_native.__version__}, {sys.byteorder}-endian"
        return {"call": call, "build": build, "board": self._board.name, "nccl": self._has_nccl}

    def _choose_leader(self, ranks: dict[int, Any]) -> int:
        first = self._meeting.ranks[0]
        for rank, said in ranks.items():
            for key, verb in (("call", "called"), ("build", "has")):
                if said[key] != ranks[first][key]:
                    raise InvalidArgumentError(
                        f"rank {first} {verb} {ranks[first][key]}, "
                        f"but rank {rank} {verb} {said[key]}"
                    )
        for leader in (self._hub, *ranks):
            if (board := self._channel.domain.find_topic(ranks[leader]["board"])) is not None:
                break
        assert board is not None  # this rank's own, if no other
        self._part.receives = (leader == self._hub) != self._hub_sends
        if leader != self._meeting.rank:
            self._part.followed = board.subscribe()
        return leader

    def _connect(self, ranks: dict[int, Any], leaders: dict[int, int]) -> None:
        me, part, channel = self._meeting.rank, self._part, self._channel
        spokes = sorted(set(leaders.values()) - {self._hub})
        if not spokes:
            part.followed = None
        if not spokes or leaders[me] != me:
            return
        beat = min(self._timeout / 4, _LONGEST_BEAT)
        for spoke in spokes if me == self._hub else [me]:
            link = Link(
                self._meeting.store_for(spoke),
                spoke if me == self._hub else self._hub,
                sends=not part.receives,
                timeout=self._timeout,
                device=self._device,
                by_nccl=ranks[spoke]["nccl"] and ranks[self._hub]["nccl"],
            )
            self._links.append(link)
            if part.receives:
                pump = partial(_pumps.receive, link, channel, beat, part.stop)
            else:
                pump = partial(_pumps.send, link, channel.reader(beat), channel.domain, part.stop)
            part.pumps.append(partial(_pumps.run, link, pump))
            del pump
        part.boards.append(self._board)
        # Only now, so that no peer is left waiting for its connection.
        if part.receives:
            channel.check_receiving()
            part.boards.append(_claim_board(channel, channel.board_name()))
