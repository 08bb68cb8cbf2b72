# SPDX-License-Identifier: Apache-2.0
"""Defines an actor: one role in a scene, and how the process in that role handles signals."""

import ctypes
import faulthandler
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings

from storm.ledger import shared_words

EXIT_SIGNAL = signal.SIGUSR2
STACK_SIGNAL = signal.SIGQUIT
RAISING_SIGNALS = signal.SIGUSR1, signal.SIGINT
WORKERS = 2
_SET_PARENT_DEATH_SIGNAL = 1


class Interrupted(Exception):  # noqa: N818
    pass


INTERRUPTIONS = Interrupted, KeyboardInterrupt


def end_with_parent():
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


class Actor:
    """An actor runs `body(actor)` in a process, which the supervisor replaces if it kills it.

    The body loops while `should_run` is true, and calls `advance` for each unit of work. A signal
    handler raises only while `armed` is set, which the body does around the calls under test.
    Python runs no handler between a call's return and a store, so the body knows each call's
    outcome.
    """

    _SHOULD_RUN, _PROGRESS, _RAISED, _DEATHS, _WORKER_DEATHS, _READY, _LIVE_PID = range(7)

    def __init__(self, name, body, *, killable=True, interruptible=True, killable_workers=False):
        self.name, self._body = name, body
        self.killable, self.interruptible, self.killable_workers = (
            killable,
            interruptible,
            killable_workers,
        )
        self._words = shared_words(7)
        self._words[self._SHOULD_RUN] = True
        self.workers = shared_words(WORKERS)
        self.armed = False
        self.pid = None
        self.on_daemon_thread = False

    should_run = property(lambda self: self._words[self._SHOULD_RUN])
    is_ready = property(lambda self: self._words[self._READY] == self.pid)
    live_pid = property(lambda self: self._words[self._LIVE_PID])
    progress = property(lambda self: self._words[self._PROGRESS])
    raised = property(lambda self: self._words[self._RAISED])
    deaths = property(lambda self: self._words[self._DEATHS])
    worker_deaths = property(lambda self: self._words[self._WORKER_DEATHS])

    def advance(self):
        self._words[self._PROGRESS] += 1

    def ask_to_stop(self):
        self._words[self._SHOULD_RUN] = False

    def note_start(self, pid):
        self.pid = self._words[self._LIVE_PID] = pid

    def count_death(self, of_worker=False):
        """Counts a death. An actor's own is counted beforehand, so `live_pid` is never stale."""
        self._words[self._WORKER_DEATHS if of_worker else self._DEATHS] += 1
        if not of_worker:
            self._words[self._LIVE_PID] = 0

    def retry(self, function):
        """Calls `function` with handlers armed, until one call is not interrupted."""
        while True:
            try:
                self.armed = True
                return function()
            except INTERRUPTIONS:
                pass
            finally:
                self.armed = False

    def exhaust(self, iterator):
        """Yields the items of `iterator`, with handlers armed while it fetches each item."""
        end = object()

        def take():
            for item in iterator:
                return item
            return end

        while (item := self.retry(take)) is not end:
            yield item

    def run(self, faults, seed):
        """Runs in the actor's process, whose interpreter exits when this returns."""
        end_with_parent()
        faulthandler.register(STACK_SIGNAL)
        self.faults, self.random = faults, random.Random(seed)
        warnings.filterwarnings("ignore", "DataLoader worker|This DataLoader will create")
        sys.unraisablehook = self._report_unraisable
        for number in RAISING_SIGNALS:
            signal.signal(number, self._interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RAISING_SIGNALS)
        self._words[self._READY] = os.getpid()
        if not self.on_daemon_thread:
            self._run()
            return
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        # `sigtimedwait` would report a signal that never came, if a stop outlasted its timeout.
        while thread.is_alive() and EXIT_SIGNAL not in signal.sigpending():
            time.sleep(0.002)
        self._is_exiting = True

    _is_exiting = False

    def _run(self):
        try:
            self._body(self)
        except BaseException:
            # At exit, multiprocessing ends the workers that a daemon thread is still using.
            if not self._is_exiting:
                self.faults.add("crashed", f"{self.name} raised {traceback.format_exc()}")

    def _interrupt(self, number, _frame):
        if self.armed:
            self.armed = False
            self._words[self._RAISED] += 1
            raise KeyboardInterrupt if number == signal.SIGINT else Interrupted

    @staticmethod
    def _report_unraisable(unraisable):
        # Python discards an exception that a handler raises inside a finalizer.
        if not issubclass(unraisable.exc_type, INTERRUPTIONS):
            sys.__unraisablehook__(unraisable)
