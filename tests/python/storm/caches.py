# SPDX-License-Identifier: Apache-2.0
"""Defines the cache's scenes, in which two writers and two readers share a cache that is too small.

Each writer alone puts and removes its own keys, so their values have an order. The readers compete
to compute the other keys, which the writers keep removing.
"""

import os
import threading
import time
from functools import partial

import tensorlease
from storm import messages
from storm.actor import INTERRUPTIONS, Actor
from storm.ledger import shared_words

# A message's source is the index of its key in this list.
KEYS = [key for n in range(4) for key in (n, str(n), str(n).encode(), "k" * 4000 + str(n))]
COMPUTED = range(4)
_WRITTEN = range(4, 10), range(10, 16)
# The largest messages do not fit at all, and the others do not all fit at once.
_CAPACITY = 200_000
_WAIT = 0.2


class _PlannedError(Exception):
    pass


class CacheScene:
    """A reader's death ends its claims, so only one that never dies can show a claim that leaks."""

    def __init__(self, policy, killable_readers, patience=30):
        self.cache = tensorlease.Domain().cache("storm", _CAPACITY, policy=policy, temporary=True)
        self._patience = patience
        self._serials = shared_words(len(KEYS))
        # No value of a key may have a lower serial number than this.
        self._oldest = shared_words(len(KEYS))
        # Each reader's word is 0, or its pid and the index of the key that it is computing.
        self._computing = shared_words(2)
        self.readers = [
            Actor(f"reader {number}", partial(self._read, number), killable=killable_readers)
            for number in range(2)
        ]
        writers = [Actor(f"writer {number}", partial(self._write, number)) for number in range(2)]
        self.actors = writers + self.readers

    def _write(self, number, actor):
        while actor.should_run:
            self.put(actor.random.choice(_WRITTEN[number]), actor)
            self.remove(
                actor.random.choice([*COMPUTED, actor.random.choice(_WRITTEN[number])]), actor
            )
            if actor.random.random() < 0.01:
                actor.retry(self.cache.clear)
            self._check_capacity(actor.faults)
            actor.advance()

    def put(self, index, actor):
        self._serials[index] += 1
        serial = self._serials[index]
        message = messages.make(index, serial)
        try:
            actor.armed = True
            is_kept = self.cache.put(KEYS[index], message)
            actor.armed = False
        except INTERRUPTIONS:
            found = self.get(index, actor)
            if found is not None and messages.check(found, actor.faults) == (index, serial):
                actor.faults.add("repeated", f"key {index} changed although its put raised")
        else:
            self._oldest[index] = serial if is_kept else serial + 1

    def remove(self, index, actor):
        actor.retry(partial(self.cache.remove, KEYS[index]))
        if index not in COMPUTED:
            self._oldest[index] = self._serials[index] + 1

    def _read(self, number, actor):
        held = []
        while actor.should_run:
            held.append(self.get(actor.random.randrange(len(KEYS)), actor))
            held.append(self.get_or_compute(number, actor.random.choice(COMPUTED), actor))
            # A value must stay whole for its holder, although the cache has dropped it by now.
            while len(held) > 16:
                if (message := held.pop(0)) is not None:
                    messages.check(message, actor.faults)
            actor.advance()
        # A thread may pass its own claim, so another thread looks for the claims that it leaked.
        thread = threading.Thread(target=self._check_for_stuck_keys, args=(actor.faults,))
        thread.start()
        thread.join()

    def get(self, index, actor):
        oldest = self._oldest[index]
        message = actor.retry(partial(self.cache.get, KEYS[index]))
        if message is not None:
            self._check(index, message, oldest, actor.faults)
        return message

    def get_or_compute(self, number, index, actor):
        compute = partial(self.compute, number, index, actor)
        try:
            message = actor.retry(partial(self.cache.get_or_compute, KEYS[index], compute, _WAIT))
        except (_PlannedError, TimeoutError):
            return None
        self._check(index, message, 0, actor.faults)
        return message

    def compute(self, number, index, actor):
        try:
            self._computing[number] = os.getpid() * len(KEYS) + index
            pid, other_index = divmod(self._computing[1 - number], len(KEYS))
            if pid != 0 and other_index == index and pid == self.readers[1 - number].live_pid:
                actor.faults.add("repeated", f"two live readers computed key {index} at once")
            time.sleep(0)
            if actor.random.random() < 0.1:
                raise _PlannedError
            return messages.make(index, actor.random.randrange(1000))
        finally:
            self._computing[number] = 0

    @staticmethod
    def _check(index, message, oldest, faults):
        source, serial = messages.check(message, faults)
        if source != index:
            faults.add("corrupt", f"key {index} has a value of key {source}")
        elif serial < oldest:
            faults.add("repeated", f"key {index} has value {serial}, which was replaced or removed")

    def _check_capacity(self, faults):
        if (stats := self.cache.stats()).bytes > _CAPACITY:
            faults.add("miscounted", f"the cache is over its capacity: {stats}")

    def _check_for_stuck_keys(self, faults):
        for index in COMPUTED:
            self.cache.remove(KEYS[index])
            try:
                make = partial(messages.make, index, 0)
                self.cache.get_or_compute(KEYS[index], make, self._patience)
            except TimeoutError as error:
                faults.add("wedged", str(error))

    def audit(self, faults):
        # This takes the lock, which undoes what a dead writer had left unfinished.
        self._check_for_stuck_keys(faults)
        found = [index for index, key in enumerate(KEYS) if key in self.cache]
        for index in found:
            self._check(index, self.cache.get(KEYS[index]), self._oldest[index], faults)
        if len(self.cache) != len(found):
            faults.add("miscounted", f"the cache has keys {found}, but {self.cache.stats()}")
        self._check_capacity(faults)
        self.cache.clear()
        stats = self.cache.stats()
        if stats.entries or stats.bytes or stats.held.storages:
            faults.add("leaked", f"the cache is not empty after clear: {stats}")


SCENES = {
    "cache": partial(CacheScene, "keep", killable_readers=False),
    "cache-deaths": partial(CacheScene, "lru", killable_readers=True),
}
