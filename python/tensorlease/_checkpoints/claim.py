# SPDX-License-Identifier: Apache-2.0
"""Shows whether several live processes save under one name, and would load each other's state."""

import hashlib
import os
import weakref

from tensorlease._checkpoints.memory import Memory
from tensorlease._checkpoints.names import Key


class Claim:
    """Says by a subscription that this process saves under a name, until it drops this or dies."""

    def __init__(self, memory: Memory) -> None:
        digest = hashlib.sha256(memory.name.encode()).hexdigest()[:16]
        topic = memory.domain.topic(f"checkpoints/{digest}/savers", policy="latest", temporary=True)
        self._subscription = topic.subscribe()
        self.newest: Key | None = None
        """This is the newest save that this process has begun."""

    def is_contested(self) -> bool:
        return self._subscription.topic.subscribers() > 1


_claims: weakref.WeakValueDictionary[tuple[str, str], Claim] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_claims.clear)


def claim_of(memory: Memory) -> Claim:
    """Returns the claim that this process's checkpointers of that name share."""
    key = memory.domain.name, memory.name
    return _claims.get(key) or _claims.setdefault(key, Claim(memory))
