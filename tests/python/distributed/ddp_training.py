# SPDX-License-Identifier: Apache-2.0
"""Trains under torchrun with each loader while a relay runs, and prints the weights."""

import json

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import tensorlease
import tensorlease.torch
from tensorlease.distributed import relay


class Noisy(data.Dataset):
    def __len__(self):
        return 101

    def __getitem__(self, index):
        return torch.full((8,), index / 100) + torch.randn(8), index % 3


def train(loader_type, on_step):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 3))
    sampler = data.DistributedSampler(Noisy())
    loader = loader_type(Noisy(), batch_size=8, sampler=sampler, num_workers=2)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
            on_step(model.module.weight.detach())
    return model.module.weight.tolist()


def main():
    dist.init_process_group("gloo")
    by_torch = train(data.DataLoader, lambda _: None)
    catalog = tensorlease.Domain().catalog()
    with relay(catalog, "weights", src=0) as running:
        if dist.get_rank() == 0:
            ours = train(tensorlease.torch.DataLoader, lambda w: catalog.publish("weights", w))
        else:
            ours = train(tensorlease.torch.DataLoader, lambda _: None)
            running.wait()
    print(json.dumps([by_torch, ours, catalog.get("weights").value.tolist()]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
