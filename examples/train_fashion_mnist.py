# SPDX-License-Identifier: Apache-2.0
"""Trains a small network on Fashion-MNIST with torch's loader, with tensorlease's, or with both.

With --cache it shows each epoch's time with and without a CachedDataset. A cache saves only the
work of loading, and raw pixels in memory need none. So that mode first stores each image as a PNG,
and both of its runs read those.
"""

import argparse
import copy
import gzip
import io
import random
import struct
import sys
import time
from pathlib import Path

import torch
from torch import nn

import tensorlease.torch

LOADERS = {"torch": torch.utils.data.DataLoader, "tensorlease": tensorlease.torch.DataLoader}


def read_idx(path):
    data = bytearray(gzip.decompress(path.read_bytes()))
    if data[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return torch.frombuffer(data, dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)


class FashionMnist(torch.utils.data.Dataset):
    """Mirrors half of its images at random, so equal losses show equal random numbers too."""

    def __init__(self, folder):
        self.images = read_idx(folder / "train-images-idx3-ubyte.gz")
        self.labels = read_idx(folder / "train-labels-idx1-ubyte.gz").long()

    def __len__(self):
        return len(self.labels)

    def __getitems__(self, indices):
        images = self.images[indices] / 255
        mirrored = torch.rand(len(indices), 1, 1) < 0.5
        images = torch.where(mirrored, images.flip(2), images)
        return list(zip(images, self.labels[indices].tolist(), strict=True))


class PngImages(torch.utils.data.Dataset):
    """Decodes a PNG on every read, as a dataset of image files does. It needs Pillow."""

    def __init__(self, source, transform=None):
        from PIL import Image

        self.open, self.transform = Image.open, transform
        files = []
        for pixels in source.images:
            file = io.BytesIO()
            Image.fromarray(pixels.numpy()).save(file, "PNG", compress_level=1)
            files.append(file.getvalue())
        self.files = tensorlease.SharedList(zip(files, source.labels.tolist(), strict=True))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file, label = self.files[index]
        image = self.open(io.BytesIO(file))
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
        sample = pixels.view(image.height, image.width) / 255, label
        return self.transform(sample) if self.transform else sample


def mirror_at_random(sample):
    image, label = sample
    return image.flip(1) if random.random() < 0.5 else image, label


def with_and_without_cache(source, loaders):
    """Yields a title, a loader and a dataset for each run. Each cache starts empty."""
    try:
        uncached = PngImages(source, mirror_at_random)
    except ImportError as error:
        sys.exit(f"--cache needs Pillow: {error}")
    # The cached part must not be random, so the transform moves to the CachedDataset.
    decoding = copy.copy(uncached)
    decoding.transform = None
    for name in loaders:
        yield f"{name:<11}  uncached", name, uncached
        yield (
            f"{name:<11}  cached  ",
            name,
            tensorlease.torch.CachedDataset(decoding, mirror_at_random),
        )


def train(title, name, dataset, epochs):
    torch.manual_seed(0)
    loader = LOADERS[name](dataset, batch_size=64, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for epoch in range(1, epochs + 1):
        start, total = time.monotonic(), 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(loader))
        seconds = time.monotonic() - start
        print(f"{title:<11}  epoch {epoch}  loss {losses[-1]:.6f}  {seconds:.2f} s", flush=True)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", choices=[*LOADERS, "both"], default="both")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument(
        "--cache", action="store_true", help="train on PNGs, without and with a CachedDataset"
    )
    parser.add_argument(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="has the gzipped IDX files (default: that of Debian's dataset-fashion-mnist)",
    )
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        dataset = FashionMnist(options.data)
    except (OSError, EOFError, ValueError, RuntimeError, struct.error) as error:
        sys.exit(
            f"cannot read Fashion-MNIST: {error}\nInstall dataset-fashion-mnist, or give --data"
        )

    # The network is too small to gain from threads, which would compete with the workers.
    torch.set_num_threads(1)
    loaders = list(LOADERS) if options.loader == "both" else [options.loader]
    if options.cache:
        runs = with_and_without_cache(dataset, loaders)
    else:
        runs = [(name, name, dataset) for name in loaders]
    first, *others = (train(*run, options.epochs) for run in runs)
    if any(losses != first for losses in others):
        sys.exit("The losses differ.")
    if others:
        print("The losses are equal, to the last bit.")


if __name__ == "__main__":
    main()
