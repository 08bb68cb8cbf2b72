# SPDX-License-Identifier: Apache-2.0
"""Defines datasets and checks for the loader's tests. Spawned workers can import this module."""

import multiprocessing
import os
import random
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from support import wait_until
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import tensorlease

more_workers_than_cores = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Mapped(Dataset):
    def __init__(self, sample, length):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class MappedInBulk(Mapped):
    def __getitems__(self, indices):
        return [self.sample(index) for index in reversed(indices)]


class Streamed(IterableDataset):
    """This iterable dataset gives fewer items in each later worker."""

    def __init__(self, sample, length):
        self.sample, self.length = sample, length

    def __iter__(self):
        worker = get_worker_info().id
        return map(self.sample, range(100 * worker, 100 * worker + self.length // (1 + worker)))


class Counting(Dataset):
    """Each copy of this dataset counts its calls, so a new worker starts again from 1."""

    calls = 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


def draws(index):
    worker = get_worker_info()
    return index, worker.id, worker.seed, torch.rand(2), random.random(), np.random.rand(2)


def pid(_index):
    return os.getpid()


def block(index):
    return torch.full((1 << 16,), index)


def stuck_after_the_first(index):
    time.sleep(600 if index else 0)
    return os.getpid()


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == stock.dtype and torch.equal(ours, stock)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, stock, strict=True)
    elif isinstance(ours, Mapping):
        assert_same(list(ours.items()), list(stock.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    else:
        assert ours == stock


def is_alive(process_id):
    try:
        status = Path(f"/proc/{process_id}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return "State:\tZ" not in status


def place_of(array):
    """Returns the file and the offset of an array's memory, which are the same in each process."""
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return f"{int(offset, 16) + address - start} in {inode}"
    raise AssertionError("the array is not mapped")


def descriptor_count():
    return len(os.listdir("/proc/self/fd"))


def worker_count():
    return len(multiprocessing.active_children())


def held_bytes():
    return tensorlease.Domain().stats().held.bytes


def wait_for_workers(count):
    wait_until(lambda: worker_count() == count)
