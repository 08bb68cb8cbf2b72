# SPDX-License-Identifier: Apache-2.0
"""Defines the scenes of native queues and of the multiprocessing drop-in's queues."""

import math
import time
from functools import partial
from queue import Empty, Full

import tensorlease
import tensorlease.multiprocessing as mp
from storm import messages
from storm.actor import INTERRUPTIONS, Actor
from storm.ledger import Stream

_WAIT = 0.2
_BACKLOG = 16


class QueueScene:
    """This scene has two senders and two receivers.

    Each death of a receiver may lose one message, so only a scene in which no receiver dies can
    show that nothing else loses messages.
    """

    def __init__(self, make_queue, killable_receivers):
        self._queue = make_queue()
        self._streams = [Stream(receivers=2) for _ in range(2)]
        self._receivers = [
            Actor(f"receiver {number}", partial(self._receive, number), killable=killable_receivers)
            for number in range(2)
        ]
        senders = [Actor(f"sender {number}", partial(self._send, number)) for number in range(2)]
        self.actors = senders + self._receivers

    def _send(self, source, actor):
        while actor.should_run:
            self._put(source, actor)

    def _put(self, source, actor):
        stream = self._streams[source]
        serial = stream.take_serial()
        message = messages.make(source, serial)
        while self._queue.qsize() > _BACKLOG and actor.should_run:
            time.sleep(0.001)
        try:
            actor.armed = True
            self._queue.put(message, timeout=_WAIT)
            actor.armed = False
        except (Full, *INTERRUPTIONS):
            actor.armed = False
            stream.outcomes[serial] = Stream.REFUSED
        else:
            stream.outcomes[serial] = Stream.SENT
            actor.advance()

    def _receive(self, number, actor):
        while True:
            is_last = not actor.should_run
            try:
                message = actor.retry(lambda: self._queue.get(timeout=_WAIT))
            except Empty:
                if is_last and self._queue.empty():
                    return
                continue
            source, serial = messages.check(message, actor.faults)
            self._streams[source].receipts[number][serial] += 1
            self._finish_task(actor)
            actor.advance()

    def _finish_task(self, actor):
        pass

    def audit(self, faults):
        missing = [serial for stream in self._streams for serial in stream.missing()]
        deaths = sum(receiver.deaths for receiver in self._receivers)
        for serial in missing[deaths:]:
            faults.add("lost", f"message {serial}, one of {len(missing)} with {deaths} deaths")
        for stream in self._streams:
            for serial in stream.surplus():
                faults.add("repeated", f"message {serial} came twice, or although its put raised")


class JoinableScene(QueueScene):
    """The senders also call `join`, after which all their messages must have been received."""

    def __init__(self):
        super().__init__(partial(mp.JoinableQueue, 4), killable_receivers=False)

    def _send(self, source, actor):
        while actor.should_run:
            for _ in range(actor.random.randrange(1, 12)):
                self._put(source, actor)
            actor.retry(self._queue.join)
            if missing := self._streams[source].missing():
                actor.faults.add("lost", f"join returned before messages {missing} were received")
                return

    def _finish_task(self, actor):
        actor.retry(self._queue.task_done)


def _native(capacity):
    return tensorlease.Domain().queue("storm", capacity=capacity, temporary=True)


SCENES = {
    "queue": partial(QueueScene, partial(_native, 4), killable_receivers=False),
    "queue-deaths": partial(QueueScene, partial(_native, math.inf), killable_receivers=True),
    "mp-queue": partial(QueueScene, mp.Queue, killable_receivers=False),
    "mp-queue-deaths": partial(QueueScene, partial(mp.Queue, 4), killable_receivers=True),
    "joinable-queue": JoinableScene,
}
