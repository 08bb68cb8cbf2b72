# SPDX-License-Identifier: Apache-2.0
"""Starts a scene's actors, signals them, and checks that they make progress and exit cleanly."""

import collections
import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from storm.actor import EXIT_SIGNAL, RAISING_SIGNALS, STACK_SIGNAL

# These weights say how often the supervisor takes each action, where the actor allows it.
_ACTIONS = {"interrupt": 60, "stop": 16, "suspend": 2, "kill": 10, "kill worker": 15, "exit": 30}
_DAEMON_SHARE = 0.25
_SIGNALS_BETWEEN_CHECKS = 25
_LONGEST_PAUSE = 0.008


class BecomeActor(BaseException):
    """Unwinds a forked child to the top of its stack, from where its interpreter can exit."""

    def __init__(self, run_actor):
        self.run_actor = run_actor


class WedgedError(Exception):
    pass


class Supervisor:
    def __init__(self, actors, faults, random, patience):
        self._actors, self._faults, self._random, self._patience = actors, faults, random, patience
        self.actions = collections.Counter()

    def run(self, signals):
        supervisor = os.getpid()
        try:
            for actor in self._actors:
                self._start(actor)
            while self.actions.total() < signals:
                self._check_progress()
                goal = min(signals, self.actions.total() + _SIGNALS_BETWEEN_CHECKS)
                while self.actions.total() < goal:
                    self._pause()
                    self._act_on(self._random.choice(self._actors))
            self._check_progress()
            # Senders come first among the actors, so that the receivers can drain the queue.
            for actor in self._actors:
                actor.ask_to_stop()
                self._expect_exit(actor, 0)
        except WedgedError as error:
            self._faults.add("wedged", str(error))
            self._show_stacks()
        finally:
            for actor in self._actors:
                if actor.pid is not None and os.getpid() == supervisor:
                    self._reap(actor)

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
        actor.on_daemon_thread = actor.killable and self._random.random() < _DAEMON_SHARE
        seed = self._random.getrandbits(32)
        sys.stdout.flush()
        # A signal must not reach the child before its handlers are in place.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [EXIT_SIGNAL, *RAISING_SIGNALS])
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            raise BecomeActor(lambda: actor.run(self._faults, seed))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.setpgid(pid, pid)
        actor.note_start(pid)

    def _pause(self):
        time.sleep(self._random.uniform(0, _LONGEST_PAUSE))

    def _act_on(self, actor):
        allowed = {
            "interrupt": actor.interruptible and not actor.on_daemon_thread,
            "kill": actor.killable,
            "kill worker": actor.killable_workers,
            "exit": actor.on_daemon_thread,
        }
        weights = [weight * allowed.get(action, True) for action, weight in _ACTIONS.items()]
        (action,) = self._random.choices(list(_ACTIONS), weights)
        worker = self._random.choice(actor.workers)
        # Most actions on an actor that is still starting are skipped.
        if not actor.is_ready and self._random.random() < 0.9:
            return
        if action == "interrupt":
            os.kill(actor.pid, self._random.choice(RAISING_SIGNALS))
        elif action == "stop":
            victim = self._random.choice([actor.pid, worker or actor.pid])
            if not _signal_in_group(actor, victim, signal.SIGSTOP):
                return
            self._pause()
            _signal_in_group(actor, victim, signal.SIGCONT)
        elif action == "suspend":
            for number in signal.SIGSTOP, signal.SIGCONT:
                for other in self._actors:
                    os.killpg(other.pid, number)
                self._pause()
        elif action == "kill worker":
            if not _signal_in_group(actor, worker, signal.SIGKILL):
                return
            actor.count_death(of_worker=True)
        else:
            actor.count_death()
            os.kill(actor.pid, signal.SIGKILL if action == "kill" else EXIT_SIGNAL)
            self._expect_exit(actor, -signal.SIGKILL if action == "kill" else 0)
            self._start(actor)
        self.actions[action] += 1

    def _has_ended(self, actor):
        """Checks for an exit without reaping, so that the actor's pid still names its group."""
        return os.waitid(os.P_PID, actor.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _expect_exit(self, actor, expected):
        self._wait(lambda: self._has_ended(actor), f"{actor.name} did not exit")
        if (status := self._reap(actor)) != expected:
            self._faults.add("crashed", f"{actor.name} ended with status {status}")

    def _reap(self, actor):
        os.killpg(actor.pid, signal.SIGKILL)
        status = os.waitpid(actor.pid, 0)[1]
        actor.pid = None
        return os.waitstatus_to_exitcode(status)

    def _check_progress(self):
        before = [actor.progress for actor in self._actors]
        for actor, progress in zip(self._actors, before, strict=True):

            def has_advanced(actor=actor, progress=progress):
                for ended in filter(self._has_ended, self._actors):
                    self._faults.add("crashed", f"{ended.name} ended with {self._reap(ended)}")
                    self._start(ended)
                return actor.progress > progress

            self._wait(has_advanced, f"{actor.name} got nothing done")

    def _wait(self, condition, failure):
        deadline = time.monotonic() + self._patience
        while not condition():
            if time.monotonic() > deadline:
                raise WedgedError(f"{failure} within {self._patience:g} s")
            # A child can stay stopped if its fork spanned its group's SIGSTOP and SIGCONT.
            for actor in self._actors:
                if actor.pid is not None:
                    os.killpg(actor.pid, signal.SIGCONT)
            time.sleep(0.002)


def _signal_in_group(actor, pid, number):
    """Signals `pid` and returns True, unless that pid has since left the actor's process group."""
    with contextlib.suppress(ProcessLookupError):
        if pid != 0 and os.getpgid(pid) == actor.pid:
            os.kill(pid, number)
            return True
    return False
