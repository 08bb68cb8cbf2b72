# SPDX-License-Identifier: Apache-2.0
"""A file descriptor that is readable while a native queue, which has no descriptor, has a message.

Each queue has a bell, which is a second native queue with room for one message. A watcher's thread
fills the bell, and waits for room in it. A sender that finds the bell full empties it, and so wakes
that thread. The thread takes no message, so it keeps none from another process.
"""

import contextlib
import os
import threading
import weakref
from queue import Empty, Full
from typing import Any

from tensorlease import _threads
from tensorlease._native import Queue, _call
from tensorlease._signals import signal_safe

# The bell wakes only one of the processes that watch a queue. The others look this often.
_POLL_SECONDS = 0.05
# A stopped watcher delays a sender's exit by at most this long.
_SECONDS_TO_ANSWER = 1.0


def _marker_name(channel: Queue) -> str:
    """Returns the name of an unused queue, which exists while some process watches `channel`."""
    return f"{channel.name}-watched"


class Watcher:
    """Keeps an eventfd readable while `channel` has a message and no thread is taking one."""

    def __init__(self, channel: Queue, bell: Queue) -> None:
        self._channel, self._bell = channel, bell
        self._marker = channel.domain.queue(_marker_name(channel), capacity=1, temporary=True)
        self._lock = threading.RLock()
        self._takers: set[object] = set()
        self._may_be_readable = False
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._eventfd).atexit = False
        _threads.start(threading.Thread(target=_run, args=(weakref.ref(self), bell), daemon=True))

    def fileno(self) -> int:
        """Brings the descriptor up to date, since another process may have taken the message."""
        with signal_safe(self._lock):
            if not self._takers and not self._channel.empty():
                self._may_be_readable = True
                os.eventfd_write(self._eventfd, 1)
            elif self._may_be_readable:
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(self._eventfd)
                self._may_be_readable = False
        return self._eventfd

    def take(self, block: bool, timeout: float | None) -> Any:
        """Resets the descriptor and takes a message, after which no signal handler may run."""
        taker = object()
        try:
            self._takers.add(taker)
            self.fileno()
            return _call[Queue._get, self._channel, block, timeout]
        finally:
            _call[self._takers.discard, taker]
            if _call[self._channel.qsize] and _call[self._bell.qsize]:
                try:  # noqa: SIM105
                    _call[Queue._get, self._bell, False, None]
                except Empty:
                    pass


def _run(owner: "weakref.ref[Watcher]", bell: Queue) -> None:
    """The thread refers to its watcher only weakly, so that it ends when the watcher is dropped."""
    while (watcher := owner()) is not None:
        watcher.fileno()
        del watcher
        with contextlib.suppress(Full):
            bell.put(None, timeout=_POLL_SECONDS)


def wait_until_noticed(channel: Queue, bell: Queue) -> None:
    """Returns once a watcher, if there is one, has seen the messages that are in the queue.

    A process that waits for both a queue and its sender must not learn of the sender's exit first.
    `ProcessPoolExecutor` would take that for a crash.
    """
    if channel.empty() or not channel.domain._may_have_queue(_marker_name(channel)):
        return
    # The watcher looks at the queue between refilling the bell once and refilling it again.
    with contextlib.suppress(Empty):
        for _ in range(3):
            if channel.domain.find_queue(_marker_name(channel)) is not None:
                bell.get(timeout=_SECONDS_TO_ANSWER)
