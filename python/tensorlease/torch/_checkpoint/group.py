# SPDX-License-Identifier: Apache-2.0
"""What each rank of a group has saved, and what follows from that for the others.

Each rank keeps one `Report` in the group's store, so a save needs no collective and waits for no
other rank. A report may be out of date, which only makes the others keep more. The newest
checkpoint that all ranks have reported is neither old nor incomplete to any rank, so none drops it.
"""

import pickle
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch.distributed as dist

from tensorlease._checkpoints.names import Key
from tensorlease._errors import InvalidArgumentError
from tensorlease._torch import compat


class Report(NamedTuple):
    """What one rank has, after it has finished or given up every save up to `serial`."""

    serial: int
    snapshots: frozenset[Key]
    files: frozenset[Key]
    due: frozenset[Key]
    """The rank has yet to write these snapshots."""

    def checkpoints(self) -> frozenset[Key]:
        return self.snapshots | self.files


def serial_after(keys: Iterable[Key]) -> int:
    """Returns a serial above those of `keys`. The clock sets it apart from keys that are unseen."""
    return max(time.time_ns() // 1000, max((key.serial + 1 for key in keys), default=0))


def common_to(sets: Iterable[frozenset[Key]]) -> list[Key]:
    return sorted(frozenset.intersection(*sets))


class Group:
    """The reports of a process group's ranks. Making it is a collective call."""

    def __init__(self, group: "dist.ProcessGroup", name: str, report: Report) -> None:
        self._group, self._name = group, name
        self._rank = dist.get_rank(group)
        names, reports = zip(*self.gather((name, report)), strict=True)
        if len(set(names)) > 1:
            raise InvalidArgumentError(f"the ranks name their checkpoints {sorted(set(names))}")
        self.serial: int = max(each.serial for each in reports)
        """This is the serial of the last save that this rank has begun."""
        self.reports: list[Report] = [each._replace(serial=self.serial) for each in reports]
        self.store_failure: str | None = None
        # A store can outlive a job's processes, so each start has its own keys.
        self._keys = [f"tensorlease/{self.serial}/{rank}" for rank in range(len(reports))]
        self._store = compat.process_group_store(group)
        self.announce(self.reports[self._rank])
        self.gather(None)  # Every key exists after this, so reading the reports never waits.

    def gather(self, value: object) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, group=self._group)
        return values

    def announce(self, report: Report) -> None:
        self.reports[self._rank] = report
        try:
            self._store.set(self._keys[self._rank], pickle.dumps(report))
        except dist.DistError as error:  # The rank that has the store may have finished first.
            self.store_failure = str(error)

    def refresh(self, own: Report) -> None:
        """Reads the other ranks' reports."""
        try:
            self.reports = [*map(pickle.loads, self._store.multi_get(self._keys))]
            self.store_failure = None
        except dist.DistError as error:
            self.store_failure = str(error)
        self.reports[self._rank] = own
        steps = dict(own.snapshots)
        for rank, report in enumerate(self.reports):
            for serial, step in report.snapshots:
                if steps.get(serial, step) != step:
                    raise InvalidArgumentError(
                        f"rank {rank} saved step {step} of {self._name!r} where rank {self._rank} "
                        f"saved step {steps[serial]}; every rank must save the same steps in turn"
                    )

    def newest_common_serial(self) -> int:
        common = common_to(map(Report.checkpoints, self.reports))
        return common[-1].serial if common else 0

    def oldest_needed_file(self, keep: int) -> int:
        common = common_to(report.files for report in self.reports)
        return common[-keep].serial if len(common) >= keep else 0

    def is_incomplete(self, key: Key) -> bool:
        """Returns whether a rank has passed a checkpoint and lacks it, so that it is of no use."""
        return any(
            key.serial <= each.serial and key not in each.checkpoints() for each in self.reports
        )

    def is_written_by_any(self, key: Key) -> bool:
        return any(key in each.due or key in each.files for each in self.reports)

    def has_slow_disk(self) -> bool:
        return any(len(each.due) > 1 for each in self.reports)

    def slowest_rank(self) -> int:
        return min(range(len(self.reports)), key=lambda rank: self.reports[rank].serial)
