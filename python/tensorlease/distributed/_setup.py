# SPDX-License-Identifier: Apache-2.0
"""Sets up a relay: chooses a leader in each domain, and connects the leaders to the root.

The root is the rank that was named as `src` or `dst`. A leader is the rank that relays for all the
ranks of its domain.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorlease import _native
from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Subscription, Topic
from tensorlease._serialization import transport
from tensorlease.distributed import _loops, _outcome
from tensorlease.distributed._channels import Channel
from tensorlease.distributed._connection import PeerConnection
from tensorlease.distributed._device import choose_device
from tensorlease.distributed._outcome import Outcome
from tensorlease.distributed._rendezvous import Rendezvous

# Raise this number with any change to what ranks send each other. Release 0.1.0 has format 1.
_FORMAT = 2
_LONGEST_HEARTBEAT = 0.1
_LONGEST_GRACE = 5.0


@dataclasses.dataclass
class RankPlan:
    """What one process does in a relay.

    A leader runs `loops` and publishes their outcome on `status_topics`. Any other process waits
    for that outcome on `leader_status`.
    """

    channel: Channel
    grace: float = _LONGEST_GRACE
    """As a broken relay closes, receivers have this many seconds to make room for its error."""
    receives: bool = True
    stop: _loops.StopRequest = dataclasses.field(default_factory=_loops.StopRequest)
    loops: list[Callable[[], Outcome]] = dataclasses.field(default_factory=list)
    status_topics: list[Topic] = dataclasses.field(default_factory=list)
    leader_status: Subscription | None = None


def _claim_status_topic(channel: Channel, name: str) -> Topic:
    status = _outcome.open_status_topic(channel.domain, name)
    if _outcome.read(status.subscribe(), 0) is not None:  # A dead relay left this topic.
        channel.domain.remove_topic(name)
        status = _outcome.open_status_topic(channel.domain, name)
    status.begin_sending()
    return status


class Setup:
    """The three steps that every rank takes to get its `RankPlan`."""

    def __init__(self, channel: Channel, rendezvous: Rendezvous, root: int, sends: bool) -> None:
        """`sends` is whether the root is the sender."""
        self._channel, self._root, self._root_sends = channel, root, sends
        self._rendezvous, self._timeout = rendezvous, rendezvous.timeout
        self._device = choose_device(rendezvous.group)
        self._has_nccl = self._device is not None and rendezvous.has_nccl
        # Any rank that can find this topic is in the same domain.
        self._status = _claim_status_topic(channel, transport.unique_name("relay"))
        self._plan = RankPlan(channel, min(self._timeout, _LONGEST_GRACE))
        self._connections: list[PeerConnection] = []

    def run(self) -> RankPlan:
        try:
            ranks = self._rendezvous.step(self._greet)
            leaders = self._rendezvous.step(partial(self._choose_leader, ranks))
            self._rendezvous.step(partial(self._connect, ranks, leaders))
        except BaseException:
            # A traceback must keep no connection and no subscription.
            self._plan.loops.clear()
            for connection in self._connections:
                connection.close()
            for status in self._plan.status_topics:
                _outcome.publish(status, Outcome(False, "it could not start"))
            raise
        return self._plan

    def _greet(self) -> dict[str, Any]:
        call = (
            f"relay({self._channel.kind}, {'src' if self._root_sends else 'dst'}={self._root}, "
            f"timeout={self._timeout:g})"
        )
        build = f"tensorlease {_native.__version__}, {sys.byteorder}-endian, format {_FORMAT}"
        return {"call": call, "build": build, "status": self._status.name, "nccl": self._has_nccl}

    def _choose_leader(self, ranks: dict[int, Any]) -> int:
        first = self._rendezvous.ranks[0]
        for rank, greeting in ranks.items():
            for key, verb in (("call", "called"), ("build", "has")):
                if greeting[key] != ranks[first][key]:
                    raise InvalidArgumentError(
                        f"rank {first} {verb} {ranks[first][key]}, "
                        f"but rank {rank} {verb} {greeting[key]}"
                    )
        for leader in (self._root, *ranks):
            if (status := self._channel.domain.find_topic(ranks[leader]["status"])) is not None:
                break
        assert status is not None  # This rank finds at least its own topic.
        self._plan.receives = (leader == self._root) != self._root_sends
        if leader != self._rendezvous.rank:
            self._plan.leader_status = status.subscribe()
        return leader

    def _connect(self, ranks: dict[int, Any], leaders: dict[int, int]) -> None:
        me, plan, channel = self._rendezvous.rank, self._plan, self._channel
        peers = sorted(set(leaders.values()) - {self._root})
        if not peers:
            plan.leader_status = None
        if not peers or leaders[me] != me:
            return
        heartbeat = min(self._timeout / 4, _LONGEST_HEARTBEAT)
        for peer in peers if me == self._root else [me]:
            connection = PeerConnection(
                self._rendezvous.store_for(peer),
                peer if me == self._root else self._root,
                sends=not plan.receives,
                timeout=self._timeout,
                device=self._device,
                by_nccl=ranks[peer]["nccl"] and ranks[self._root]["nccl"],
            )
            self._connections.append(connection)
            if plan.receives:
                loop = partial(_loops.receive, connection, channel, heartbeat, plan.stop)
            else:
                reader = channel.reader(heartbeat)
                loop = partial(
                    _loops.send, connection, reader, channel.domain, heartbeat, plan.stop
                )
                del reader
            plan.loops.append(partial(_loops.run, connection, loop))
            del loop
        plan.status_topics.append(self._status)
        # The check may raise, so it comes last: no peer must be left waiting for its connection.
        if plan.receives:
            channel.check_receiving()
            plan.status_topics.append(_claim_status_topic(channel, channel.status_topic_name()))
