# SPDX-License-Identifier: Apache-2.0
"""The public calls of `tensorlease.distributed`, and the thread that runs a process's relay."""

import atexit
import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Self, final

import torch.distributed as dist

from tensorlease import _threads
from tensorlease._errors import ClosedError, DeadlineError, InvalidArgumentError
from tensorlease._native import Catalog, Queue, Subscription, Topic
from tensorlease.distributed import _outcome
from tensorlease.distributed._channels import EntryChannel, channel_of
from tensorlease.distributed._frames import FrameType
from tensorlease.distributed._outcome import Outcome, RelayError, describe_error
from tensorlease.distributed._rendezvous import Rendezvous
from tensorlease.distributed._setup import RankPlan, Setup

_LONGEST_TIMEOUT = 10**7

_running: set["Relay"] = set()


@final
class Relay:
    """One rank's part in a running relay, which `relay` returns. Its own threads do the work.

    A `with` block closes the relay, and raises `RelayError` if the relay has failed. On the sending
    side of a queue or a topic, the block first waits for the end of the stream.

    If a signal handler raises inside `wait` or `close`, the relay is not harmed, and the call can
    be made again.
    """

    __module__ = "tensorlease.distributed"

    def __init__(self, plan: RankPlan) -> None:
        self._stop = plan.stop
        self._receives = plan.receives
        self._entry = plan.channel if isinstance(plan.channel, EntryChannel) else None
        self._error: str | None = None
        self._owner = os.getpid()
        self._has_begun = _threads.Latch()
        self._is_over = _threads.Latch()  # This is set at the end, or at the first failure.
        self._closed = _threads.Latch()
        self._finished = _threads.Latch()
        self._thread = threading.Thread(
            target=self._run, args=(plan,), name="tensorlease-relay", daemon=True
        )

    def _start(self) -> Self:
        try:
            if not _threads.start(self._thread):
                raise RelayError("no thread could be started for the relay")
            self._has_begun.wait()
        except BaseException as error:
            # The thread may be running, and the caller never gets this object to close it.
            self._stop.request(describe_error(error))
            self._closed.set()
            raise
        return self

    def _join(self) -> None:
        if self._owner == os.getpid():
            self._finished.wait()
            self._thread.join()

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the stream has been relayed to its end, or until all its receivers have left.

        Raises `RelayError` as soon as a peer is lost. Raises `DeadlineError`, which is a
        `TimeoutError`, after `timeout` seconds. A rank that does nothing but relay calls this.
        """
        if not self._is_over.wait(None if timeout == math.inf else timeout):
            raise DeadlineError(f"the relay did not end within {timeout} s")
        self._raise_failure()

    def close(self) -> None:
        """Stops this rank's part now. If the stream has not ended, its receivers get `RelayError`.

        A receiving host leaves by this call, which is no error for the sender. The relay of a
        catalog entry ends cleanly: the sending side first sends its latest version.

        Closing a broken relay waits for a receiver to make room for the error, for up to 5 seconds,
        or the relay's `timeout` if that is less.
        """
        if self._receives:
            self._stop.request(None)
        elif self._entry is not None:
            self._entry.finish()
        else:
            self._stop.request("the relay was closed before the end of its stream")
        self._closed.set()
        self._join()
        self._entry = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, failure: BaseException | None, _traceback: object) -> None:
        # A put raises `ClosedError` when the relay has ended, in which case the relay knows why.
        is_callers_error = failure is not None and not isinstance(failure, ClosedError)
        try:
            if failure is not None and is_callers_error:
                self._stop.request(describe_error(failure))
            elif failure is None and not self._receives and self._entry is None:
                self._join()
            known_error = self._error
        finally:
            self.close()
        if failure is None or (known_error is not None and not is_callers_error):
            self._raise_failure()

    def _raise_failure(self) -> None:
        if self._error is not None:
            raise RelayError(f"the relay broke: {self._error}")

    def _run(self, plan: RankPlan) -> None:
        _running.add(self)
        self._has_begun.set()
        try:
            if plan.leader_status is not None:
                self._release_local_processes(plan, self._follow(plan.leader_status))
            elif plan.loops:
                self._release_local_processes(plan, self._lead(plan))
        except Exception as error:
            self._error = self._error or describe_error(error)
        finally:
            self._is_over.set()
            _running.discard(self)
            self._finished.set()

    def _follow(self, status: Subscription) -> Outcome | None:
        """Waits for the leader's outcome. Returns None if this relay is closed first."""
        while not self._closed.is_set():
            if outcome := _outcome.read(status, 0.05):
                return outcome
        return _outcome.read(status, 0)

    def _lead(self, plan: RankPlan) -> Outcome:
        """Runs each loop on a thread, and publishes their joint outcome to the host."""
        outcomes: SimpleQueue[Outcome] = SimpleQueue()

        def run(loop: list[Callable[[], Outcome]]) -> None:
            # The loop is dropped as it ends, so that its subscription holds no sender back.
            outcomes.put(loop.pop()())

        count = len(plan.loops)
        while plan.loops:
            threading.Thread(
                target=run, args=([plan.loops.pop()],), name="tensorlease-peer", daemon=True
            ).start()
        ended = True
        for remaining in reversed(range(count)):
            outcome = outcomes.get()
            ended &= outcome.ended
            if outcome.error is not None and self._error is None:
                self._error = outcome.error
                if plan.receives:
                    self._stop.request(outcome.error)
                elif remaining:
                    self._is_over.set()
        if ended and plan.receives:
            plan.channel.deliver(FrameType.END, 0)
        outcome = Outcome(ended, self._error)
        for status in plan.status_topics:
            status.domain.remove_topic(status.name)
            _outcome.publish(status, outcome)
        return outcome

    def _release_local_processes(self, plan: RankPlan, outcome: Outcome | None) -> None:
        """Ensures that no process of this host waits for a relay that is over."""
        plan.status_topics.clear()
        plan.leader_status = None
        if outcome is None or outcome.ended:
            return
        self._error = outcome.error
        if not plan.receives:
            plan.channel.release_senders()
            return
        self._is_over.set()
        if outcome.error is not None:
            plan.channel.leave_error(outcome.error, self._closed, plan.grace)
        elif not isinstance(plan.channel, EntryChannel):
            plan.channel.leave_error("this host left it before the end", self._closed, 0)


@atexit.register
def _close_all() -> None:
    """Closes the running relays, because Python must not end a thread that is inside torch."""
    for running in list(_running):
        running.close()


os.register_at_fork(after_in_child=_running.clear)


def relay(
    what: Queue | Topic | Catalog,
    entry: str | None = None,
    *,
    src: int | None = None,
    dst: int | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = 30.0,
) -> Relay:
    """Relays a queue, a topic or a catalog entry between the hosts of a process group.

    A host here is a domain. Every rank of the group calls this, in the same order and within
    `timeout` of the others, with a handle from its own domain. The call returns a `Relay` once all
    are connected, so subscribe before it to miss nothing of a topic.

    - `what` is the queue, topic or catalog. Its name and capacity may differ between hosts. Declare
      `senders` on the sending side only.
    - `entry` is the name of the entry, for a catalog only.
    - `src` is the global rank that sends. Each message of its queue goes to one other host that has
      room. Each message of its topic goes to every other host. Every other host's entry is kept at
      the latest version of the sender's.
    - `dst`, given instead of `src`, is the global rank whose queue or topic receives the messages
      of every other host, and is closed when they have all ended.
    - `group` has the ranks that take part. The default is all of them.
    - `timeout` is how many seconds a peer may be silent before it is lost, from 0.01 to 10**7. It
      counts only the time in which the waiting rank ran.

    Raises `InvalidArgumentError` if an argument is wrong, or if the ranks differ in their
    arguments, their version of tensorlease or their byte order. Raises `RelayError` if another rank
    does not join or cannot start.
    """
    channel = channel_of(what, entry)
    root = dst if src is None else src
    if root is None or (src is not None and dst is not None):
        raise InvalidArgumentError("give either src, the rank that sends, or dst, but not both")
    if dst is not None and isinstance(channel, EntryChannel):
        raise InvalidArgumentError("a catalog entry has one source; give src instead of dst")
    if not 0.01 <= timeout <= _LONGEST_TIMEOUT:
        raise InvalidArgumentError(
            f"the timeout is {timeout}, but must be from 0.01 to {_LONGEST_TIMEOUT} seconds"
        )
    if not dist.is_initialized():
        raise InvalidArgumentError("call torch.distributed.init_process_group before relay")
    group = dist.group.WORLD if group is None else group
    if group is None or dist.get_rank(group) < 0:
        raise InvalidArgumentError(f"rank {dist.get_rank()} is not in the group")
    if root not in (ranks := dist.get_process_group_ranks(group)):
        raise InvalidArgumentError(f"there is no rank {root!r} among the group's {ranks}")
    return Relay(Setup(channel, Rendezvous(group, timeout), root, dst is None).run())._start()


@contextlib.contextmanager
def watch(what: Queue | Topic | Catalog, entry: str | None = None) -> Iterator[None]:
    """Returns a context manager that protects a receiver which is not a rank of the relay.

    Within the block, the receiver gets `RelayError` even if the process that relays into `what` is
    killed, and no other rank of the host is left to report that. Without the block, the receiver
    would wait for ever. The block may begin before the relay does, and needs no process group.
    `what` and `entry` are as for `relay`.
    """
    channel = channel_of(what, entry)
    status = _outcome.open_status_topic(channel.domain, channel.status_topic_name()).subscribe()
    watcher = Relay(RankPlan(channel, leader_status=status))
    with contextlib.closing(status), contextlib.closing(watcher._start()):
        yield
