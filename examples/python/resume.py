# SPDX-License-Identifier: Apache-2.0
"""A trainer that is killed twice, and goes on from its last step each time."""

import os
import signal
import sys

import torch

import tensorlease.torch

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
checkpoints = tensorlease.torch.Checkpointer(tensorlease.Domain(), "run", folder=sys.argv[1])

done = 0
if found := checkpoints.load():
    done, state = found
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"])
    print("resumed after step", done, flush=True)

for step in range(done + 1, 101):
    x = torch.randn(32, 1)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), 3 * x + 1).backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "random": torch.get_rng_state(),
    }
    checkpoints.save(step, state)
    if step in (30, 60):
        os.kill(os.getpid(), signal.SIGKILL)

print(f"y = {model.weight.item():.2f} x + {model.bias.item():.2f}")
