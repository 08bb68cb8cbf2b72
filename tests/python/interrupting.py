# SPDX-License-Identifier: Apache-2.0
"""Raises an exception from a real signal handler, at a chosen moment of a call.

A moment is a point at which the interpreter runs pending signal handlers.
"""

import _thread
import collections
import itertools
import os
import signal
import sys
from functools import partial

_SIGNAL = signal.SIGUSR1
_trip = partial(_thread.interrupt_main, _SIGNAL)


class Interrupted(Exception):  # noqa: N818
    pass


class _Countdown:
    """Counts moments. The handler leaves its signal pending again, so it runs at every moment."""

    def __init__(self):
        self.left, self.error = 0, Interrupted

    def handle(self, *_):
        if self.left == 1:
            self.left = 0
            raise self.error
        if self.left > 1:
            # The subscript makes the signal pending. Python runs handlers after a call, but not
            # after a subscript.
            pending = collections.defaultdict(_trip)
            self.left -= 1
            pending[0]


_countdown = _Countdown()


def _report_unraisable(unraisable):
    # Python discards an exception that a handler raises inside a finalizer.
    if unraisable.exc_type is not _countdown.error:
        sys.__unraisablehook__(unraisable)


def interrupt(moment, function, error=Interrupted):
    """Calls `function`, and raises `error` at the given moment of the call. The first moment is 1.

    Returns a list with the result, which is empty if the call was interrupted, and whether the
    moment came. This function leaves a signal handler installed, so call it in a child process.
    """
    signal.signal(_SIGNAL, _countdown.handle)
    sys.unraisablehook = _report_unraisable
    pending = collections.defaultdict(_trip)
    results = []
    try:
        _countdown.error, _countdown.left = error, moment
        pending[0]
        results += [function()]
    except error:
        pass
    finally:
        has_come, _countdown.left = _countdown.left == 0, 0
    return results, has_come


def _stop_counting():
    _countdown.left = 0


os.register_at_fork(after_in_child=_stop_counting)


class Sweep:
    """Interrupts a scenario's call at each of its moments in turn, one in each round.

    for sweep in Sweep():
        result = sweep.retry(function)
    """

    def __init__(self, error=Interrupted, step=1):
        self._error, self._step = error, step
        self.interruptions = 0

    def __iter__(self):
        # A call's number of moments varies with its waits, so the sweep ends only after three
        # rounds in a row in which the chosen moment did not come.
        quiet_rounds = 0
        for self._moment in itertools.count(1, self._step):  # noqa: B020
            self._has_come = False
            yield self
            quiet_rounds = 0 if self._has_come else quiet_rounds + 1
            if quiet_rounds == 3:
                break
        assert self.interruptions > 0

    def attempt(self, function):
        """Calls `function`, and returns a list with its result, or [] if it was interrupted."""
        results, has_come = interrupt(self._moment, function, self._error)
        self._has_come |= has_come
        self.interruptions += not results
        return results

    def retry(self, function):
        return (self.attempt(function) or [function()])[0]

    def exhaust(self, iterator):
        """Returns the items of `iterator`, with each step of the loop interrupted once."""
        items = []
        while taken := self.retry(one_step(iterator)):
            items += taken
        return items


def one_step(iterator):
    """Returns a function that takes one step of a `for` loop, and returns `[item]` or `[]`."""

    def step():
        for item in iterator:
            return [item]
        return []

    return step
