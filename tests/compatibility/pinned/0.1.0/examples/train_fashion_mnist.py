# SPDX-License-Identifier: Apache-2.0
"""Trains a small network on Fashion-MNIST with torch's loader, with tensorlease's, or with both."""

import argparse
import gzip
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


def train(name, dataset, epochs):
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
        print(f"{name:<11}  epoch {epoch}  loss {losses[-1]:.6f}  {seconds:.2f} s", flush=True)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loader", choices=[*LOADERS, "both"], default="both")
    parser.add_argument("--epochs", type=int, default=3)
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
    if options.loader != "both":
        train(options.loader, dataset, options.epochs)
    elif train("torch", dataset, options.epochs) == train("tensorlease", dataset, options.epochs):
        print("The losses are equal, to the last bit.")
    else:
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
