# SPDX-License-Identifier: Apache-2.0
"""A relay from start to end, as one process sees it."""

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
from tensorlease.distributed import _outcome, _pumps
from tensorlease.distributed._channels import EntryChannel, channel_of
from tensorlease.distributed._outcome import Outcome, RelayError
from tensorlease.distributed._setup import Part, Setup
from tensorlease.distributed._words import Word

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

    def __init__(self, part: Part) -> None:
        self._stop = part.stop
        self._receives = part.receives
        self._entry = part.channel if isinstance(part.channel, EntryChannel) else None
        self._error: str | None = None
        self._owner = os.getpid()
        self._begun = _threads.Latch()
        self._over = _threads.Latch()  # at the end, or at the first failure
        self._closed = _threads.Latch()
        self._finished = _threads.Latch()
        self._thread = threading.Thread(
            target=self._run, args=(part,), name="tensorlease-relay", daemon=True
        )

    def _start(self) -> Self:
        try:
            if not _threads.start(self._thread):
                raise RelayError("no thread could be started for the relay")
            self._begun.wait()
        except BaseException as error:
            # The thread may be running, and nobody would have this object to close.
            self._stop.ask(_pumps.describe(error))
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
        if not self._over.wait(None if timeout == math.inf else timeout):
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
            self._stop.ask(None)
        elif self._entry is not None:
            self._entry.finish()
        else:
            self._stop.ask("the relay was closed before the end of its stream")
        self._closed.set()
        self._join()
        self._entry = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, failure: BaseException | None, _traceback: object) -> None:
        # A put raises `ClosedError` when the relay has ended, in which case the relay knows why.
        is_own = failure is not None and not isinstance(failure, ClosedError)
        try:
            if failure is not None and is_own:
                self._stop.ask(_pumps.describe(failure))
            elif failure is None and not self._receives and self._entry is None:
                self._join()
            known = self._error
        finally:
            self.close()
        if failure is None or (known is not None and not is_own):
            self._raise_failure()

    def _raise_failure(self) -> None:
        if self._error is not None:
            raise RelayError(f"the relay broke: {self._error}")

    def _run(self, part: Part) -> None:
        _running.add(self)
        self._begun.set()
        try:
            if part.followed is not None:
                self._settle(part, self._follow(part.followed))
            elif part.pumps:
                self._settle(part, self._lead(part))
        except Exception as error:
            self._error = self._error or _pumps.describe(error)
        finally:
            self._over.set()
            _running.discard(self)
            self._finished.set()

    def _follow(self, board: Subscription) -> Outcome | None:
        while not self._closed.is_set():
            if outcome := _outcome.read(board, 0.05):
                return outcome
        return _outcome.read(board, 0)

    def _lead(self, part: Part) -> Outcome:
        outcomes: SimpleQueue[Outcome] = SimpleQueue()

        def run(pump: list[Callable[[], Outcome]]) -> None:
            # Its subscription goes with it, and so holds nobody back.
            outcomes.put(pump.pop()())

        count = len(part.pumps)
        while part.pumps:
            threading.Thread(
                target=run, args=([part.pumps.pop()],), name="tensorlease-link", daemon=True
            ).start()
        ended = True
        for left in reversed(range(count)):
            outcome = outcomes.get()
            ended &= outcome.ended
            if outcome.error is not None and self._error is None:
                self._error = outcome.error
                if part.receives:
                    self._stop.ask(outcome.error)
                elif left:
                    self._over.set()
        if ended and part.receives:
            part.channel.deliver(Word.END, 0)
        outcome = Outcome(ended, self._error)
        for board in part.boards:
            board.domain.remove_topic(board.name)
            _outcome.post(board, outcome)
        return outcome

    def _settle(self, part: Part, outcome: Outcome | None) -> None:
        """Sees that no process of this host waits for a relay that is over."""
        part.boards.clear()
        part.followed = None
        if outcome is None or outcome.ended:
            return
        self._error = outcome.error
        if not part.receives:
            part.channel.release_senders()
            return
        self._over.set()
        if outcome.error is not None:
            part.channel.leave_error(outcome.error, self._closed, part.grace)
        elif not isinstance(part.channel, EntryChannel):
            part.channel.leave_error("this host left it before the end", self._closed, 0)


@atexit.register
def _close_all() -> None:
    """Python must not end a thread that is inside torch."""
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
    hub = dst if src is None else src
    if hub is None or (src is not None and dst is not None):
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
    if hub not in (ranks := dist.get_process_group_ranks(group)):
        raise InvalidArgumentError(f"there is no rank {hub!r} among the group's {ranks}")
    return Relay(Setup(channel, group, hub, dst is None, timeout).run())._start()


@contextlib.contextmanager
def watch(what: Queue | Topic | Catalog, entry: str | None = None) -> Iterator[None]:
    """Returns a context manager that protects a receiver which is not a rank of the relay.

    Within the block, the receiver gets `RelayError` even if the process that relays into `what` is
    killed, and no other rank of the host is left to report that. Without the block, the receiver
    would wait for ever. The block may begin before the relay does, and needs no process group.
    `what` and `entry` are as for `relay`.
    """
    channel = channel_of(what, entry)
    board = _outcome.open_board(channel.domain, channel.board_name()).subscribe()
    watcher = Relay(Part(channel, followed=board))
    with contextlib.closing(board), contextlib.closing(watcher._start()):
        yield
