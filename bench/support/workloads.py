# SPDX-License-Identifier: Apache-2.0
"""Describes what a loader loads, and reads and checks the batches that it delivers."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from mmap import PAGESIZE

import numpy as np
from processes import in_new_process
from torch import Tensor
from torch.utils.data import DataLoader, Dataset


class Repeated(Dataset):
    """This dataset repeats a few samples, for longer than any measurement lasts."""

    def __init__(self, samples, prepare=None, length=10**8):
        self.samples, self.prepare, self.length = samples, prepare, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.samples[index % len(self.samples)]
        return sample if self.prepare is None else self.prepare(sample)


def _read_array(array):
    values = array.ravel("K")
    return array.shape, values[:: PAGESIZE // values.itemsize].tobytes(), values.item(-1)


def read_pages(batch):
    """Returns the shape of each tensor or array in a batch, and a value from each of its pages."""
    kind = type(batch)
    if kind is Tensor:
        return _read_array(batch.numpy())
    if kind is list or kind is tuple:
        return list(map(read_pages, batch))
    if kind is dict or isinstance(batch, Mapping):
        return list(map(read_pages, batch.values()))
    if isinstance(batch, np.ndarray):
        return _read_array(batch)
    raise TypeError(f"cannot read the pages of a {kind.__name__}")


@dataclass
class Workload:
    dataset: Dataset
    batch_size: int | None
    collate_fn: Callable | None = None
    labels: Callable | None = None
    """If batches have random values, this reads the part that is the same in every run."""
    _expected: list = field(init=False)

    def __post_init__(self):
        # Freeing a batch in this process would move malloc's thresholds for every later trial.
        self._expected = in_new_process(self._read_a_period)

    @property
    def options(self):
        return {"batch_size": self.batch_size, "collate_fn": self.collate_fn}

    def _read(self, batch):
        pages = read_pages(batch)
        return pages if self.labels is None else self.labels(batch)

    def _read_a_period(self):
        """Reads batches with no workers, until they repeat. A dataset's own batches are alike."""
        period = 1
        if self.batch_size is not None:
            period = math.lcm(len(self.dataset.samples), self.batch_size) // self.batch_size
        batches = itertools.islice(DataLoader(self.dataset, **self.options), period)
        return [self._read(batch) for batch in batches]

    def check(self, batch, number):
        """Reads every page of a batch, and compares it with what torch gives with no workers."""
        if self._read(batch) != self._expected[number % len(self._expected)]:
            raise AssertionError(f"batch {number} is wrong")


def ready(samples, batch_size, collate_fn=None, **options):
    """Makes a workload of these samples, whose batches repeat after 11."""
    samples = list(itertools.islice(itertools.cycle(samples), 11 * batch_size))
    return Workload(Repeated(samples), batch_size, collate_fn, **options)
