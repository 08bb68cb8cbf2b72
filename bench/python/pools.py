# SPDX-License-Identifier: Apache-2.0
"""Defines the pools that are compared, and their tasks, which return 16 MiB each."""

import importlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import util

import numpy as np
import pages
import torch
from processes import end_with_parent

WORKERS = 2
_FLOATS = 4 << 20


def make_array(number):
    return np.full(_FLOATS, number, np.float32)


def make_tensor(number):
    return torch.full((_FLOATS,), number, dtype=torch.float32)


class Workers:
    """This link has one end, which is the lazy `map` of a `Pool` or of a `ProcessPoolExecutor`."""

    def __init__(self, module, kind, strategy="file_descriptor"):
        mp = importlib.import_module(module)
        mp.set_sharing_strategy(strategy)
        self._context, self._kind = mp.get_context("fork"), kind

    def open(self, _index):
        if self._kind == "Pool":
            self._pool = self._context.Pool(WORKERS, end_with_parent)
            return self._pool.imap
        executor = ProcessPoolExecutor(WORKERS, self._context, end_with_parent)
        # A child of multiprocessing joins its own children before it would shut an executor down.
        util.Finalize(None, executor.shutdown, exitpriority=20)
        return executor.map


def consume(task, lazy_map, count):
    for number, result in enumerate(lazy_map(task, range(count))):
        pages.check(result, number)
