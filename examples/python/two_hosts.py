# SPDX-License-Identifier: Apache-2.0
"""One host loads batches, and another trains on them.

Usage, with N being 0 on the loader's host and 1 on the trainer's:
    torchrun --nnodes=2 --node-rank=N --master-addr=LOADER_HOST two_hosts.py
"""

import torch
import torch.distributed as dist

import tensorlease
from tensorlease.distributed import relay
from tensorlease.torch import DataLoader


def load(batches: tensorlease.Queue) -> None:
    points = torch.randn(4096, 20)
    dataset = torch.utils.data.TensorDataset(points, (points.sum(dim=1) > 0).long())
    for batch in DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2):
        batches.put(batch)  # This waits while the trainer is behind.
    batches.close()


def train(batches: tensorlease.Queue) -> None:
    model = torch.nn.Linear(20, 2)
    for step, (points, labels) in enumerate(batches, 1):  # The batch is in shared memory.
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        model.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= 0.5 * parameter.grad
        if step % 16 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def main() -> None:
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    # The loader puts its batches in the default domain, so that put copies nothing.
    batches = tensorlease.Domain().queue("batches", capacity=4)
    with relay(batches, src=0):
        if dist.get_rank() == 0:
            load(batches)
        else:
            train(batches)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
