# SPDX-License-Identifier: Apache-2.0
"""Two producers fill batches in shared memory, and a trainer fits a line to them."""

import multiprocessing
import os

import torch

import tensorlease

PRODUCERS = 2


def produce(queue, seed):
    queue.begin_sending()  # From here on, the trainer also notices if this process is killed.
    torch.manual_seed(seed)
    for step in range(50):
        x = queue.domain.empty((64, 1), torch.float32).normal_()  # x is sent without a copy.
        y = 3 * x + 1  # y is in private memory, so put copies it once.
        queue.put({"x": x, "y": y, "step": step})  # This waits while 8 batches are unread.


def train(queue):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in queue:  # The loop ends when both producers have ended.
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
    print(f"y = {model.weight.item():.2f} x + {model.bias.item():.2f}")


if __name__ == "__main__":
    domain = tensorlease.Domain(f"pipeline-{os.getpid()}")
    queue = domain.queue("batches", capacity=8, senders=PRODUCERS)
    for seed in range(PRODUCERS):
        multiprocessing.Process(target=produce, args=(queue, seed)).start()
    train(queue)
