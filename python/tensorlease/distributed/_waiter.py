# SPDX-License-Identifier: Apache-2.0
"""Waits for a link's Gloo operations, on a thread that can be left behind.

Gloo's own timeout would count the time in which the job was suspended, and cannot be taken back:
when it passes, Gloo closes the connection. Without it, an operation that is half done when the
connection ends is waited for for ever, and nothing can end that wait.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

from tensorlease import _timeouts

_FOREVER = timedelta(days=10_000)
_SECONDS_TO_END = 0.5


def _wait_for_each(works: SimpleQueue[Any], outcomes: SimpleQueue[Exception | None]) -> None:
    while (work := works.get()) is not None:
        try:
            work.wait(_FOREVER)
        except Exception as error:
            outcomes.put(error.with_traceback(None))
        else:
            outcomes.put(None)


class Waiter:
    """Only the link's own thread uses it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._has_expired = False
        self._works: SimpleQueue[Any] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_wait_for_each,
            args=(self._works, self._outcomes),
            name="tensorlease-waiter",
            daemon=True,
        )

    def wait(self, work: Any, hang_up: Callable[[], None]) -> None:
        """Raises what the operation does or, after calling `hang_up`, `TimeoutError`."""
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
            # The error leaves this frame, or else its traceback would keep it.
            if errors[0] is not None:
                raise errors.pop()  # type: ignore[misc]
            return
        self._has_expired = True
        hang_up()
        raise TimeoutError

    def close(self) -> None:
        self._works.put(None)
        if self._thread.ident is not None:
            self._thread.join(_SECONDS_TO_END if self._has_expired else None)
