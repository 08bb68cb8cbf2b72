# SPDX-License-Identifier: Apache-2.0
"""The public class, which decides which checkpoints to keep, to write and to load.

`tensorlease.torch` must be importable on a torch that lacks the private names that `saving` and
`loading` need. So this module imports them at the first use.
"""

import collections
import operator
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsIndex

import torch.distributed as dist

from tensorlease._checkpoints import folder as folders
from tensorlease._checkpoints.claim import Claim, claim_of
from tensorlease._checkpoints.client import WriterClient, polls
from tensorlease._checkpoints.memory import Memory, Snapshot
from tensorlease._checkpoints.names import Key, Shard
from tensorlease._errors import DeadlineError, InvalidArgumentError, OutOfMemoryError
from tensorlease._native import Domain, Tensor
from tensorlease.torch._checkpoint.group import Group, Report, common_to, serial_after

_LONGEST_NAME = 80
_MOST_SNAPSHOTS = 5


def _path_of(folder: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(folder)
    if re.match(r"[a-z][a-z0-9+]+:/", text):  # A `Path` has made one slash of a URL's two.
        raise InvalidArgumentError(f"a checkpoint's folder is a path, not a URL such as {text!r}")
    return Path(os.path.expanduser(text)).resolve()


class _Stager:
    """Implements torch's protocol `AsyncStager`, whose module takes a second to import."""

    should_synchronize_after_execute = False

    def __init__(self, save: Callable[[object], Snapshot]) -> None:
        self._save = save

    def stage(self, state_dict: Any) -> Any:
        from tensorlease.torch._checkpoint import loading

        return loading.from_snapshot(self._save(state_dict), is_private=False)

    def synchronize_staging(self) -> None:
        pass

    def close(self) -> None:
        pass


class Checkpointer:
    """Saves a trainer's state in a domain, where it survives the trainer, and behind it on disk.

    Keep the domain alive across restarts, as `tensorlease run` does, or give a folder. One thread
    at a time may use a checkpointer, and one process at a time may save under a name and a rank.
    """

    def __init__(
        self,
        domain: Domain,
        name: str,
        folder: str | os.PathLike[str] | None = None,
        group: "dist.ProcessGroup | None" = None,
        *,
        keep: int = 2,
        timeout: float | None = 600.0,
    ) -> None:
        """Opens the checkpoints of that name. With a group, every rank must make this call.

        Args:
            domain: The domain that keeps the snapshots. Ranks may have different domains.
            name: Any text of 1 to 80 bytes.
            folder: The path where another process writes the checkpoints, as files for
                `torch.load`. A leading `~` is the home folder.
            group: The process group whose ranks each save a part of the job's state, such as
                `torch.distributed.group.WORLD`. Unlike in torch, None means this process alone.
            keep: How many whole checkpoints the folder keeps. Older files are removed.
            timeout: The most seconds that `save`, `load` or the process's exit waits for the disk,
                or `save` for a rank that is far behind.
        """
        if not isinstance(domain, Domain):
            raise TypeError(f"expected a Domain, not {type(domain).__name__}")
        if not isinstance(name, str):
            raise TypeError(f"expected a string as the name, not {type(name).__name__}")
        if not 0 < len(name.encode()) <= _LONGEST_NAME or "\0" in name:
            raise InvalidArgumentError(
                f"a checkpoint's name has 1 to {_LONGEST_NAME} bytes and no NUL, unlike {name!r}"
            )
        if (keep := operator.index(keep)) < 1:
            raise InvalidArgumentError(f"a folder must keep at least 1 checkpoint, not {keep}")
        if timeout is not None and not timeout >= 0:
            raise InvalidArgumentError(f"the timeout is {timeout}, not 0 or more")
        shard = Shard(0, 1)
        if group is not None:
            if not isinstance(group, dist.ProcessGroup):
                raise TypeError(f"expected a ProcessGroup with this process in it, not {group!r}")
            shard = Shard(dist.get_rank(group), dist.get_world_size(group))
        self._memory = Memory(domain.catalog(), name, shard)
        self._timeout = timeout
        self._capacity = 0
        self._is_saving = False
        self._claim: Claim | None = None
        self._writer: WriterClient | None = None
        if folder is not None:
            directory = folders.directory_of(_path_of(folder), name, shard)
            self._writer = WriterClient(self._memory, directory, keep, timeout)
        self._first_serial = serial_after(key for _, key in self._of_other_sizes())
        self._group: Group | None = None
        if group is not None and shard.size > 1:
            self._group = Group(group, name, self._report(self._next_serial()))

    def save(self, step: SupportsIndex, state: object) -> None:
        """Copies a state into the domain, as the newest checkpoint even if its step is lower.

        The state may change as soon as this returns. If the call fails or its process is killed,
        the last checkpoint stays whole. Every rank of a group must save the same steps in turn.

        Args:
            step: A number of 0 or more, which `load` returns.
            state: Anything that `torch.save` takes.

        Raises:
            OutOfMemoryError: The domain has no room for the snapshot.
            OSError: The folder cannot be used. If an earlier checkpoint could not be written to
                it, this one is in the domain all the same.
            DeadlineError: Another rank, or the disk of a group, stayed too far behind.
            InvalidArgumentError: The ranks saved different steps, or another process is saving
                under the same name and rank.
        """
        self._save(step, state)

    def load(self) -> tuple[int, Any] | None:
        """Returns the step and the state of the newest checkpoint, or None if there is none.

        The state is a private copy, with each tensor on the device that it was saved from. It comes
        from the domain, or else from the folder. Loading unpickles, so trust the folder.

        With a group, every rank must make this call, and gets its own part of the newest checkpoint
        that all ranks have. It warns if some have checkpoints but none is common to all.

        Raises:
            InvalidArgumentError: The newest checkpoint is from a group of another size, or the
                ranks are on other hosts than their checkpoints.
            OSError: The checkpoint's file is damaged or cannot be read.
        """
        from tensorlease.torch._checkpoint import loading

        if self._writer is not None:
            self._writer.wait_for_another_writer()
        while (key := self._choose()) is not None:
            if (snapshot := self._memory.get(key)) is not None:
                if self._writer is not None:
                    self._writer.wait_at_exit(key)
                return key.step, loading.from_snapshot(snapshot)
            try:
                if self._writer is not None:
                    return key.step, loading.from_file(folders.path_of(self._writer.directory, key))
            except FileNotFoundError:
                if key in self._files():
                    raise
            # A trainer that is still running has replaced the checkpoint.
            if self._group is not None:
                raise self._taken_over()
        return None

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the folder has this rank's newest checkpoint, if there is a folder.

        A normal exit does this too, but can only print what went wrong.

        Raises:
            OSError: A checkpoint could not be written. The next call tries again.
            DeadlineError: `timeout` seconds have passed.
        """
        if self._writer is not None:
            self._writer.wait(timeout)

    def release(self) -> None:
        """Does `wait`, and then removes this rank's snapshots from the domain. Files stay."""
        self.wait(self._timeout)
        for key in self._memory.snapshots():
            self._memory.remove(key)
        self._claim = None
        if self._group is not None:
            self._group.announce(self._report(self._group.serial))

    def stager(self, step: SupportsIndex) -> Any:
        """Returns an `async_stager` for `torch.distributed.checkpoint.async_save`.

        The stager does `save(step, state_dict)`, and torch writes its own files from that snapshot,
        with no second copy. If the trainer is killed before torch is done, `load` has the state.
        """
        return _Stager(lambda state: self._save(step, state))

    def _save(self, step: SupportsIndex, state: object) -> Snapshot:
        step = operator.index(step)
        if not 0 <= step < 1 << 63:
            raise InvalidArgumentError(f"the step is {step}, not a number from 0 to 2**63 - 1")
        if self._group is None:
            snapshot = self._save_alone(step, state)
        else:
            snapshot = self._save_in_group(self._group, step, state)
        if self._writer is not None and self._writer.failure is not None:
            del snapshot  # The exception's frames must not hold the memory.
            self._writer.raise_failure()
        return snapshot

    def _save_alone(self, step: int, state: object) -> Snapshot:
        self._claim = claim_of(self._memory)
        if self._claim.is_contested() and self._has_a_rival(self._claim.newest):
            self._claim = None
            raise InvalidArgumentError(
                f"another process is saving checkpoints of {self._memory.name!r} too. Pass the "
                "ranks' process group as `group`, or give each process a name of its own"
            )
        key = self._claim.newest = Key(self._next_serial(), step)
        return self._take_snapshot(key, state)

    def _has_a_rival(self, own: Key | None) -> bool:
        """A process may take over from another, but not in turns, and not as a rank of its job."""
        if own is None:
            return dist.is_initialized() and dist.get_world_size() > 1
        return any(key > own for key in self._memory.snapshots())

    def _save_in_group(self, group: Group, step: int, state: object) -> Snapshot:
        if self._is_saving:
            raise RuntimeError("a group's checkpoint cannot be saved in the middle of another save")
        try:
            self._is_saving = True
            group.serial += 1
            return self._take_snapshot(Key(group.serial, step), state)
        finally:
            self._is_saving = False
            group.announce(self._report(group.serial))

    def _take_snapshot(self, key: Key, state: object) -> Snapshot:
        from tensorlease.torch._checkpoint.saving import PickledState

        pickled = PickledState(state)
        if self._group is None:
            self._remove_old_snapshots()
            due = frozenset([key])
        else:
            due = self._make_room_in_group(self._group, key)
        snapshot = pickled.copy_into(self._allocate(pickled.nbytes))
        self._memory.publish(key, snapshot)
        if self._writer is not None:
            self._writer.send(due, self._timeout)
            self._writer.wait_at_exit(key)
        return snapshot

    def _allocate(self, size: int) -> Tensor:
        """Takes the memory of the snapshot that has just been removed, which is still warm."""
        # Only a storage of the same size is recycled, so a state has some room to grow.
        if not size <= self._capacity <= size + size // 8 + 8192:
            self._capacity = size + size // 256 + 4096
        try:
            return self._memory.domain.empty(self._capacity, "uint8")
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"cannot save a checkpoint of {self._memory.name!r}: {error}"
            ) from None

    def _remove_old_snapshots(self) -> None:
        """Spares the snapshot that is being written, whose memory would go cold afterwards."""
        if self._writer is not None:
            self._writer.poll()
        for key in self._memory.snapshots()[:-1]:
            if self._writer is None or key != self._writer.writing:
                self._memory.remove(key)

    def _make_room_in_group(self, group: Group, new: Key) -> frozenset[Key]:
        """Waits until this rank may add a snapshot, and returns those that it must write."""
        for _ in polls(self._timeout):
            own = self._report(new.serial - 1)
            if any(key.serial >= new.serial for key in own.snapshots):
                raise self._taken_over()
            group.refresh(own)
            common = group.newest_common_serial()
            useful = {key for key in own.snapshots if not group.is_incomplete(key)}
            due = self._plan_files(group, common, useful - own.files)
            kept = {key for key in useful if key.serial >= common or key in due}
            for key in own.snapshots - kept:
                self._memory.remove(key)
            if len(kept) < _MOST_SNAPSHOTS:
                is_due = group.is_written_by_any(new) or not (due or group.has_slow_disk())
                return due | {new} if is_due else due
            if group.store_failure is not None:
                break
            if self._writer is not None:
                self._writer.send(due, self._timeout)
        cause = f"rank {group.slowest_rank()} stayed too far behind"
        if group.store_failure is not None:
            cause = f"the group's store has failed: {group.store_failure}"
        elif min(kept).serial < common:
            cause = "the disk stayed too far behind"
        raise DeadlineError(f"cannot save step {new.step} of {self._memory.name!r}: {cause}")

    def _plan_files(self, group: Group, common: int, unwritten: set[Key]) -> frozenset[Key]:
        """A slow disk makes the ranks skip checkpoints, so each writes what any other writes."""
        if self._writer is None:
            return frozenset()
        plan = self._writer.plan
        floor = max(plan.floor, group.oldest_needed_file(plan.keep))
        self._writer.plan = plan._replace(common=common, floor=floor)
        self._writer.poll()
        if self._writer.failure is not None:  # A full disk must not fill the memory too.
            return frozenset()
        return frozenset(
            key for key in unwritten if key.serial >= floor and group.is_written_by_any(key)
        )

    def _choose(self) -> Key | None:
        """Returns the newest checkpoint that every rank has."""
        report = self._report(0 if self._group is None else self._group.serial)
        other = max(((key, shard.size) for shard, key in self._of_other_sizes()), default=None)
        found = [(report.checkpoints(), other)]
        if self._group is not None:
            self._group.announce(report)
            found = self._group.gather(found[0])
        common = common_to(keys for keys, _ in found)
        name, size = self._memory.name, self._memory.shard.size
        other = max((other for _, other in found if other is not None), default=None)
        if other is not None and (not common or other[0] > common[-1]):
            raise InvalidArgumentError(
                f"cannot load step {other[0].step} of {name!r}: it was saved by a group of size "
                f"{other[1]}, and this one has size {size}"
            )
        if not common and self._group is not None:
            self._refuse_moved_ranks(self._group)
        if not common and any(keys for keys, _ in found):
            steps = {rank: sorted(key.step for key in keys) for rank, (keys, _) in enumerate(found)}
            message = f"no checkpoint of {name!r} is common to all ranks, whose steps are {steps}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return common[-1] if common else None

    def _refuse_moved_ranks(self, group: Group) -> None:
        """Raises if the hosts together have a whole checkpoint, so that no job starts over."""
        size = self._memory.shard.size
        everywhere = set().union(*group.gather(self._of_sizes(lambda other: other == size)))
        counts = collections.Counter(key for _, key in everywhere)
        if whole := [key for key, count in counts.items() if count == size]:
            raise InvalidArgumentError(
                f"cannot load step {max(whole).step} of {self._memory.name!r}: the ranks have "
                "changed hosts, so some have another rank's part in their domain or folder"
            )

    def _files(self) -> list[Key]:
        return [] if self._writer is None else folders.files_in(self._writer.directory)

    def _of_other_sizes(self) -> list[tuple[Shard, Key]]:
        return self._of_sizes(lambda size: size != self._memory.shard.size)

    def _of_sizes(self, is_wanted: Callable[[int], bool]) -> list[tuple[Shard, Key]]:
        """Returns what the ranks of groups of some sizes have in this domain and this folder."""
        found = [
            (shard, key) for shard, key in self._memory.of_all_shards() if is_wanted(shard.size)
        ]
        if self._writer is not None:
            found += folders.files_of_sizes(self._writer.directory, is_wanted)
        return found

    def _next_serial(self) -> int:
        return max(self._first_serial, serial_after([*self._memory.snapshots(), *self._files()]))

    def _report(self, serial: int) -> Report:
        snapshots, files = frozenset(self._memory.snapshots()), frozenset(self._files())
        due = frozenset() if self._writer is None else (self._writer.plan.due & snapshots) - files
        return Report(serial, snapshots, files, due)

    def _taken_over(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"another job is saving checkpoints of {self._memory.name!r} under the same rank"
        )
