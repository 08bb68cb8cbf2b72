# SPDX-License-Identifier: Apache-2.0
"""`wait`, which sleeps until any of several channels or descriptors is ready."""

import errno
import math
import os
import select
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Queue, Subscription, _Bell, _Watch
from tensorlease._timeouts import deadline_after

_Object = TypeVar("_Object")

_FIRST_PAUSE = 0.0005


class _Process:
    """A process's sentinel is only a hint of its end.

    The pipe closes before the process has an exit code, or at an `exec`. And it stays open for as
    long as any process that inherited it lives.
    """

    def __init__(self, process: Any) -> None:
        self._process, self.sentinel = process, int(process.sentinel)

    def has_ended(self) -> bool:
        try:
            if os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return True
        except ChildProcessError:  # It has been joined, or is not a child of this process.
            if _readable([self.sentinel]):
                return True
        return self._process.exitcode is not None


_Source = _Watch | _Process | int


def wait(objects: Iterable[_Object], timeout: float | None = None) -> list[_Object]:
    """Waits until some of `objects` are ready, and returns those in the order given.

    - A `Queue` or a `Subscription`, of any domain, is ready if it has an object or has ended.
    - A descriptor, or anything with a `fileno` method, is ready if it is readable or hung up.
    - A `multiprocessing.Process` is ready once it has ended.

    Returns an empty list after `timeout` seconds. The call takes no message, so another receiver
    may come first: follow it with `get_nowait`, and expect `queue.Empty`.
    """
    deadline = deadline_after(timeout)
    if isinstance(objects, Queue | Subscription):
        raise TypeError("wait takes a list of queues or subscriptions, and not a single one")
    objects = list(objects)
    if not objects and deadline == math.inf:
        raise InvalidArgumentError("wait has no objects and no timeout, so it would never return")
    sources = [_source_of(each) for each in objects]
    bells: dict[int, _Bell] = {}
    try:
        ready = _wait_for_any(sources, bells, deadline)
    finally:
        # A traceback would keep the sockets open.
        bells.clear()
    return [each for each, source in zip(objects, sources, strict=True) if source in ready]


def _source_of(waited: Any) -> _Source:
    if isinstance(waited, Queue | Subscription):
        return _Watch.to_receive(waited)
    if isinstance(waited, int):
        return waited
    if hasattr(waited, "fileno"):
        return int(waited.fileno())
    if hasattr(waited, "sentinel"):
        return _Process(waited)
    raise TypeError(
        "wait takes queues and subscriptions of a Domain, descriptors and processes, "
        f"but got a {type(waited).__module__}.{type(waited).__qualname__}"
    )


def _wait_for_any(sources: list[_Source], bells: dict[int, _Bell], deadline: float) -> set[_Source]:
    watches = [source for source in sources if isinstance(source, _Watch)]
    descriptors = [source for source in sources if isinstance(source, int)]
    processes = [source for source in sources if isinstance(source, _Process)]
    sentinels, pause = {process.sentinel for process in processes}, _Bell.CHECK_SECONDS
    while True:
        # A process sends before it ends, so the channels are checked last.
        ready: set[_Source] = {
            *_readable(descriptors),
            *filter(_Process.has_ended, processes),
            *filter(_Watch.is_ready, watches),
        }
        left = deadline - time.monotonic()
        if ready or left <= 0:
            return ready
        if _arm(watches, bells):
            continue
        events = _poll([*descriptors, *sentinels, *bells.values()], min(left, pause))
        closed = sentinels.intersection(descriptor for descriptor, _ in events)
        sentinels -= closed
        pause = _FIRST_PAUSE if closed else min(2 * pause, _Bell.CHECK_SECONDS)


def _arm(watches: list[_Watch], bells: dict[int, _Bell]) -> bool:
    """Arms a bell in each watch's domain, and returns whether any watch is ready."""
    for key in [key for key in bells if not bells[key].drain()]:
        del bells[key]  # The program has closed this bell's descriptor.
    for watch in watches:
        if watch.domain_key not in bells:
            bells[watch.domain_key] = _Bell(watch)
    return any(bells[watch.domain_key].arm(watch) for watch in watches)


def _readable(descriptors: list[int]) -> list[int]:
    events = _poll(descriptors, 0) if descriptors else []
    for descriptor, event in events:
        if event & select.POLLNVAL:
            raise OSError(errno.EBADF, f"cannot wait for descriptor {descriptor}, which is closed")
    return [descriptor for descriptor, _ in events]


def _poll(files: Iterable[int | _Bell], seconds: float) -> list[tuple[int, int]]:
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return poll.poll(seconds * 1000)
