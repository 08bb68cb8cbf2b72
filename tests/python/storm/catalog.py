# SPDX-License-Identifier: Apache-2.0
"""Defines the catalog's scene, which has two entries, each with one publisher and one reader."""

from functools import partial

import tensorlease
from storm import messages
from storm.actor import INTERRUPTIONS, Actor
from storm.ledger import shared_words


class CatalogScene:
    def __init__(self):
        self._catalog = tensorlease.Domain().catalog()
        self._serials = shared_words(2)
        self.actors = [
            Actor(f"{role} {source}", partial(body, source, f"entry-{source}"))
            for role, body in (("publisher", self._publish), ("reader", self._read))
            for source in range(2)
        ]

    def _publish(self, source, name, actor):
        while actor.should_run:
            self._serials[source] += 1
            serial, before = self._serials[source], self._catalog.version(name)
            message = messages.make(source, serial)
            try:
                actor.armed = True
                version = self._catalog.publish(name, message)
                actor.armed = False
            except INTERRUPTIONS:
                if self._catalog.version(name) != before:
                    actor.faults.add("repeated", f"{name} changed although its publish raised")
                continue
            found, message = actor.retry(lambda: self._catalog.get(name))
            if (found, messages.check(message, actor.faults)) != (version, (source, serial)):
                actor.faults.add("lost", f"{name} has version {found} just after {version}")
            actor.advance()

    def _read(self, source, name, actor):
        version, serial = 0, -1
        while actor.should_run:
            try:
                found, message = actor.retry(partial(self._catalog.wait, name, version, 0.2))
            except TimeoutError:
                continue
            label = messages.check(message, actor.faults)
            if found <= version or label <= (source, serial):
                actor.faults.add("repeated", f"{name} gave {label} after message {serial}")
            version, serial = found, label[1]
            actor.advance()

    def audit(self, _faults):
        for name in self._catalog.names():
            self._catalog.remove(name)


SCENES = {"catalog": CatalogScene}
