# SPDX-License-Identifier: Apache-2.0
"""Runs the phases of a plan within the run's time, several steps at once where they allow it."""

import dataclasses
import time

from sessions import Session
from steps import FAILED, PASSED, SKIPPED, UNFINISHED

# The tests give up on a child after 60 s, so its stacks are logged before that.
SUSPICIOUS_SECONDS = 50
MOST_REPEATS = 8


class Schedule:
    def __init__(self, host, results, jobs):
        self._host, self._results, self._jobs = host, results, jobs

    def run(self, phases, start, seconds):
        """What a phase had no time for runs after the last phase. Then failures run again."""
        end = start + seconds
        for phase in phases:
            self._run_phase(phase, start + phase.ends * seconds)
        for phase in phases:
            self._run_phase(phase, end)
        beside_others = [step for phase in phases if not phase.alone for step in phase.steps]
        failed = [step for step in beside_others if step.outcome == FAILED and self._jobs > 1]
        for step in failed[:MOST_REPEATS]:
            self._repeat_alone(step, end)

    def _run_phase(self, phase, end):
        steps = [step for step in phase.steps if step.outcome == UNFINISHED]
        self._run_steps(steps, 1 if phase.alone else self._jobs, end)

    def _repeat_alone(self, step, end):
        """The step has failed either way, but the reader learns whether its neighbours matter."""
        again = dataclasses.replace(step, name=f"{step.name} (alone)", outcome=UNFINISHED, log=None)
        self._run_steps([again], 1, end)
        if again.outcome != UNFINISHED:
            step.note += "; it passed alone" if again.outcome == PASSED else "; it failed alone too"

    def _run_steps(self, waiting, jobs, end):
        running, dumped = {}, set()
        try:
            while (waiting or running) and time.monotonic() < end:
                if waiting and len(running) < jobs:
                    step = waiting.pop(0)
                    if session := self._start(step):
                        running[session] = step
                    continue
                time.sleep(0.02)
                for session, step in list(running.items()):
                    if (status := session.status()) is not None:
                        step.judge(status)
                    elif session.seconds() > step.limit:
                        session.dump_stacks()
                        step.outcome, step.note = FAILED, f"it took over {step.limit:g} s"
                    else:
                        if session.seconds() > SUSPICIOUS_SECONDS and session not in dumped:
                            dumped.add(session)
                            session.dump_stacks()
                        continue
                    self._end(session, running.pop(session))
        finally:
            for session, step in running.items():
                session.dump_stacks()
                step.note = "it was cut short"
                self._end(session, step)

    def _start(self, step):
        host = self._host
        if reason := host.lack_for(step):
            step.outcome, step.note = SKIPPED, reason
        else:
            step.log = self._results.new_log(step)
            try:
                return Session(host.on_driver(step.command), step.log, host.root, host.environment)
            except OSError as error:
                step.outcome, step.note = FAILED, f"it cannot start: {error}"
        self._results.record(step)
        return None

    def _end(self, session, step):
        session.kill()
        step.seconds = session.seconds()
        self._results.record(step)
