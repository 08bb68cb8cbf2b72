# SPDX-License-Identifier: Apache-2.0
"""A small trainer whose weights follow from its number of steps. As a program, it is one rank."""

import hashlib
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tensorlease.torch

WIDTH = 128
STEPS_AFTER_THE_KILLS = 20


def digest(tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


def digest_of(state):
    moments = (tensor for each in state["optimizer"]["state"].values() for tensor in each.values())
    return digest([*state["model"].values(), *moments, state["random"]])


def is_whole(step, state):
    return state["digest"] == (step, digest_of(state))


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Dropout(), torch.nn.Linear(WIDTH, 1)
        self._model = torch.nn.Sequential(*layers)
        self._optimizer = torch.optim.Adam(self._model.parameters())
        torch.manual_seed(1 + dist.get_rank() if dist.is_initialized() else 1)
        self.step = 0

    def resume(self, checkpoints):
        """Returns whether the checkpoint was whole."""
        if (found := checkpoints.load()) is None:
            return True
        self.step, state = found
        self._model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
        return is_whole(*found)

    def train(self):
        """Takes one step, and returns the state after it."""
        x = torch.randn(8, WIDTH)
        self._optimizer.zero_grad()
        (self._model(x) - x[:, :1]).square().mean().backward()
        if dist.is_initialized():
            for weight in self._model.parameters():
                dist.all_reduce(weight.grad)
        self._optimizer.step()
        self.step += 1
        state = {
            "model": self._model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "random": torch.get_rng_state(),
        }
        return state | {"digest": (self.step, digest_of(state))}


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def main(folder, undisturbed_steps):
    """Trains until it is killed, or for a few more steps if the folder has a file "finish"."""
    # Torchrun's store outlives the ranks, and Gloo would find the last ranks' addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    trainer = Trainer()
    if undisturbed_steps:
        states = (trainer.train() for _ in range(undisturbed_steps))
        say("finished", rank, *max(state["digest"] for state in states))
    else:
        place = tensorlease.Domain(), "run", folder, dist.group.WORLD
        checkpoints = tensorlease.torch.Checkpointer(*place)
        is_last = (folder / "finish").exists()
        was_whole = trainer.resume(checkpoints)
        say("resumed", os.getpid(), os.getppid(), trainer.step, was_whole)
        for number in range(STEPS_AFTER_THE_KILLS) if is_last else itertools.count():
            state = trainer.train()
            checkpoints.save(trainer.step, state)
            if number == 0:
                say("saved")
        say("finished", rank, *state["digest"])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
