# SPDX-License-Identifier: Apache-2.0
"""Trains at several learning rates, and loads each batch once for all the trainers.

Usage: python sweep.py [fork|spawn|forkserver]    starts a server and three trainers
       python sweep.py serve DOMAIN TRAINERS       or start them yourself, in any order
       python sweep.py train DOMAIN RATE
"""

import multiprocessing
import os
import sys

import torch
from torch import nn
from torch.utils.data import Dataset

import tensorlease
from tensorlease.torch import DataLoader

EPOCHS = 4
RATES = 0.001, 0.03, 1.0


class Stripes(Dataset):
    """Each sample is a noisy image, whose label says which row is a little brighter."""

    def __len__(self):
        return 1024

    def __getitem__(self, index):
        image = torch.randn(8, 32, generator=torch.Generator().manual_seed(index))
        image[index % 8] += 0.7
        return image, index % 8


def serve(domain_name, trainers):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    loader = DataLoader(Stripes(), batch_size=64, shuffle=True, num_workers=1)
    domain = tensorlease.Domain(domain_name)
    tensorlease.serve(domain, "stripes", loader, trainers=int(trainers), epochs=EPOCHS, timeout=600)


def train(domain_name, rate):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(8 * 32, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=float(rate))
    with tensorlease.ServedLoader(tensorlease.Domain(domain_name), "stripes") as loader:
        for _ in range(EPOCHS):
            total = 0.0
            for images, labels in loader:  # The other trainers read the same memory.
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
        sys.stdout.write(f"rate {rate}: loss {total / len(loader):.3f} in epoch {loader.epoch}\n")


def sweep(method="spawn"):
    context, name = multiprocessing.get_context(method), f"sweep-{os.getpid()}"
    trainers = [context.Process(target=train, args=(name, rate)) for rate in RATES]
    for trainer in trainers:
        trainer.start()
    serve(name, len(trainers))
    for trainer in trainers:
        trainer.join()
    sys.exit(any(trainer.exitcode for trainer in trainers))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", name, trainers]:
            serve(name, trainers)
        case ["train", name, rate]:
            train(name, rate)
        case [] | ["fork" | "spawn" | "forkserver"]:
            sweep(*sys.argv[1:])
        case _:
            sys.exit(__doc__)
