# SPDX-License-Identifier: Apache-2.0
"""Makes blocking calls under the relay's timeout, on a thread that can be abandoned."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from tensorlease import _timeouts

_SECONDS_TO_END = 0.5


class Waiter:
    """Only the connection's own thread may use a waiter."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._has_expired = False
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tensorlease-waiter", daemon=True)

    def _run(self) -> None:
        while (call := self._calls.get()) is not None:
            outcome = None
            try:
                call()
            except Exception as error:
                outcome = error.with_traceback(None)
            # The call may hold a segment of a message.
            del call
            self._outcomes.put(outcome)
            del outcome

    def wait(self, call: Callable[[], object], give_up: Callable[[], None]) -> None:
        """Raises the call's error. At the timeout, calls `give_up` and raises `TimeoutError`."""
        if self._has_expired:
            raise TimeoutError
        if self._thread.ident is None:
            self._thread.start()
        self._calls.put(call)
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
        give_up()
        raise TimeoutError

    def close(self, last_call: Callable[[], object] | None = None) -> None:
        """If a call was abandoned, the thread makes `last_call` should that call ever return."""
        if self._has_expired and last_call is not None:
            self._calls.put(last_call)
        self._calls.put(None)
        if self._thread.ident is not None:
            self._thread.join(_SECONDS_TO_END if self._has_expired else None)
