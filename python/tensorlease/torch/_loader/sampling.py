# SPDX-License-Identifier: Apache-2.0
"""Draws a loader's indices, and detects when a signal handler has made the sampler lose some.

An exception ends every generator that it passes through, and the epoch would then end early with no
error. So this module does the work of torch's per-batch generators without using a generator.
"""

import inspect
import itertools
from collections.abc import Iterator, Sized
from typing import Any, Self

from torch.utils.data import BatchSampler

from tensorlease._signals import is_from_handler, is_interrupted
from tensorlease._torch import compat
from tensorlease.torch._loader.replay import EffectRecorder

_BATCH_GENERATOR_CODE = BatchSampler.__iter__.__code__
_END = object()


class SamplerInterruptedError(Exception):
    """A signal handler raised inside the sampler, which may have lost its place."""


class _RecordedError:
    """Holds the sampler's own error, so that the recorder can keep it as a result."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _is_stock_batching(sampler: object, iterator: Any) -> bool:
    """Returns whether `iterator` is torch's batch generator for `sampler`, and has not started."""
    return (
        getattr(iterator, "gi_code", None) is _BATCH_GENERATOR_CODE
        and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED
        and inspect.getgeneratorlocals(iterator)["self"] is sampler
    )


class IndexIterator:
    """Yields the same items as `iterator`, which is `iter(sampler)`, through the recorder."""

    def __init__(self, recorder: EffectRecorder, sampler: Any, iterator: Iterator[Any]) -> None:
        self._recorder, self._iterator = recorder, iterator
        self._is_batching = _is_stock_batching(sampler, iterator)
        self._batch_sampler = sampler
        self._sampler = sampler.sampler if self._is_batching else sampler
        self._size = sampler.batch_size if self._is_batching else 1
        self._min_size = self._size if self._is_batching and sampler.drop_last else 1
        self._source = None if self._is_batching else iterator
        if type(self._sampler) is compat.InfiniteConstantSampler:
            self._source = itertools.repeat(None)
        self._drawn: list[Any] = []
        self._yielded_count = 0
        self._error: BaseException | None = None

    def __getattr__(self, name: str) -> Any:
        """A program may ask the sampler's iterator for its own state, as for a checkpoint."""
        if name.startswith("__") or name == "_iterator":
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        index = self._recorder.once(IndexIterator._draw, self)
        if index is _END:
            raise StopIteration
        if type(index) is _RecordedError:
            try:
                raise index.error
            finally:
                del index  # The error's traceback would otherwise keep the error alive.
        return index

    def _draw(self) -> Any:
        if self._error is not None:
            return self._after_error(self._error)
        if self._source is None:
            self._source = iter(self._sampler)
        # Without `drop_last`, torch reads the batch size anew for each batch.
        if self._is_batching and not self._drawn and not self._batch_sampler.drop_last:
            self._size = self._batch_sampler.batch_size
        wanted = itertools.islice(self._source, self._size - len(self._drawn))
        try:
            # A handler can run only in the sampler's own code, and `+=` keeps the earlier items.
            self._drawn += wanted
        except BaseException as error:
            self._error = error
            del error
            if is_interrupted():
                raise
            return self._after_error(self._error)
        if (count := len(self._drawn)) < self._min_size:
            self._end_batching()
            return _END
        drawn, self._drawn = self._drawn, []
        self._yielded_count += count
        return drawn if self._is_batching else drawn[0]

    def _after_error(self, error: BaseException) -> Any:
        """Continues after `error` left the sampler. A handler's error is harmless at the end."""
        if not is_from_handler(error):
            raised = _RecordedError(error)
            self._end_batching()
            self._error = None
            return raised
        count = self._yielded_count + len(self._drawn)
        if not isinstance(self._sampler, Sized) or count != len(self._sampler):
            raise SamplerInterruptedError(
                f"a signal handler raised {error!r} inside this DataLoader's sampler, "
                f"a {type(self._sampler).__name__}, so the rest of the epoch is lost"
            )
        self._source, self._error = iter(()), None
        return self._draw()

    def _end_batching(self) -> None:
        """Yields no more batches, because torch's generator would have ended at this point."""
        if self._is_batching:
            self._source, self._drawn = iter(()), []
