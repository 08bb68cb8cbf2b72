# SPDX-License-Identifier: Apache-2.0
"""Defines a dataset of JPEG photographs, its transforms, and the ways to read it without ours."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import photographs
import torch
import torchvision
from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import v2
from workloads import Repeated, read_pages

LENGTH = 1024

Sample = tuple[Any, int]
"""A decoded image, and its index in the dataset as its label."""

jpegs = cache(photographs.jpegs)


def decode_to_pil(jpeg: bytes) -> Image.Image:
    return Image.open(io.BytesIO(jpeg)).convert("RGB")


def decode_to_tensor(jpeg: bytes) -> torch.Tensor:
    return torchvision.io.decode_jpeg(torch.frombuffer(bytearray(jpeg), dtype=torch.uint8))


class Decoded(Dataset):
    """This dataset decodes a photograph on every read."""

    def __init__(self, decode: Callable[[bytes], Any]) -> None:
        self._jpegs = Repeated(jpegs(), decode)

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> Sample:
        return self._jpegs[index], index


def decoded_bytes() -> int:
    """Returns the size of the dataset's pixels, at 3 bytes each."""
    sizes = [Image.open(io.BytesIO(jpeg)).size for jpeg in jpegs()]
    return sum(3 * w * h for w, h in (sizes[index % len(sizes)] for index in range(LENGTH)))


@dataclass
class OnImage:
    """This transform of a sample changes the image, and keeps the label."""

    change: Callable

    def __call__(self, sample: Sample) -> Sample:
        image, label = sample
        return self.change(image), label


augment_pil = OnImage(photographs.augment)
augment_tensor = OnImage(
    v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
)
small_crop = OnImage(v2.Compose([v2.RandomCrop(64), v2.PILToTensor()]))
"""This transform is for the cases that do not measure time, as it takes little time or memory."""


class Uncached(Dataset):
    def __init__(self, dataset: Dataset, transform: Callable) -> None:
        self.dataset, self.transform = dataset, transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        return self.transform(self.dataset[index])


class InPrivateDict(Uncached):
    """Each process that reads this dataset keeps the decoded samples in a dict of its own."""

    def __init__(self, dataset: Dataset, transform: Callable) -> None:
        super().__init__(dataset, transform)
        self._samples: dict[int, Sample] = {}

    def filled(self) -> "InPrivateDict":
        self._samples = {index: self.dataset[index] for index in range(len(self))}
        return self

    def __getitem__(self, index: int) -> Sample:
        if index not in self._samples:
            self._samples[index] = self.dataset[index]
        return self.transform(self._samples[index])


def read_epoch(loader: Iterable, expected: Iterable[int] = range(LENGTH)) -> None:
    """Reads every page of every batch, and checks that each expected sample came once."""
    labels = []
    for batch in loader:
        read_pages(batch)
        labels += photographs.labels_of(batch)
    if sorted(labels) != sorted(expected):
        raise AssertionError("an epoch did not have each of its samples once")
