# SPDX-License-Identifier: Apache-2.0
"""Measures the CPU time and the memory that a process and its descendants use."""

import re
from pathlib import Path

import psutil


def process_tree():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds(processes):
    """Returns the processes' user and system time, including that of their reaped children."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def memory(processes, field="Pss"):
    """Returns the sum of the processes' `field`, in bytes. A process that has ended counts as 0."""
    living = (process for process in processes if process.status() != psutil.STATUS_ZOMBIE)
    texts = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in living)
    return sum(int(re.search(rf"^{field}: +(\d+)", text, re.M)[1]) * 1024 for text in texts)
