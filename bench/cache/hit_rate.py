# SPDX-License-Identifier: Apache-2.0
"""Measures the hits of a cache with room for half of a dataset, over shuffled epochs."""

from collections.abc import Callable
from functools import partial

import images
import loaders
import torch
from processes import fork, in_new_process
from rows import row
from torchvision.transforms.functional import pil_to_tensor

import tensorlease.torch

LATER_EPOCHS = 3


class Counted(images.Decoded):
    """This dataset counts its reads in all processes, so that no hit is taken on trust."""

    def __init__(self) -> None:
        super().__init__(images.decode_to_pil)
        self.reads = fork.Value("q")

    def __getitem__(self, index: int) -> images.Sample:
        with self.reads.get_lock():
            self.reads.value += 1
        return super().__getitem__(index)


class InLruCache(images.Uncached):
    """This dataset keeps the same pixels as `CachedDataset`, under the other policy."""

    def __init__(self, dataset: Counted, transform: Callable, capacity: int) -> None:
        super().__init__(dataset, transform)
        self.cache = tensorlease.Domain().cache("lru", capacity, policy="lru")

    def _decode(self, index: int) -> images.Sample:
        image, label = self.dataset[index]
        return pil_to_tensor(image), label

    def __getitem__(self, index: int) -> images.Sample:
        return self.transform(self.cache.get_or_compute(index, partial(self._decode, index)))


def percent_of_hits(make_dataset: Callable) -> float:
    """Returns the share of the reads after the first epoch that decoded nothing."""
    torch.manual_seed(0)
    source, capacity = Counted(), images.decoded_bytes() // 2
    dataset = make_dataset(source, images.small_crop, capacity=capacity)
    with loaders.ours().open(dataset, batch_size=16, shuffle=True) as loader:
        images.read_epoch(loader)
        first = source.reads.value
        for _ in range(LATER_EPOCHS):
            images.read_epoch(loader)
    stats = dataset.cache.stats()
    if stats.misses != source.reads.value or stats.bytes > capacity:
        raise AssertionError(f"{stats} does not fit {source.reads.value} decoded images")
    return 100 * (1 - (source.reads.value - first) / (LATER_EPOCHS * len(dataset)))


def half_size() -> dict:
    ours = in_new_process(percent_of_hits, tensorlease.torch.CachedDataset)
    references = [('the policy "lru"', in_new_process(percent_of_hits, InLruCache))]
    return row(ours, 100, "all reads", "%", 0.48, "higher", references)


CASES = {"half-size-hits": half_size}
