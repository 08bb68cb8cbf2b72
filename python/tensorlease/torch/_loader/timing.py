# SPDX-License-Identifier: Apache-2.0
"""Keeps the record of each loader's times, which `loader.stats()` and `tensorlease top` show.

A loader's totals lie in private memory. While the loader is in use, they continue in a record in a
domain, to which its workers add and which the command can read.
"""

import collections
import dataclasses
import functools
import os
import weakref
from typing import Any, Literal

from torch.utils import data

from tensorlease import _native
from tensorlease._errors import Error
from tensorlease._native import Domain, _LoaderRecord, _TrainerTimer
from tensorlease._serialization import transport
from tensorlease._serving import server
from tensorlease._signals import is_interrupted

# A domain has room for only so many named objects, and a program may keep thousands of loaders.
_MAX_IDLE_ROWS = 16
_MAX_NAMED_SUBSETS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoaderStats:
    """Where a loader's time has gone, over all its epochs in this process so far.

    Printing it gives a report of a few lines. The times are wall-clock seconds.

    - `dataset` is the name of the dataset's class, such as `Photos` or `Subset(Photos)`.
    - `batches` is how many batches the trainer has taken.
    - `dataset_seconds` is the time in the dataset, summed over the workers.
    - `collation_seconds` is the time in `collate_fn` and in sending its result, summed likewise.
    - `wait_seconds` is how long the trainer has waited for batches, and for workers to start.
    - `trainer_seconds` is the time that the trainer has spent between the batches of an epoch.
      Without workers, it includes the sampler's time.
    - `bytes_copied` counts the bytes of tensors and arrays that were copied after collation, into
      shared memory or out of it.
    - `slowest_index` is the index of the sample that took longest, and `slowest_seconds` is its
      time. A key that is no index is given as text. For an `IterableDataset`, this is the sample's
      position in its worker's epoch. Both are None if the dataset fetches whole batches in a
      `__getitems__` of its own.
    - `bottleneck` is the part that limits the rate once the workers have started: "dataset",
      "collation" or "trainer". It is "other" if the workers' times explain little of the wait, as
      with a slow sampler, and None before the first batch.
    """

    dataset: str
    batches: int
    dataset_seconds: float
    collation_seconds: float
    wait_seconds: float
    trainer_seconds: float
    bytes_copied: int
    slowest_index: int | str | None
    slowest_seconds: float | None
    bottleneck: Literal["dataset", "collation", "trainer", "other"] | None

    def __str__(self) -> str:
        lines = [
            f"{_printable(self.dataset)}: {self.batches} batches",
            f"fetching: {self.dataset_seconds:.3f} s in the dataset, "
            f"{self.collation_seconds:.3f} s in collation, {self.bytes_copied:,} bytes copied",
            f"trainer: {self.wait_seconds:.3f} s waiting, {self.trainer_seconds:.3f} s working",
        ]
        if self.slowest_seconds is not None:
            index = _printable(str(self.slowest_index))
            lines += [f"slowest sample: {index}, {self.slowest_seconds * 1e3:.3f} ms"]
        return "\n".join([*lines, f"bottleneck: {self.bottleneck or 'not known yet'}"])


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _name_of(dataset: object, depth: int = 0) -> str:
    name = type(dataset).__name__
    if issubclass(type(dataset), data.Subset) and depth < _MAX_NAMED_SUBSETS:
        return f"{name}({_name_of(vars(dataset).get('dataset'), depth + 1)})"
    return name


class LoaderTiming:
    """The times of one loader in one process."""

    def __init__(self, loader: Any) -> None:
        self._key, self._dataset_name = id(loader), _name_of(loader.dataset)
        self._start_again()

    def _start_again(self) -> None:
        self.id = transport.unique_name("loader")
        self._totals = _LoaderRecord(self.id, self._dataset_name)
        self._published: weakref.ref[_LoaderRecord] | None = None
        self._domain_name = ""
        self._pid = os.getpid()

    def _find_published(self) -> _LoaderRecord | None:
        # A forked child counts for itself, from zero.
        if self._pid != os.getpid():
            self._start_again()
        return None if self._published is None else self._published()

    def read(self) -> LoaderStats:
        return LoaderStats(**(self._find_published() or self._totals).read())

    def open(self, domain: Domain | None, worker_count: int) -> _LoaderRecord:
        """Returns the record for an epoch, which is published if there is a domain."""
        record = self._find_published()
        if domain is not None and (record is None or domain.name != self._domain_name):
            # The old record must write its counts back before the new one starts from them.
            record = None
            _idle_rows.pop(self._key, None)
            record = self._totals.publish(domain)
            self._published, self._domain_name = weakref.ref(record), domain.name
        # A row that outlasted its epoch would keep any other domain from ending.
        if record and domain is not None and domain._is_default() and self._key in _timings:
            _idle_rows.pop(self._key, None)
            _idle_rows[self._key] = record
            if len(_idle_rows) > _MAX_IDLE_ROWS:
                _idle_rows.popitem(last=False)
        record = record or self._totals
        record.set_workers(worker_count)
        return record

    def open_without_workers(self) -> _LoaderRecord:
        """Returns the record for an epoch. It makes no domain that the program has not named."""
        try:
            domain = server.served_domain.get()
            has_default = _native._has_default_domain() or os.environ.get("TENSORLEASE_DOMAIN")
            if domain is None and has_default and data.get_worker_info() is None:
                domain = _native._default_domain()
            return self.open(domain, 0)
        except Error:
            # Such a loader needs no domain, so only its row in `top` is lost.
            if is_interrupted():
                raise
        return self.open(None, 0)


# These are the published records of the loaders that were used last.
_idle_rows: collections.OrderedDict[int, _LoaderRecord] = collections.OrderedDict()
# Both tables have a loader's `id` as the key. Its own attributes would be pickled and copied.
_timings: dict[int, tuple[LoaderTiming, weakref.ref[Any], weakref.ref[Any]]] = {}

IDLE_TIMER = _TrainerTimer(_LoaderRecord("", ""))
"""The timer of a pool that has no workers. Nobody reads its record."""


def timing_of(loader: Any) -> LoaderTiming:
    """Returns the times of a loader, which last as long as the loader or one of its iterators."""
    if (key := id(loader)) not in _timings:
        timing = LoaderTiming(loader)
        # A signal handler can interrupt no callback that is written in C. Each one gets the
        # reference as its last argument, which `pop` takes for its default.
        forget = functools.partial(_timings.pop, key), functools.partial(_idle_rows.pop, key)
        references = weakref.ref(loader, forget[0]), weakref.ref(loader, forget[1])
        # Another thread may be starting the same loader.
        _timings.setdefault(key, (timing, *references))
    return _timings[key][0]
