# SPDX-License-Identifier: Apache-2.0
"""Counts the faults that `tensorlease stress` finds while it kills the users of a cache."""

import json
import subprocess
from pathlib import Path

from processes import end_with_parent
from rows import row

COMMAND = Path(__file__).parents[2] / "build/release/bin/tensorlease"
KILLS = 10_000
TIMEOUT = 600

FAULTS = {
    "wrong or outdated values": ("corrupt", "disordered"),
    "stuck keys": ("wedged",),
    "leaked bytes": ("leaked_bytes",),
    "other faults": ("lost", "duplicated", "miscounted", "errors"),
}
"""Each kind of fault has these fields in the command's report."""
MOMENTS = ("filling", "reading", "evicting")


def stress() -> dict:
    """Returns the report, also of a run that found faults."""
    command = [COMMAND, "stress", "--cache-only", f"--kills={KILLS}", "--seed=1", "--json"]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, timeout=TIMEOUT, preexec_fn=end_with_parent
    )
    if not result.stdout:
        raise RuntimeError(f"tensorlease stress gave no report, and status {result.returncode}")
    return json.loads(result.stdout)


def faults_in_kills() -> dict:
    report = stress()
    faults = {name: sum(report[field] for field in fields) for name, fields in FAULTS.items()}
    moments = {f"kills while {moment}": report[f"kills_while_{moment}"] for moment in MOMENTS}
    kills, total = report["kills_in_caches"], sum(faults.values())
    if total == 0 and not (report["passed"] and kills >= KILLS and all(moments.values())):
        raise AssertionError(f"the run counted no fault, but failed or was incomplete: {report}")
    references = [*faults.items(), *moments.items()]
    return row(total, kills, "kills inside a call", "counted", 0, references=references)


CASES = {"kills": faults_in_kills}
