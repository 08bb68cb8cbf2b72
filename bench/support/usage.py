# SPDX-License-Identifier: Apache-2.0
"""Measures the CPU time and the memory that a process and its descendants use."""

import re
import time
from pathlib import Path

import psutil
from processes import TIMEOUT


def process_tree():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_seconds_of(pid):
    """Reads the clock that `clock_getcpuclockid` gives, as /proc counts in ticks of 10 ms."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError as error:
        raise ProcessLookupError(f"process {pid} ended while its time was measured") from error


def cpu_seconds(processes):
    """Returns the user and system time of these processes."""
    return sum(_cpu_seconds_of(process.pid) for process in processes)


def cpu_at_rest(processes, interval=0.1):
    """Waits until the processes use under a twentieth of a core, and returns their CPU time."""
    deadline, used = time.monotonic() + TIMEOUT, cpu_seconds(processes)
    while time.monotonic() < deadline:
        time.sleep(interval)
        before, used = used, cpu_seconds(processes)
        if used - before < interval / 20:
            return used
    raise TimeoutError(f"the processes were still busy after {TIMEOUT} s")


def memory(processes, field="Pss"):
    """Returns the sum of the processes' `field`, in bytes. A process that has ended counts as 0."""
    living = (process for process in processes if process.status() != psutil.STATUS_ZOMBIE)
    texts = (Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in living)
    return sum(int(re.search(rf"^{field}: +(\d+)", text, re.M)[1]) * 1024 for text in texts)
