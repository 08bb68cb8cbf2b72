# SPDX-License-Identifier: Apache-2.0
"""Draws a loader's indices, and knows when a signal handler has cost it some.

An exception ends every generator that it passes through, and the epoch would then end early with no
error. Torch's generators that run for each batch are therefore done here without one.
"""

import inspect
import itertools
from collections.abc import Iterator, Sized
from typing import Any, Self

from torch.utils.data import BatchSampler
from torch.utils.data.dataloader import _InfiniteConstantSampler

from tensorlease._signals import is_from_handler, is_interrupted
from tensorlease.torch._loader.journal import Journal

_BATCHING = BatchSampler.__iter__.__code__
_END = object()


class SamplerInterruptedError(Exception):
    """A signal handler raised inside the sampler, which may have lost its place."""


class _Raised:
    """Stands for the sampler's own error among the indices."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _is_own_batching(sampler: object, iterator: Any) -> bool:
    """Whether `iterator` is torch's generator of batches, over this very sampler, and is new."""
    return (
        getattr(iterator, "gi_code", None) is _BATCHING
        and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED
        and inspect.getgeneratorlocals(iterator)["self"] is sampler
    )


class Indices:
    """Gives what `iterator` would, which is `iter(sampler)`."""

    def __init__(self, journal: Journal, sampler: Any, iterator: Iterator[Any]) -> None:
        self._journal = journal
        self._is_batching = _is_own_batching(sampler, iterator)
        self._batcher = sampler
        self._sampler = sampler.sampler if self._is_batching else sampler
        self._size = sampler.batch_size if self._is_batching else 1
        self._fewest = self._size if self._is_batching and sampler.drop_last else 1
        self._source = None if self._is_batching else iterator
        if type(self._sampler) is _InfiniteConstantSampler:
            self._source = itertools.repeat(None)
        self._drawn: list[Any] = []
        self._given = 0
        self._error: BaseException | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        index = self._journal.once(Indices._draw, self)
        if index is _END:
            raise StopIteration
        if type(index) is _Raised:
            try:
                raise index.error
            finally:
                del index  # or else the error's traceback would keep the error
        return index

    def _draw(self) -> Any:
        if self._error is not None:
            return self._after_error(self._error)
        if self._source is None:
            self._source = iter(self._sampler)
        # Unless it drops the last, torch reads the size anew for each batch.
        if self._is_batching and not self._drawn and not self._batcher.drop_last:
            self._size = self._batcher.batch_size
        wanted = itertools.islice(self._source, self._size - len(self._drawn))
        try:
            # No handler runs here but inside the sampler's own code, and `+=` keeps what it got.
            self._drawn += wanted
        except BaseException as error:
            self._error = error
            del error
            if is_interrupted():
                raise
            return self._after_error(self._error)
        if (count := len(self._drawn)) < self._fewest:
            self._end_batching()
            return _END
        drawn, self._drawn = self._drawn, []
        self._given += count
        return drawn if self._is_batching else drawn[0]

    def _after_error(self, error: BaseException) -> Any:
        if not is_from_handler(error):
            raised = _Raised(error)
            self._end_batching()
            self._error = None
            return raised
        count = self._given + len(self._drawn)
        if not isinstance(self._sampler, Sized) or count != len(self._sampler):
            raise SamplerInterruptedError(
                f"a signal handler raised {error!r} inside this DataLoader's sampler, "
                f"a {type(self._sampler).__name__}, so the rest of the epoch is lost"
            )
        self._source, self._error = iter(()), None
        return self._draw()

    def _end_batching(self) -> None:
        """As torch's generator would have ended."""
        if self._is_batching:
            self._source, self._drawn = iter(()), []
