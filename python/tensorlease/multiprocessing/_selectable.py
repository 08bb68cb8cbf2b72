# SPDX-License-Identifier: Apache-2.0
"""A reader with a file descriptor for a native queue, which has no descriptor of its own."""

import collections
import os
import threading
import weakref
from queue import Empty
from typing import Any

from tensorlease._native import Queue, _call


class Selectable:
    """The reading end that `multiprocessing.connection.wait` expects.

    While the object exists, a thread takes every message that arrives on the queue. The thread
    refers to the object only weakly, so that it ends when the object is dropped.
    """

    def __init__(self, channel: Queue) -> None:
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        self._received: collections.deque[tuple[object, Exception | None]] = collections.deque()
        weakref.finalize(self, os.close, self._eventfd).atexit = False
        threading.Thread(target=self._run, args=(weakref.ref(self), channel), daemon=True).start()

    @staticmethod
    def _run(owner: "weakref.ref[Selectable]", channel: Queue) -> None:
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
            owner._received.append((obj, error))
            os.eventfd_write(owner._eventfd, 1)

    def fileno(self) -> int:
        return self._eventfd

    def recv(self) -> Any:
        _call[os.eventfd_read, self._eventfd]
        obj, error = _call[self._received.popleft]
        if error is not None:
            raise error
        return obj
