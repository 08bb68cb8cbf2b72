# SPDX-License-Identifier: Apache-2.0
"""Decides when a worker's large arrays are made in the domain, so that sending copies nothing.

They always are while a `collate_fn` of the program's runs. Samples are mostly temporaries, which
would only take up shared memory. So the dataset's own code is covered only while its arrays turn
out to be sent as they are, as when the dataset makes the batches.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from tensorlease import _allocation, _native
from tensorlease._native import Domain

# A worker that keeps this much in the domain from one batch to the next is filling a cache. The
# dataset's limit is lower, so that its cache does not stop the collate function from being covered.
_MOST_KEPT_BYTES, _MOST_KEPT_BY_DATASET = 256 << 20, 128 << 20
# The dataset is no longer covered after this many batches in a row whose large arrays were all made
# elsewhere. A generator that holds its last batch stays covered, as leaving faults in a new heap.
_MOST_VAIN_BATCHES = 8


class BornShared:
    """The allocation of one worker. Only the thread of torch's loop may use it."""

    def __init__(self, domain: Domain, *, covers_dataset: bool) -> None:
        _native._keep_freed_pages()
        _allocation.hook_torch()
        self._allocating = _native._Allocating(domain, for_worker=True)
        self._is_open = self.covers_dataset = False
        self._vain_batches = 0
        if covers_dataset:
            self._cover_dataset()

    def cover(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns a function that calls `collate_fn`, and has it allocate in the domain."""
        if collate_fn is default_collate:  # `collate.py` stacks in the domain by itself.
            return collate_fn
        _allocation.hook_numpy()

        def collate_in_shared_memory(samples: Any) -> Any:
            self._open(_MOST_KEPT_BYTES)
            return collate_fn(samples)

        return collate_in_shared_memory

    def open_for_dataset(self) -> None:
        self._open(_MOST_KEPT_BY_DATASET)

    def _open(self, most_kept: int) -> None:
        """Allocates in the domain until `close`, unless too much has been kept there."""
        if not self._is_open and _native._private_block_bytes() < most_kept:
            self._is_open = True
            self._allocating.__enter__()

    def close(self) -> None:
        self._allocating.__exit__()
        self._is_open = False

    def learn(self, sender: _native._BatchSender) -> None:
        """Takes note of how the large arrays of the last batch were sent."""
        self._vain_batches = 0 if sender.has_claims else self._vain_batches + 1
        if self._vain_batches >= _MOST_VAIN_BATCHES:
            self.covers_dataset = False
        elif sender.has_missed and not self.covers_dataset:
            self._cover_dataset()

    def _cover_dataset(self) -> None:
        _allocation.hook_numpy()
        self.covers_dataset = True
