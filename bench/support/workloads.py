# SPDX-License-Identifier: Apache-2.0
"""Makes the loaders' datasets. Every sample carries its index, so that order can be checked."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

PHOTOGRAPHS = Path("/usr/share/backgrounds/mate/nature")


class Repeated(Dataset):
    """This dataset repeats a few samples, for longer than any measurement lasts."""

    def __init__(self, samples, prepare=None, length=10**8):
        self.samples, self.prepare, self.length = samples, prepare, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = self.samples[index % len(self.samples)]
        return sample if self.prepare is None else (self.prepare(sample[0]), sample[1])


@dataclass
class Workload:
    dataset: Repeated
    batch_size: int
    last_label: Callable
    """Reads the label of a batch's last sample, which is its place in `dataset.samples`."""
    collate_fn: Callable | None = None

    def check(self, batch, number):
        expected = ((number + 1) * self.batch_size - 1) % len(self.dataset.samples)
        if self.last_label(batch) != expected:
            raise AssertionError(f"batch {number} is wrong")


def images():
    samples = [(torch.rand(3, 224, 224), label) for label in range(67)]
    return Workload(Repeated(samples), 64, lambda batch: batch[1][-1].item())


def tokens():
    keys = "input_ids", "attention_mask", "token_type_ids", "labels"
    samples = [{key: torch.full((512,), label) for key in keys} for label in range(1021)]
    return Workload(Repeated(samples), 16, lambda batch: batch["labels"][-1, -1].item())


def collate_detections(samples):
    pictures, targets = zip(*samples, strict=True)
    return torch.stack(pictures), list(targets)


def detection():
    def sample(label):
        objects = 1 + label % 20
        return torch.randint(256, (3, 224, 224), dtype=torch.uint8), {
            "boxes": torch.rand(objects, 4),
            "labels": torch.randint(80, (objects,)),
            "area": torch.rand(objects),
            "iscrowd": torch.zeros(objects, dtype=torch.int64),
            "image_id": torch.tensor([label]),
            "orig_size": torch.tensor([480, 640]),
            "size": torch.tensor([224, 224]),
        }

    def last_label(batch):
        return batch[1][-1]["image_id"].item()

    return Workload(Repeated([sample(n) for n in range(67)]), 16, last_label, collate_detections)


_augment = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def decode_and_augment(jpeg):
    return _augment(Image.open(io.BytesIO(jpeg)).convert("RGB"))


def photographs():
    def at_imagenet_size(path):
        with Image.open(path) as picture, io.BytesIO() as jpeg:
            picture.thumbnail((500, 500))
            picture.save(jpeg, "JPEG", quality=95)
            return jpeg.getvalue()

    paths = sorted(PHOTOGRAPHS.glob("*.jpg"))
    if not paths:
        raise FileNotFoundError(f"{PHOTOGRAPHS} has no photographs; install mate-backgrounds")
    samples = [(at_imagenet_size(path), label) for label, path in enumerate(paths)]
    return Workload(Repeated(samples, decode_and_augment), 64, lambda batch: batch[1][-1].item())
