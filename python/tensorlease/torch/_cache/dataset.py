# SPDX-License-Identifier: Apache-2.0
"""`CachedDataset`, and the indices that it caches."""

import hashlib
import operator
import os
import pickle
import warnings
from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch
from torch.utils import data

from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Cache
from tensorlease.torch._cache import samples
from tensorlease.torch._cache.store import Store


class CachedDataset(data.Dataset[Any]):
    """A dataset that loads each sample once, for all workers and epochs, and transforms it anew.

    Item `i` is `transform(dataset[i])`, where `dataset[i]` comes from a cache in shared memory
    after its first read. So `dataset` does the work that is the same in every epoch, such as
    decoding, and `transform` does what is random. Every read gets a private copy of the sample,
    which it may change in place. PIL images are stored as pixels.

    The cache keeps the first samples that fit, and the others are loaded on every read. It works
    with any loader and start method, and ends when no process has the dataset any more.

    Args:
        dataset: A map-style dataset whose samples can be pickled and do not change.
        transform: A function that takes one whole sample, such as the tuple `(image, label)`.
        capacity: The most bytes for the cache. The default is half of the memory limit, and such
            a cache also stops growing when memory gets short.
        name: Any text. All of a user's processes on this host that give this name share one
            cache, so their datasets must have the same samples.

    Raises:
        TypeError: `dataset` is not map-style. Reading a sample that cannot be pickled also raises
            this error.
        InvalidArgumentError: `name` is in use with another length or capacity.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | None = None,
        capacity: int | None = None,
        name: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                "CachedDataset needs a map-style dataset, whose samples have indices, but "
                f"{type(dataset).__name__} is not one"
            )
        if transform is not None and not callable(transform):
            raise TypeError(f"the transform is a function or None, not {transform!r}")
        if capacity is not None and not hasattr(capacity, "__index__"):
            raise TypeError(f"the capacity is an integer number of bytes or None, not {capacity!r}")
        if name is not None and not isinstance(name, str | os.PathLike):
            raise TypeError(f"the name is a string, a path or None, not {name!r}")
        if name == "":
            raise InvalidArgumentError("the name is empty; give None for a cache without a name")
        length = len(dataset) if isinstance(dataset, Sized) else None
        self._dataset = dataset
        self.transform = transform
        self._store = Store(capacity, None if name is None else os.fsdecode(name), length)

    @property
    def dataset(self) -> Any:
        """The dataset whose samples are cached."""
        return self._dataset

    @property
    def cache(self) -> Cache:
        """The `tensorlease.Cache` that has the samples, for its `stats` and `clear`."""
        return self._store.cache

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        key = self._key(index)
        packed = self._load(index) if key is None else self._store.get(key, self._load, index)
        return samples.unpack(packed, self.transform)

    def _key(self, index: Any) -> int | bytes | None:
        """Returns the key of an index in the cache, or None if its sample is not to be cached."""
        if type(index) is int or _is_integer(index):
            number = operator.index(index)
            # Only the dataset knows whether a negative index counts from an end, which may move.
            return number if number >= 0 or isinstance(self._dataset, Mapping) else None
        if (text := _describe(index)) is not None:
            # An index may be longer than a cache's longest key.
            return hashlib.sha256(text.encode()).digest()
        warnings.warn(
            f"CachedDataset does not cache reads with an index of type {type(index).__name__}; "
            "read one sample at a time, as a DataLoader with a batch_size or a batch_sampler does",
            RuntimeWarning,
            stacklevel=3,
        )
        return None

    def _load(self, index: Any) -> samples.Packed:
        dataset = self._dataset
        try:
            sample = dataset[index]
        except NotImplementedError:
            if not hasattr(dataset, "__getitems__"):
                raise
            (sample,) = dataset.__getitems__([index])
        try:
            return samples.pack(sample, self.cache.domain)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(
                f"cannot cache sample {index!r} of {type(dataset).__name__}, because it cannot be "
                f"pickled: {error}"
            ) from error


def _is_integer(index: object) -> bool:
    """An array of one element converts to an integer too, as does a bool, but selects a batch."""
    is_bool = isinstance(index, bool) or getattr(index, "dtype", None) is torch.bool
    if is_bool or getattr(index, "ndim", 0) != 0:
        return False
    try:
        operator.index(index)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def _describe(index: Any) -> str | None:
    """Returns unique text for a string, bytes, an integer or a tuple of those, or else None."""
    if isinstance(index, str):
        return str.__repr__(index)
    if isinstance(index, bytes):
        return bytes.__repr__(index)
    if isinstance(index, tuple):
        items = [*map(_describe, index)]
        return None if None in items else f"({','.join(map(str, items))})"
    return str(operator.index(index)) if _is_integer(index) else None
