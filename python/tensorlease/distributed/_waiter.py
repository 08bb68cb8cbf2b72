# SPDX-License-Identifier: Apache-2.0
"""Waits for a connection's Gloo operations, on a thread that can be abandoned.

Gloo's own timeout would count the time in which the job was suspended, and Gloo closes the
connection for good when that timeout passes. But without a timeout, the wait for an operation that
is half done when the connection ends never returns, and nothing can interrupt it.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

from tensorlease import _timeouts

_FOREVER = timedelta(days=10_000)
_SECONDS_TO_END = 0.5


class Waiter:
    """Only the connection's own thread may use a waiter."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._has_expired = False
        self._works: SimpleQueue[Any] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tensorlease-waiter", daemon=True)

    def _run(self) -> None:
        while (work := self._works.get()) is not None:
            try:
                work.wait(_FOREVER)
            except Exception as error:
                self._outcomes.put(error.with_traceback(None))
            else:
                self._outcomes.put(None)

    def wait(self, work: Any, disconnect: Callable[[], None]) -> None:
        """Raises the operation's error. At the timeout, disconnects and raises `TimeoutError`."""
        if self._has_expired:
            raise TimeoutError
        if self._thread.ident is None:
            self._thread.start()
        self._works.put(work)
        for seconds in _timeouts.slices(self._timeout):
            try:
                errors = [self._outcomes.get(timeout=seconds)]
            except Empty:
                continue
            # A variable that still held the error would form a cycle with its traceback.
            if errors[0] is not None:
                raise errors.pop()  # type: ignore[misc]
            return
        self._has_expired = True
        disconnect()
        raise TimeoutError

    def close(self) -> None:
        self._works.put(None)
        if self._thread.ident is not None:
            self._thread.join(_SECONDS_TO_END if self._has_expired else None)
