# SPDX-License-Identifier: Apache-2.0
"""Starts a scene's actors, strikes them, and sees that they go on and end well."""

import collections
import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from storm.actor import EXIT_SIGNAL, RAISING_SIGNALS, STACK_SIGNAL

# How often each blow is struck, where the actor allows it.
_BLOWS = {"interrupt": 60, "stop": 16, "suspend": 2, "kill": 10, "kill worker": 15, "exit": 30}
_DAEMON_SHARE = 0.25
_SIGNALS_BETWEEN_CHECKS = 25
_LONGEST_PAUSE = 0.008


class BecomeActor(BaseException):
    """Takes a forked child to the top of its stack, from where its interpreter can exit."""

    def __init__(self, live):
        self.live = live


class WedgedError(Exception):
    pass


class Supervisor:
    def __init__(self, actors, faults, random, patience):
        self._actors, self._faults, self._random, self._patience = actors, faults, random, patience
        self.blows = collections.Counter()

    def run(self, signals):
        supervisor = os.getpid()
        try:
            for actor in self._actors:
                self._start(actor)
            while self.blows.total() < signals:
                self._check_progress()
                goal = min(signals, self.blows.total() + _SIGNALS_BETWEEN_CHECKS)
                while self.blows.total() < goal:
                    self._pause()
                    self._strike(self._random.choice(self._actors))
            self._check_progress()
            # Senders come first among the actors, so that the receivers can take all.
            for actor in self._actors:
                actor.dismiss()
                self._reap(actor, 0)
        except WedgedError as error:
            self._faults.add("wedged", str(error))
            self._show_stacks()
        finally:
            for actor in self._actors:
                if actor.pid is not None and os.getpid() == supervisor:
                    self._bury(actor)

    def _show_stacks(self):
        for status in Path("/proc").glob("[0-9]*/status"):
            for actor in self._actors:
                if _signal_in_group(actor, pid := int(status.parent.name), 0):
                    with contextlib.suppress(OSError):
                        state = status.read_text().partition("State:")[2].split()[0]
                        print(f"process {pid} of {actor.name}, in state {state}:", file=sys.stderr)
                    _signal_in_group(actor, pid, STACK_SIGNAL)
                    time.sleep(0.2)

    def _start(self, actor):
        actor.on_daemon_thread = actor.mortal and self._random.random() < _DAEMON_SHARE
        seed = self._random.getrandbits(32)
        sys.stdout.flush()
        # A signal must not reach the child before its handlers are in place.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [EXIT_SIGNAL, *RAISING_SIGNALS])
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            raise BecomeActor(lambda: actor.live(self._faults, seed))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.setpgid(pid, pid)
        actor.pid = pid

    def _pause(self):
        time.sleep(self._random.uniform(0, _LONGEST_PAUSE))

    def _strike(self, actor):
        allowed = {
            "interrupt": actor.interruptible and not actor.on_daemon_thread,
            "kill": actor.mortal,
            "kill worker": actor.mortal_workers,
            "exit": actor.on_daemon_thread,
        }
        weights = [weight * allowed.get(blow, True) for blow, weight in _BLOWS.items()]
        (blow,) = self._random.choices(list(_BLOWS), weights)
        worker = self._random.choice(actor.workers)
        # Only a few blows land on an actor that is still starting.
        if not actor.is_ready and self._random.random() < 0.9:
            return
        if blow == "interrupt":
            os.kill(actor.pid, self._random.choice(RAISING_SIGNALS))
        elif blow == "stop":
            victim = self._random.choice([actor.pid, worker or actor.pid])
            if not _signal_in_group(actor, victim, signal.SIGSTOP):
                return
            self._pause()
            _signal_in_group(actor, victim, signal.SIGCONT)
        elif blow == "suspend":
            for number in signal.SIGSTOP, signal.SIGCONT:
                for other in self._actors:
                    os.killpg(other.pid, number)
                self._pause()
        elif blow == "kill worker":
            if not _signal_in_group(actor, worker, signal.SIGKILL):
                return
            actor.count_death(of_worker=True)
        else:
            actor.count_death()
            os.kill(actor.pid, signal.SIGKILL if blow == "kill" else EXIT_SIGNAL)
            self._reap(actor, -signal.SIGKILL if blow == "kill" else 0)
            self._start(actor)
        self.blows[blow] += 1

    def _has_ended(self, actor):
        """Leaves the process unreaped, so that its id still names its group."""
        return os.waitid(os.P_PID, actor.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _reap(self, actor, expected):
        self._wait(lambda: self._has_ended(actor), f"{actor.name} did not exit")
        if (status := self._bury(actor)) != expected:
            self._faults.add("crashed", f"{actor.name} ended with status {status}")

    def _bury(self, actor):
        os.killpg(actor.pid, signal.SIGKILL)
        status = os.waitpid(actor.pid, 0)[1]
        actor.pid = None
        return os.waitstatus_to_exitcode(status)

    def _check_progress(self):
        before = [actor.progress for actor in self._actors]
        for actor, progress in zip(self._actors, before, strict=True):

            def has_advanced(actor=actor, progress=progress):
                for ended in filter(self._has_ended, self._actors):
                    self._faults.add("crashed", f"{ended.name} ended with {self._bury(ended)}")
                    self._start(ended)
                return actor.progress > progress

            self._wait(has_advanced, f"{actor.name} got nothing done")

    def _wait(self, condition, complaint):
        deadline = time.monotonic() + self._patience
        while not condition():
            if time.monotonic() > deadline:
                raise WedgedError(f"{complaint} within {self._patience:g} s")
            # A child can stay stopped if its fork spanned its group's SIGSTOP and SIGCONT.
            for actor in self._actors:
                if actor.pid is not None:
                    os.killpg(actor.pid, signal.SIGCONT)
            time.sleep(0.002)


def _signal_in_group(actor, pid, number):
    """False if `pid`, which a worker gave some time ago, is no longer in the actor's group."""
    with contextlib.suppress(ProcessLookupError):
        if pid != 0 and os.getpgid(pid) == actor.pid:
            os.kill(pid, number)
            return True
    return False
