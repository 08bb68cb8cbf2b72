# SPDX-License-Identifier: Apache-2.0
"""Hogwild: several processes train one model in shared memory, with no locks.

Usage: python hogwild.py [fork|spawn|forkserver]
"""

import sys

import torch
from torch import nn

import tensorlease.multiprocessing as mp  # This replaces torch.multiprocessing.


def make_batch(size):
    """Returns points in a square, labelled by whether they lie in a disc."""
    points = 2 * torch.rand(size, 2) - 1
    return points, (points.norm(dim=1) < 0.8).long()


def accuracy(model):
    points, labels = make_batch(5000)
    return (model(points).argmax(dim=1) == labels).float().mean().item()


def train(rank, model):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(500):
        points, labels = make_batch(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()  # This writes the weights that every process reads.


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).share_memory()
    print(f"accuracy before: {accuracy(model):.3f}")
    method = sys.argv[1] if len(sys.argv) > 1 else "spawn"
    mp.start_processes(train, args=(model,), nprocs=2, start_method=method)
    print(f"accuracy after: {accuracy(model):.3f}")  # Only the children trained.
