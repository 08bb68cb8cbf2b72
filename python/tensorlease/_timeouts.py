# SPDX-License-Identifier: Apache-2.0
"""Timeouts that count only the time in which this process ran.

When a job is suspended as a whole and then resumes, none of its processes must time out. No clock
reports a suspension. So a wait is cut into short slices, and a slice that ends far too late is
taken to have contained a suspension.
"""

import math
import time
from collections.abc import Iterator

_LONGEST_SLICE = 0.05
_SHORTEST_SUSPENSION = 0.1


def deadline_after(timeout: float | None) -> float:
    """Returns when a timeout ends by `time.monotonic`, which also counts a suspension."""
    if timeout is None:
        return math.inf
    if math.isnan(timeout):
        raise ValueError("the timeout is not a number")
    return time.monotonic() + timeout


def slices(timeout: float | None) -> Iterator[float]:
    """Yields the length in seconds of each next wait, at least once, until `timeout` is used up.

    If `timeout` is None, there is one endless slice.
    """
    if timeout is None:
        yield math.inf
        return
    left = max(timeout, 0.0)
    longest = min(left / 4, _LONGEST_SLICE)
    start = time.monotonic()
    while True:
        seconds = min(left, longest)
        yield seconds
        now = time.monotonic()
        # A late slice counts for a little, so that the timeout also ends on a starved machine.
        left -= longest / 2 if now - start > seconds + _SHORTEST_SUSPENSION else now - start
        if left <= 0:
            return
        start = now
