# SPDX-License-Identifier: Apache-2.0
"""Measures the second epoch over JPEG photographs that are augmented at random."""

import time
from collections.abc import Callable
from functools import cache, partial

import images
import loaders
import torch
import turns
from processes import in_new_process
from rows import row

import tensorlease.torch

ROUNDS = 9
"""An epoch is short, and its rate can move by a fifth between trials."""
BATCH_SIZE = 64
KINDS = {
    "pil": (images.decode_to_pil, images.augment_pil),
    "tensors": (images.decode_to_tensor, images.augment_tensor),
}

OURS = "ours"
FULL_DICT = "a full private dict"
UNDER_TORCH = "our cache under torch's loader"


def in_full_dict(dataset: images.Decoded, transform: Callable) -> images.InPrivateDict:
    return images.InPrivateDict(dataset, transform).filled()


def second_epoch(kind: str, make_dataset: Callable, loader_side: loaders.Side) -> tuple[float]:
    """Returns the images a second, with the time to start and stop the epoch's workers."""
    torch.manual_seed(0)
    decode, augment = KINDS[kind]
    dataset = make_dataset(images.Decoded(decode), augment)
    with loader_side.open(dataset, batch_size=BATCH_SIZE, shuffle=True) as loader:
        images.read_epoch(loader)
        start = time.monotonic()
        images.read_epoch(loader)
        return (len(dataset) / (time.monotonic() - start),)


@cache
def fastest_of_torch() -> loaders.Side:
    """Both kinds of images make the same batches, so one kind chooses the settings for both."""
    sides = [side for side in loaders.ours_and_stock() if side.family in loaders.TORCH]
    return max(sides, key=lambda side: in_new_process(second_epoch, "pil", images.Uncached, side))


@cache
def measure(kind: str) -> tuple[str, dict[str, float]]:
    """Returns the name of torch's side, and the rate of each side."""
    images.jpegs()  # Every trial inherits the files.
    stock = fastest_of_torch()
    sides = {
        OURS: (tensorlease.torch.CachedDataset, loaders.ours()),
        FULL_DICT: (in_full_dict, loaders.ours()),
        stock.name: (images.Uncached, stock),
    }
    (rates,) = turns.take_turns(
        sides, ROUNDS, lambda name: in_new_process(second_epoch, kind, *sides[name])
    )
    (rates[UNDER_TORCH],) = in_new_process(
        second_epoch, kind, tensorlease.torch.CachedDataset, stock
    )
    return stock.name, rates


def against_stock(kind: str) -> dict:
    stock, rates = measure(kind)
    references = [(UNDER_TORCH, rates[UNDER_TORCH])]
    return row(rates[OURS], rates[stock], stock, "images/s", 2, "higher", references)


def against_dict(kind: str) -> dict:
    _, rates = measure(kind)
    return row(rates[OURS], rates[FULL_DICT], FULL_DICT, "images/s", 0.9, "higher")


CASES = {
    f"epoch-{kind}{suffix}": partial(case, kind)
    for kind in KINDS
    for suffix, case in (("", against_stock), ("-vs-dict", against_dict))
}
