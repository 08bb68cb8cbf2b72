# SPDX-License-Identifier: Apache-2.0
"""The trainer's side of the writer: starting it, sending it plans, and waiting for it."""

import contextlib
import errno
import fcntl
import functools
import os
import queue
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing import util
from pathlib import Path

from tensorlease._checkpoints import folder, writer
from tensorlease._checkpoints.memory import Memory
from tensorlease._checkpoints.names import Key, Shard
from tensorlease._errors import DeadlineError, Error
from tensorlease._native import Domain, Subscription
from tensorlease._timeouts import slices

_SECONDS_BETWEEN_POLLS = 0.01
_SECONDS_FOR_A_WRITER_TO_END = 2.0
"""A writer that has lost its trainer and has nothing to write ends well within this time."""
_SECONDS_TO_START = 120.0
_MOST_FILES_AFTER_A_DEATH = 6
_MOST_STARTS_IN_A_WAIT = 10


def polls(timeout: float | None) -> Iterator[None]:
    """Yields at once, and then after each short sleep until `timeout` has passed."""
    yield
    for seconds in slices(sys.float_info.max if timeout is None else timeout):
        time.sleep(min(seconds, _SECONDS_BETWEEN_POLLS))
        yield


class WriterClient:
    """Keeps a writer running for one shard, for as long as this object and its process last."""

    def __init__(self, memory: Memory, directory: Path, keep: int, timeout: float | None) -> None:
        self.directory, self.plan = directory, writer.Plan(keep)
        self.writing: Key | None = None
        self.failure: OSError | None = None
        self._memory, self._timeout = memory, timeout
        self._plans, self._progress = writer.open_topics(memory.domain, directory)
        self._subscriptions: dict[int, Subscription] = {}
        self._starts = 0

    def poll(self) -> None:
        """Brings `writing` and `failure` up to date."""
        # A forked child cannot use its parent's subscription.
        is_new = os.getpid() not in self._subscriptions
        if is_new:
            self._subscriptions = {os.getpid(): self._progress.subscribe()}
        with contextlib.suppress(queue.Empty):
            self.writing, failure = self._subscriptions[os.getpid()].get_nowait()
            # A failure from before this trainer's time is left to happen again.
            if failure is not None and not is_new:
                self.failure = failure

    def raise_failure(self) -> None:
        if (failure := self.failure) is not None:
            self.failure = None
            # A copy is raised, since a variable with the exception would make a cycle of frames.
            raise type(failure)(*failure.__reduce__()[1])

    def send(self, due: frozenset[Key], timeout: float | None, *, retries: bool = True) -> None:
        """Has those snapshots written. What goes wrong is left in `failure`.

        `retries` says whether to start a writer if the last one has just failed.
        """
        self.poll()
        self.plan = self.plan._replace(due=due)
        try:
            self._ensure_writer(timeout, retries)
        except OSError as error:
            if error.errno is None:  # A signal handler may have raised a `TimeoutError`.
                raise
            self.failure = error.with_traceback(None)
        self._plans.put(self.plan)

    def _ensure_writer(self, timeout: float | None, retries: bool) -> None:
        folder.create(self.directory)
        for _ in self._while_another_writer_finishes(timeout):
            with folder.try_lock(self.directory) as lock:
                if lock is not None:
                    self.poll()  # The new writer replaces the last one's progress.
                    if retries or self.failure is None:
                        self._start(lock)
                    return
            if self._plans.subscribers() > 0:
                return
        raise OSError(
            errno.EBUSY,
            f"cannot write a checkpoint of {self._memory.name!r}: a job in another domain is "
            "writing checkpoints to the same folder",
            str(self.directory),
        )

    def wait_for_another_writer(self) -> None:
        """Lets a writer finish that a killed trainer has left in another domain."""
        if not self.directory.is_dir():
            return
        for _ in self._while_another_writer_finishes(self._timeout):
            with folder.try_lock(self.directory) as lock:
                if lock is not None or self._plans.subscribers() > 0:
                    return

    def _while_another_writer_finishes(self, timeout: float | None) -> Iterator[None]:
        """Yields until the directory has been quiet, or busy, for too long for a dead job's."""
        seen: set[Path] = set()
        quiet_polls = 0
        for _ in polls(timeout):
            yield
            partial = folder.partial_files_in(self.directory)
            seen.update(partial)
            quiet_polls = 0 if partial else quiet_polls + 1
            is_idle = quiet_polls * _SECONDS_BETWEEN_POLLS > _SECONDS_FOR_A_WRITER_TO_END
            if is_idle or len(seen) > _MOST_FILES_AFTER_A_DEATH:
                return

    def _start(self, lock: int) -> None:
        Domain(self._memory.domain.name)  # A forked child admits newcomers only after this.
        self._starts += 1
        # If a standard stream is closed, the lock has its number, which the writer needs itself.
        lock = fcntl.fcntl(lock, fcntl.F_DUPFD_CLOEXEC, 3)
        try:
            started = subprocess.run(
                writer.command(self._memory, self.directory, lock, self.plan.keep),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[lock],
                start_new_session=True,
                env=os.environ | {"TENSORLEASE_LET_FINISH": "1"},  # `tensorlease run` spares it.
                timeout=_SECONDS_TO_START,
            )
        except subprocess.TimeoutExpired:
            raise OSError(errno.ECHILD, "the writer did not start in time") from None
        finally:
            os.close(lock)
        if started.stderr and self._plans.subscribers() == 0:
            self.poll()
            cause = started.stderr.decode(errors="replace").strip()
            raise self.failure or OSError(errno.ECHILD, f"the writer did not start: {cause}")

    def wait(self, timeout: float | None) -> None:
        """Waits until the directory has what is now in memory, or raises the writer's failure."""
        newest = max(self._memory.snapshots(), default=None)
        most_starts = self._starts + _MOST_STARTS_IN_A_WAIT
        for _ in polls(timeout):
            self.poll()
            self.raise_failure()
            missing = writer.unwritten(self._memory, self.directory, self.plan)
            if newest is None or not any(key <= newest for key in missing):
                # The writer still syncs the directory and prunes it after a file has appeared.
                self.poll()
                if self.failure is None and (self.writing is None or self._is_moot(newest)):
                    return
            elif self._starts < most_starts:
                self.send(frozenset(missing), timeout, retries=False)
            else:
                raise OSError(errno.ECHILD, "the writer is killed each time", str(self.directory))
        raise DeadlineError(
            f"the checkpoint of {self._memory.name!r} did not reach {str(self.directory)!r} "
            f"within {timeout} s"
        )

    def _is_moot(self, newest: Key | None) -> bool:
        """Returns whether `writing` is a later snapshot, or is the last word of a killed writer."""
        is_later = newest is None or (self.writing is not None and self.writing > newest)
        return is_later or self._plans.subscribers() == 0

    def wait_at_exit(self, key: Key) -> None:
        """Makes this process wait for the disk before it ends, as its container may end with it."""
        memory = self._memory
        arguments = memory.domain.name, memory.name, memory.shard, self.plan, key, self._timeout
        _waits_at_exit()[self.directory] = functools.partial(_finish, self.directory, *arguments)


@functools.cache
def _waits_at_exit() -> dict[Path, functools.partial[None]]:
    waits: dict[Path, functools.partial[None]] = {}
    # Unlike `atexit`, this also runs in a child of multiprocessing.
    util.Finalize(None, lambda: [wait() for wait in list(waits.values())], exitpriority=1)
    return waits


os.register_at_fork(after_in_child=_waits_at_exit.cache_clear)


def _finish(
    directory: Path,
    domain: str,
    name: str,
    shard: Shard,
    plan: writer.Plan,
    key: Key,
    timeout: float | None,
) -> None:
    """Takes the domain by its name, so that a checkpointer which is gone keeps no domain alive."""
    try:
        if not directory.is_dir():  # The program has removed its checkpoints.
            return
        try:
            memory = Memory(Domain.join(domain).catalog(), name, shard)
        except Error:
            if any(file >= key for file in folder.files_in(directory)):
                return
            raise OSError("its writer failed or was killed, and its domain has ended") from None
        client = WriterClient(memory, directory, plan.keep, timeout)
        client.plan = plan
        client.wait(timeout)
    except (OSError, Error) as error:
        print(f"tensorlease: step {key.step} of {name!r} is not on disk: {error}", file=sys.stderr)
