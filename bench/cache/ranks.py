# SPDX-License-Identifier: Apache-2.0
"""Measures the memory that a cached dataset takes in 2 ranks with 2 workers each."""

import contextlib
import os
from collections.abc import Callable
from functools import partial

import images
import loaders
import turns
from processes import Worker, call_all
from rows import row
from torch.utils.data import DistributedSampler
from usage import memory, process_tree

import tensorlease.torch

RANKS = 2
EPOCHS = 3
ROUNDS = 3

OURS, NO_CACHE, DICTS = "ours", "no cache", "a dict in each worker"


class Rank:
    def __init__(self, make_dataset: Callable, rank: int) -> None:
        dataset = make_dataset(images.Decoded(images.decode_to_pil), images.small_crop)
        self._sampler = DistributedSampler(dataset, RANKS, rank)
        # PSS counts only mapped pages, so the workers that filled the cache must stay alive.
        self._loader = tensorlease.torch.DataLoader(
            dataset,
            batch_size=16,
            sampler=self._sampler,
            num_workers=loaders.WORKERS,
            multiprocessing_context="forkserver",
            persistent_workers=True,
        )

    def read_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)
        images.read_epoch(self._loader, self._sampler)


def summed_pss(make_dataset: Callable) -> tuple[int]:
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Worker(partial(Rank, make_dataset, n))) for n in range(RANKS)]
        for epoch in range(EPOCHS):
            call_all(ranks, Rank.read_epoch, epoch)
        return (memory(process_tree()),)


def memory_of_ranks() -> dict:
    one_copy = images.decoded_bytes() / 1e6
    sides = {
        OURS: partial(tensorlease.torch.CachedDataset, name=f"bench-{os.getpid()}"),
        NO_CACHE: images.Uncached,
    }
    (pss,) = turns.take_turns(sides, ROUNDS, lambda name: summed_pss(sides[name]))
    (pss[DICTS],) = summed_pss(images.InPrivateDict)
    added = {name: (size - pss[NO_CACHE]) / 1e6 for name, size in pss.items()}
    return row(added[OURS], one_copy, "one copy", "MB", 1.1, references=[(DICTS, added[DICTS])])


CASES = {"ranks-memory": memory_of_ranks}
