# SPDX-License-Identifier: Apache-2.0
"""Defines the steps and phases that a plan consists of, and judges a step's output."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

PASSED, SKIPPED, FAILED, UNFINISHED = "passed", "skipped", "FAILED", "unfinished"

# GoogleTest and pytest give a reason, and then end without a test that passed.
_SKIP_REASON = re.compile(r"(?:: Skipped\n|^SKIPPED \[\d+\] \S+ )(.*)", re.MULTILINE)
_NOTHING_RAN = re.compile(r"^\[  PASSED  \] 0 tests|^\d+ skipped(?!.* passed)", re.MULTILINE)
_PYTEST_FOUND_NO_TEST = 5


@dataclass
class Step:
    """A step is one command. It passes if it exits with 0 and its output is as expected."""

    name: str
    command: list[str]
    limit: float
    """After this many seconds, the step is killed and has failed."""
    gpus: int = 1
    needs_torch: bool = False
    must_match: list[str] = field(default_factory=list)
    must_not_match: list[str] = field(default_factory=list)
    shown: bool = False
    """Whether the summary has the step's output even if it passes."""

    outcome: str = UNFINISHED
    note: str = ""
    seconds: float = 0
    log: Path | None = None

    def output(self):
        return self.log.read_text(errors="replace") if self.log else ""

    def judge(self, status):
        """Sets the outcome of a step whose process has ended by itself."""
        output = self.output()

        def has(pattern):
            return re.search(pattern, output, re.DOTALL)

        if status in (0, _PYTEST_FOUND_NO_TEST) and _NOTHING_RAN.search(output):
            reason = _SKIP_REASON.search(output)
            self.outcome, self.note = (SKIPPED, reason[1]) if reason else (FAILED, "no test ran")
            return
        faults = [f"exit status {status}"] if status else []
        faults += [f"the output lacks {text!r}" for text in self.must_match if not has(text)]
        faults += [f"the output has {text!r}" for text in self.must_not_match if has(text)]
        self.outcome, self.note = (FAILED, faults[0]) if faults else (PASSED, "")


@dataclass
class Phase:
    steps: list[Step]
    ends: float
    """The phase gives way to the next once this fraction of the run's time has passed."""
    alone: bool = False
    """Whether each step must have the GPU to itself."""
