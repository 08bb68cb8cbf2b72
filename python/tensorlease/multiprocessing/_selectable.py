# SPDX-License-Identifier: Apache-2.0
"""A descriptor for a native queue, which has none."""

import collections
import os
import threading
import weakref
from queue import Empty
from typing import Any

from tensorlease._native import Queue, _call


class Selectable:
    """The reading end that `multiprocessing.connection.wait` expects.

    While it exists, a thread takes everything that arrives on the queue.
    """

    def __init__(self, channel: Queue) -> None:
        self._count = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        self._arrivals: collections.deque[tuple[object, Exception | None]] = collections.deque()
        weakref.finalize(self, os.close, self._count).atexit = False
        threading.Thread(target=self._pump, args=(weakref.ref(self), channel), daemon=True).start()

    @staticmethod
    def _pump(owner: "weakref.ref[Selectable]", channel: Queue) -> None:
        while owner() is not None:
            try:
                Selectable._deliver(owner(), channel.get(timeout=0.2), None)
            except Empty:
                continue
            except Exception as error:
                Selectable._deliver(owner(), None, error)

    @staticmethod
    def _deliver(owner: "Selectable | None", obj: object, error: Exception | None) -> None:
        if owner is not None:
            owner._arrivals.append((obj, error))
            os.eventfd_write(owner._count, 1)

    def fileno(self) -> int:
        return self._count

    def recv(self) -> Any:
        _call[os.eventfd_read, self._count]
        obj, error = _call[self._arrivals.popleft]
        if error is not None:
            raise error
        return obj
