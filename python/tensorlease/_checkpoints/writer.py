# SPDX-License-Identifier: Apache-2.0
"""The process that writes one shard's snapshots to its directory, behind the trainer.

The trainer sends it a `Plan` by one topic, and it answers with its `Progress` by another. Each side
knows that the other is alive by its subscription. The writer has the directory's lock from its
start to its end, so a directory never has two.
"""

import contextlib
import hashlib
import json
import os
import queue
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from tensorlease._checkpoints import folder
from tensorlease._checkpoints.memory import Memory
from tensorlease._checkpoints.names import Key, Shard
from tensorlease._native import Domain, Topic

_SECONDS_BETWEEN_CHECKS = 0.1


class Plan(NamedTuple):
    """What a trainer asks of its writer."""

    keep: int
    """A lone trainer's writer keeps this many files."""
    due: frozenset[Key] = frozenset()
    """These snapshots are to be written now."""
    common: int = 0
    """Every rank of the group has the checkpoint with this serial."""
    floor: int = 0
    """The group no longer needs the files with a lower serial."""


class Progress(NamedTuple):
    """What a writer tells its trainer. A writer ends after a failure."""

    writing: Key | None = None
    failure: OSError | None = None


def open_topics(domain: Domain, directory: Path) -> tuple[Topic, Topic]:
    """Returns the topic of the plans and the topic of the progress."""
    digest = hashlib.sha256(bytes(directory)).hexdigest()[:16]
    plans, progress = (
        domain.topic(f"checkpoints/{digest}/{kind}", policy="latest", temporary=True)
        for kind in ("plans", "progress")
    )
    return plans, progress


def unwritten(memory: Memory, directory: Path, plan: Plan) -> list[Key]:
    """Returns the snapshots that a `load` could choose, and that the directory lacks."""
    snapshots, files = memory.snapshots(), folder.files_in(directory)
    if memory.shard.size == 1:
        return [key for key in snapshots[-1:] if not files or key > files[-1]]
    wanted = (key for key in snapshots if key.serial >= plan.common or key in plan.due)
    return [key for key in wanted if key not in files and key.serial >= plan.floor]


class _Writer:
    def __init__(self, memory: Memory, directory: Path, lock: int, keep: int) -> None:
        self._memory, self._directory, self._lock = memory, directory, lock
        self._plan = Plan(keep)
        self._is_terminated = False
        signal.signal(signal.SIGTERM, self._terminate)
        self._plans, self._progress = open_topics(memory.domain, directory)
        self._progress.put(Progress())
        self._subscription = self._plans.subscribe()

    def _terminate(self, *_: object) -> None:
        """A scheduler sends SIGTERM to a whole job, whose last checkpoint must still be written."""
        self._is_terminated = True

    def run(self) -> None:
        try:
            for path in folder.partial_files_in(self._directory):
                path.unlink(missing_ok=True)
            while self._step():
                pass
        except Exception as error:
            self._subscription.close()  # A trainer that sees the failure must not count on us.
            self._progress.put(Progress(failure=self._describe(error)))

    def _describe(self, error: Exception) -> OSError:
        failure = f"cannot write a checkpoint of {self._memory.name!r}"
        if isinstance(error, OSError) and error.errno:
            return OSError(error.errno, f"{failure}: {error.strerror}", str(self._directory))
        return OSError(f"{failure} to {str(self._directory)!r}: {error!r}")

    def _step(self) -> bool:
        """Writes a file, or waits for a while. Returns False if the writer should end."""
        if not os.path.samestat(os.fstat(self._lock), self._directory.stat()):
            return False  # The directory has been replaced, and the new one has its own lock.
        self._receive(0)
        is_needed = self._is_needed()
        keys = unwritten(self._memory, self._directory, self._plan)
        if keys := [key for key in keys if key in self._plan.due or not is_needed]:
            self._write(keys[0])
        elif is_needed:
            self._receive(_SECONDS_BETWEEN_CHECKS)
        else:
            # A trainer subscribes and then looks for the writer, which does the reverse here. So
            # either the trainer starts a new writer, or this one stays.
            self._subscription.close()
            if not (self._is_needed() or unwritten(self._memory, self._directory, self._plan)):
                return False
            self._subscription = self._plans.subscribe()
        return True

    def _is_needed(self) -> bool:
        return self._progress.subscribers() > 0 and not self._is_terminated

    def _receive(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._plan = self._subscription.get(timeout=timeout)
            self._prune()

    def _write(self, key: Key) -> None:
        self._progress.put(Progress(key))
        if (snapshot := self._memory.get(key)) is not None:
            folder.write(self._directory, key, snapshot)
            del snapshot
            self._prune()
        self._progress.put(Progress())

    def _prune(self) -> None:
        files = folder.files_in(self._directory)
        if self._memory.shard.size == 1:
            old = files[: -self._plan.keep]
        else:
            old = [key for key in files if key.serial < self._plan.floor]
        for key in old:
            folder.path_of(self._directory, key).unlink(missing_ok=True)


def command(memory: Memory, directory: Path, lock: int, keep: int) -> list[str]:
    """Returns the command that starts a writer, which inherits the descriptor `lock`.

    The command closes its standard error once the writer is ready, or says there why it is not.
    """
    paths = [path for path in sys.path if isinstance(path, str)]
    program = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as writer; writer.main()"
    arguments = [memory.domain.name, memory.name, memory.shard, str(directory), lock, keep]
    return [sys.executable, "-c", program, json.dumps(arguments), *paths]


def main() -> None:
    # The writer is no child of the trainer, which would otherwise have to reap it.
    if os.fork() != 0:
        os._exit(0)
    domain, name, shard, directory, lock, keep = json.loads(sys.argv[1])
    memory = Memory(Domain.join(domain).catalog(), name, Shard(*shard))
    writer = _Writer(memory, Path(directory), lock, keep)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    writer.run()
