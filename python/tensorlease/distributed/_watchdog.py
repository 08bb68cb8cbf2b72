# SPDX-License-Identifier: Apache-2.0
"""Times a link's waits.

Gloo's own timeout would count the time in which the job was suspended, and cannot be taken back:
when it passes, Gloo closes the connection.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from tensorlease import _threads, _timeouts

_FOREVER = timedelta(days=10_000)


class Watchdog:
    def __init__(self, timeout: float, hang_up: Callable[[], None]) -> None:
        """`hang_up` makes a wait that is in progress raise. It is called on another thread."""
        self._timeout = timeout
        self.has_expired = False
        self._waits_begun = self._waits_ended = 0
        self._closed = _threads.Latch()
        self._thread = threading.Thread(
            target=self._watch, args=(hang_up,), name="tensorlease-watchdog", daemon=True
        )

    def wait(self, work: Any) -> None:
        """Waits for a Gloo operation. Only the link's own thread calls this."""
        if self._waits_begun == 0:
            self._thread.start()
        self._waits_begun += 1
        try:
            work.wait(_FOREVER)
        finally:
            self._waits_ended += 1

    def close(self) -> None:
        self._closed.set()
        if self._waits_begun:
            self._thread.join()

    def _watch(self, hang_up: Callable[[], None]) -> None:
        while True:
            begun = self._waits_begun
            for seconds in _timeouts.slices(self._timeout):
                if self._closed.wait(seconds):
                    return
                if self._waits_ended >= begun:
                    break
            else:
                self.has_expired = True
                hang_up()
                return
