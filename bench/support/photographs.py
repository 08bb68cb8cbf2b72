# SPDX-License-Identifier: Apache-2.0
"""Makes the workload of JPEG photographs, which are decoded and augmented as for ImageNet."""

import io
from pathlib import Path

from PIL import Image
from torchvision import transforms
from workloads import Repeated, Workload

FOLDER = Path("/usr/share/backgrounds/mate/nature")

augment = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def _at_imagenet_size(path):
    with Image.open(path) as picture, io.BytesIO() as jpeg:
        picture.thumbnail((500, 500))
        picture.save(jpeg, "JPEG", quality=95)
        return jpeg.getvalue()


def jpegs():
    paths = sorted(FOLDER.glob("*.jpg"))
    if not paths:
        raise FileNotFoundError(f"{FOLDER} has no photographs; install mate-backgrounds")
    return [_at_imagenet_size(path) for path in paths]


def decode_and_augment(sample):
    jpeg, label = sample
    return augment(Image.open(io.BytesIO(jpeg)).convert("RGB")), label


def labels_of(batch):
    return batch[1].tolist()


def workload():
    samples = [(jpeg, label) for label, jpeg in enumerate(jpegs())]
    return Workload(Repeated(samples, decode_and_augment), 64, labels=labels_of)
