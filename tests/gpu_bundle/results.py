# SPDX-License-Identifier: Apache-2.0
"""Keeps one archive of a run's summary and logs up to date, so that a killed run leaves it too."""

import collections
import contextlib
import io
import re
import tarfile
import time

from steps import FAILED, PASSED, SKIPPED, UNFINISHED

LOG_BYTES = 256 << 10
TAIL_LINES, TAIL_COLUMNS = 60, 200
# Terminals and job runners often keep only the end of the output.
PRINTED_TAILS, PRINTED_FAILURES = 3, 20


def _line(step):
    note = f": {step.note}" if step.note else ""
    return f"{step.outcome:10} {step.seconds:4.0f} s  {step.name}{note}"


def _tail(step):
    lines = step.output().rstrip().splitlines()[-TAIL_LINES:]
    return "\n".join([f"--- {step.name}", *(line[:TAIL_COLUMNS] for line in lines)])


def _shortened(content):
    if len(content) <= LOG_BYTES:
        return content
    return content[: LOG_BYTES // 2] + b"\n[...]\n" + content[-LOG_BYTES // 2 :]


def _print(text):
    # The results must still be written once the reader has gone.
    with contextlib.suppress(OSError):
        print(text, flush=True)


class Results:
    def __init__(self, archive, scratch, must_finish):
        self._archive, self._logs, self._must_finish = archive, scratch / "logs", must_finish
        self._logs.mkdir()
        self._started = time.monotonic()
        self._description, self._log_count = "", 0
        self.steps = []
        self.stopped_by = "the run had not ended when this was written"
        archive.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    def describe(self, description):
        self._description = description
        _print(description)

    def new_log(self, step):
        self._log_count += 1
        name = re.sub(r"[^\w.-]+", "_", step.name)[:120]
        log = self._logs / f"{self._log_count:03}-{name}.txt"
        log.touch()
        return log

    def record(self, step):
        self._save()
        _print(_line(step))

    def passed(self):
        outcomes = {step.outcome for step in self.steps}
        if self.stopped_by or FAILED in outcomes:
            return False
        return UNFINISHED not in outcomes or (PASSED in outcomes and not self._must_finish)

    def conclude(self):
        self._save()
        _print(f"\n{self._summary(whole=False)}The results are in {self._archive}")

    def _verdict(self):
        counts = collections.Counter(step.outcome for step in self.steps)
        word = "FAILED" if not self.passed() else "PASSED"
        if self.passed() and counts[UNFINISHED]:
            word = "PASSED AS FAR AS IT RAN"
        return (
            f"{word}: {counts[PASSED]} passed, {counts[SKIPPED]} skipped, {counts[FAILED]} failed, "
            f"{counts[UNFINISHED]} unfinished, in {time.monotonic() - self._started:.0f} s"
            + (f"\n{self.stopped_by}" if self.stopped_by else "")
        )

    def _summary(self, whole):
        """The archive's summary starts with the verdict, and the printed one ends with it."""
        failed = [step for step in self.steps if step.outcome == FAILED]
        named = failed if whole else failed[:PRINTED_FAILURES]
        head = [self._description, "\n".join(map(_line, named)), self._verdict()]
        shown = [
            f"--- {step.name}\n{step.output().strip()}"
            for step in self.steps
            if step.shown and step.log and step.outcome != FAILED
        ]
        if whole:
            parts = [*head[::-1], *map(_tail, failed), *shown, "\n".join(map(_line, self.steps))]
        else:
            parts = [*shown[::-1], *map(_tail, failed[:PRINTED_TAILS]), *head]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _save(self):
        files = {"summary.txt": self._summary(whole=True).encode()}
        for log in sorted(self._logs.iterdir()):
            files[f"logs/{log.name}"] = _shortened(log.read_bytes())
        partial = self._archive.with_name(f"{self._archive.name}.partial")
        with tarfile.open(partial, "w:gz", compresslevel=1) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(f"gpu-results/{name}")
                member.size, member.mtime = len(content), int(time.time())
                archive.addfile(member, io.BytesIO(content))
        partial.replace(self._archive)
