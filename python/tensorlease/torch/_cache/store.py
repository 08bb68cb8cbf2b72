# SPDX-License-Identifier: Apache-2.0
"""The cache of one `CachedDataset`: where it lives, how it is pickled, and when it is bypassed."""

import contextlib
import hashlib
import operator
import os
import pickle
import re
import time
import warnings
from collections.abc import Callable
from typing import Any

from tensorlease._errors import (
    DeadlineError,
    DomainError,
    InvalidArgumentError,
    LimitError,
    OutOfMemoryError,
)
from tensorlease._native import Cache, Domain
from tensorlease._serialization import transport
from tensorlease.torch._cache.samples import Packed

# A process waits this long for another that is loading the same sample, or has stopped.
_WAIT_SECONDS = 5.0
# After a stopped process has kept it from storing a sample, a process only reads for this long.
_READ_ONLY_SECONDS = 60.0
_TOKEN = os.urandom(6).hex()
_UNAVAILABLE = DeadlineError, LimitError, OutOfMemoryError


class Store:
    """Packed samples under keys. No shortage and no stopped process makes a read fail."""

    def __init__(
        self, capacity: int | None, name: str | None, length: int | None, handle: bytes = b""
    ) -> None:
        """`handle` is the pickle of a cache to use, if that cache still exists."""
        self._capacity, self._name, self._length = capacity, name, length
        self._read_only_until = 0.0
        cache = _find(handle) if name is None else _open_named(name, capacity, length)
        if cache is None:
            cache = _open(_own_domain(), transport.unique_name("dataset"), capacity)
        self.cache: Cache = cache

    def __reduce__(self) -> transport.Reduction:
        # Pickling the cache also keeps it alive for a process that is being started.
        return Store, (self._capacity, self._name, self._length, pickle.dumps(self.cache))

    def __deepcopy__(self, memo: object) -> "Store":
        """The deep copy of a dataset may be changed, so it cannot share the original's samples."""
        return Store(self._capacity, None, self._length)

    def get(self, key: int | bytes, load: Callable[[Any], Packed], index: object) -> Packed:
        """Returns what is stored under `key`, or else `load(index)`."""
        if self._read_only_until and time.monotonic() < self._read_only_until:
            return self._read(key) or load(index)
        # This has None while `load` runs, whose errors are never the cache's.
        loaded: list[Any] = []

        def compute() -> Packed:
            loaded.append(None)
            packed = loaded[-1] = load(index)
            return packed

        try:
            return self.cache._get_or_keep_copy(key, compute, _WAIT_SECONDS)  # type: ignore[no-any-return]
        except _UNAVAILABLE as error:
            if loaded and loaded[-1] is None:
                raise
            if isinstance(error, DeadlineError):
                self._read_only_until = time.monotonic() + _READ_ONLY_SECONDS
        packed: Packed = loaded[-1] if loaded else load(index)
        return packed

    def _read(self, key: int | bytes) -> Any:
        with contextlib.suppress(*_UNAVAILABLE):
            return self.cache.get(key)
        return None


def _find(handle: bytes) -> Cache | None:
    with contextlib.suppress(DomainError, DeadlineError):
        return pickle.loads(handle) if handle else None
    return None


def _own_domain() -> Domain:
    """Returns the domain of this process's caches without a name, where they crowd out no batch."""
    return Domain(f"datasets-{os.getpid()}-{_TOKEN}")


def _open(domain: Domain, name: str, capacity: int | None) -> Cache:
    if capacity is not None:
        # A cache that filled its domain could leave the job no memory at all.
        capacity = min(operator.index(capacity), domain.stats().capacity // 8 * 7)
    return domain.cache(name, capacity, policy="keep", temporary=True)


def _domain_name(name: str) -> str:
    """Returns a valid name for a domain, which shows the end of `name` and differs if it does."""
    readable = re.sub(r"[^\w.]+", "-", name).encode()[-48:].decode(errors="ignore").strip("-")
    return f"dataset-{readable}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"


def _open_named(name: str, capacity: int | None, length: int | None) -> Cache | None:
    """Opens the cache in the name's own domain. Returns None if a stopped process prevents that."""
    try:
        domain = Domain(_domain_name(name), timeout=_WAIT_SECONDS)
        # The first length lies in a cache of its own, where clearing the samples leaves it alone.
        first = domain.cache("length", 4096).get_or_compute(0, lambda: length, _WAIT_SECONDS)
        if first == length:
            return _open(domain, f"{length} samples", capacity)
        problem = f"it is in use for a dataset of length {first}, but this one has length {length}"
    except InvalidArgumentError as error:
        problem = str(error)
    except DeadlineError as error:
        message = f"the CachedDataset named {name!r} gets a cache of its own: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return None
    finally:
        # An error's traceback must not keep the domain, and so the name, in use.
        domain = None  # type: ignore[assignment]
    raise InvalidArgumentError(f"cannot use the name {name!r} for a CachedDataset: {problem}")
