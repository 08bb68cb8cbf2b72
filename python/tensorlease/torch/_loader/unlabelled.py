# SPDX-License-Identifier: Apache-2.0
"""Leaves out the label that torch's iterator gives each `next`, while no profiler runs.

Making that label takes a fifth of the time to receive a small batch.
"""

from typing import Any

from torch.autograd import profiler

from tensorlease._torch import compat

_Base = compat.BaseDataLoaderIter
_Stock = compat.MultiProcessingDataLoaderIter
# A tool may replace torch's `__next__`, before or after this module is imported.
_torchs_next = _Base.__next__ if compat.is_torchs_own(_Base.__next__) else None


class UnlabelledIterator(_Stock):  # type: ignore[misc, valid-type]
    """Torch's iterator, whose own `__next__` runs only if it has more to do than count a batch."""

    def __next__(self) -> Any:
        if (
            profiler._is_profiler_enabled
            or self._IterableDataset_len_called is not None
            or _Stock.__next__ is not _torchs_next
        ):
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch
