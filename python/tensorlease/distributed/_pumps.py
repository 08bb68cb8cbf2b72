# SPDX-License-Identifier: Apache-2.0
"""The two ends of a link, each of which runs on a thread until the stream is over."""

import contextlib
from collections.abc import Callable
from queue import Full

from tensorlease._errors import ClosedError
from tensorlease._native import Domain, _Raw
from tensorlease.distributed._channels import Channel, Reader, check_may_leave
from tensorlease.distributed._link import Link, LinkError
from tensorlease.distributed._outcome import ENDED, LEFT, Outcome, RelayError
from tensorlease.distributed._words import Word


class Stop:
    """Tells pumps to give up."""

    asked = False
    error: str | None = None

    def ask(self, error: str | None) -> None:
        if not self.asked:
            self.error, self.asked = error, True

    def check(self) -> None:
        if self.error is not None:
            raise RelayError(self.error)


def describe(error: BaseException) -> str:
    if isinstance(error, RelayError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def run(link: Link, pump: Callable[[], Outcome]) -> Outcome:
    """Keeps only the text of an error, as its traceback would hold the message in hand."""
    with contextlib.closing(link):
        try:
            return pump()
        except Exception as error:
            if not isinstance(error, LinkError):
                link.say_last(Word.FAILED, describe(error))
            return Outcome(False, describe(error))


def send(link: Link, reader: Reader, domain: Domain, stop: Stop) -> Outcome:
    answer: Word | _Raw = Word.READY
    while answer is not Word.LEFT:
        stop.check()
        item = next(reader) if answer is Word.READY else Word.IDLE
        if isinstance(item, _Raw):
            _send_message(link, item, domain)
        else:
            link.say(item)
        is_last = item is Word.END
        del item
        answer = link.receive(domain)
        if is_last:
            return ENDED
    return LEFT


def _send_message(link: Link, message: _Raw, domain: Domain) -> None:
    check_may_leave(message)
    link.send(*message.split(domain))


def receive(link: Link, channel: Channel, beat: float, stop: Stop) -> Outcome:
    """Leaves the end of the stream to the caller, who may have other links."""
    held: Word | _Raw = Word.IDLE
    while True:
        if held is Word.IDLE:
            held = link.receive(channel.domain)
        else:
            link.receive(channel.domain)
        if held is Word.END:
            link.say_last(Word.READY)
            return ENDED
        stop.check()
        try:
            channel.deliver(held, 0 if stop.asked else beat)
            held = Word.IDLE
        except Full:
            pass
        except ClosedError:
            stop.ask(None)
        if stop.asked:
            stop.check()
            link.say_last(Word.LEFT)
            return LEFT
        link.say(Word.READY if held is Word.IDLE else Word.BUSY)
