# SPDX-License-Identifier: Apache-2.0
"""The limit on a pool's queued tasks, which, like a full pipe, keeps `imap` from running ahead."""

import collections
import time

from tensorlease._native import Queue

MAX_TASKS = 1024
_MAX_BYTES = 8 << 20


class Backlog:
    """Knows the sizes of the latest messages of a queue that has one sending thread."""

    def __init__(self) -> None:
        self._running_totals = collections.deque([0], MAX_TASKS)
        self.is_lifted = False
        """Setting this ends every wait, as a pool must when it terminates."""

    def add(self, size: int) -> None:
        self._running_totals.append(self._running_totals[-1] + size)

    def _is_full(self, count: int) -> bool:
        totals = self._running_totals
        unread_bytes = totals[-1] - totals[-min(count + 1, len(totals))]
        return count >= MAX_TASKS or unread_bytes >= _MAX_BYTES

    def wait_for_room(self, channel: Queue) -> None:
        started = None
        while self._is_full(channel.qsize()) and not self.is_lifted:
            started = started or time.monotonic()
            time.sleep(min((time.monotonic() - started) / 32 + 0.0001, 0.01))
