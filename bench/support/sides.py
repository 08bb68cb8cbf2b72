# SPDX-License-Identifier: Apache-2.0
"""Runs each side of a comparison in processes of its own, joined by a link."""

import contextlib
import signal
import time

from processes import TIMEOUT, answer_from, end_with_parent, fork
from turns import interleave


def _serve(requests, body):
    """Runs `body(count)` for each request, and reports when the call began and ended."""
    while (count := requests.recv()) is not None:
        began = time.monotonic()
        body(count)
        requests.send((began, time.monotonic()))


def _lead(make_link, bodies, requests):
    # The coordinator stops the sides, so that each can clean up.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    link = make_link()

    def work(index):
        end_with_parent()
        end = link.open(index)
        _serve(requests[index], lambda count: bodies[index](end, count))

    followers = [fork.Process(target=work, args=(n,), daemon=True) for n in range(1, len(bodies))]
    for follower in followers:
        follower.start()
    work(0)
    for follower in followers:
        follower.join(TIMEOUT)


class Side:
    """A side has a process for each body. They run `body(end, count)` at the same time.

    The link is made before the processes fork, and `link.open(index)` gives each its `end`.
    """

    def __init__(self, make_link, *bodies):
        self._requests, theirs = zip(*(fork.Pipe() for _ in bodies), strict=True)
        self._leader = fork.Process(target=_lead, args=(make_link, bodies, theirs))
        self._leader.start()
        for end in theirs:
            end.close()

    def time(self, count):
        """Returns the seconds per repetition, from the first body's start until all have ended."""
        for requests in reversed(self._requests):
            requests.send(count)
        spans = [answer_from(requests) for requests in self._requests]
        return (max(ended for _, ended in spans) - spans[0][0]) / count

    def close(self):
        for requests in self._requests:
            with contextlib.suppress(OSError):
                requests.send(None)
        self._leader.join(5)
        self._leader.terminate()
        self._leader.join()


def compare(sides, least, **options):
    """Interleaves the sides. `sides` maps each side's name to the arguments of its `Side`."""
    with contextlib.ExitStack() as stack:
        timers = {
            name: stack.enter_context(contextlib.closing(Side(*side))).time
            for name, side in sides.items()
        }
        return interleave(timers, least, **options)
