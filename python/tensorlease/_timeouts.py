# SPDX-License-Identifier: Apache-2.0
"""Timeouts that count only the time in which this process ran.

A job that was suspended as a whole must blame none of its processes when it resumes. No clock tells
of a suspension, so a wait is cut into short slices, and a slice that ends far too late had one.
"""

import math
import time
from collections.abc import Iterator

_LONGEST_SLICE = 0.05
_SHORTEST_SUSPENSION = 0.1


def slices(timeout: float | None) -> Iterator[float]:
    """Yields the most seconds to wait for next, at least once, until `timeout` is used up.

    Without a timeout there is one endless slice.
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
