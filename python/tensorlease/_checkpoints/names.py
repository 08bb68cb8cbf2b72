# SPDX-License-Identifier: Apache-2.0
"""The names of checkpoints, which are the same in a domain and in a folder.

They are a stored format, which docs/guides/checkpoints.md describes. Never change them.
"""

import re
from typing import NamedTuple, Self

_NUMBER = "(0|[1-9][0-9]*)"


class Key(NamedTuple):
    """Identifies one `save`, and is the same on every rank of a group.

    `serial` rises with each save, also across restarts. Keys thus sort from the oldest to the
    newest whatever their steps are, and a step that is saved twice has two keys.
    """

    serial: int
    step: int

    def __str__(self) -> str:
        return f"step-{self.step}-{self.serial}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(f"step-{_NUMBER}-{_NUMBER}", text)
        return cls(int(found[2]), int(found[1])) if found else None


class Shard(NamedTuple):
    """One rank's part of a job. A lone trainer is rank 0 of 1."""

    rank: int
    size: int

    def __str__(self) -> str:
        return f"rank-{self.rank}-of-{self.size}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = re.fullmatch(f"rank-{_NUMBER}-of-{_NUMBER}", text)
        return cls(int(found[1]), int(found[2])) if found else None
