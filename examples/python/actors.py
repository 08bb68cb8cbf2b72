# SPDX-License-Identifier: Apache-2.0
"""Actors send rollouts to a learner through a queue, and pick up its weights from the catalog.

The task is to walk along a line to a goal, and the method is REINFORCE.

Usage: python actors.py [fork|spawn|forkserver]
"""

import contextlib
import multiprocessing
import os
import sys

import torch
from torch import nn
from torch.distributions import Categorical

import tensorlease
from tensorlease.torch import load_state_dict, publish_state_dict

ACTORS, UPDATES = 2, 60
WALKERS, STEPS, STRIDE = 64, 12, 0.2


def make_policy():
    """Returns a network that maps (position, goal) to the logits of left, stay and right."""
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))


def roll_out(policy):
    position, goal = 2 * torch.rand(2, WALKERS) - 1
    steps = []
    for _ in range(STEPS):
        seen = torch.stack([position, goal], dim=1)
        choice = Categorical(logits=policy(seen))
        action = choice.sample()
        before, position = position, position + STRIDE * (action - 1)
        reward = (goal - before).abs() - (goal - position).abs()
        steps.append((seen, action, choice.log_prob(action), reward))
    columns = map(torch.cat, zip(*steps, strict=True))
    rollout = dict(zip(("seen", "action", "log_prob", "reward"), columns, strict=True))
    return rollout | {"distance": (goal - position).abs().mean().item()}


def act(rank, rollouts):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    catalog = rollouts.domain.catalog()
    policy = make_policy()
    version = load_state_dict(catalog, "policy", policy)
    with contextlib.suppress(tensorlease.ClosedError):  # The learner closes the queue at its end.
        while True:
            if catalog.version("policy") > version:
                version = load_state_dict(catalog, "policy", policy)  # This copies nothing.
            rollouts.put(roll_out(policy) | {"version": version}, timeout=60)


def learn(rollouts):
    catalog = rollouts.domain.catalog()
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.03)
    publish_state_dict(catalog, "policy", policy)
    for update in range(UPDATES + 1):
        rollout = rollouts.get(timeout=60)
        if update % 10 == 0:
            print(f"weights {rollout['version']:2}: distance to goal {rollout['distance']:.2f}")
        # The ratio corrects for an actor whose weights were a few versions old.
        log_prob = Categorical(logits=policy(rollout["seen"])).log_prob(rollout["action"])
        ratio = (log_prob - rollout["log_prob"]).exp().clamp(max=2)
        optimizer.zero_grad()
        (-ratio * (rollout["reward"] - rollout["reward"].mean())).mean().backward()
        optimizer.step()
        publish_state_dict(catalog, "policy", policy)  # Training does not change this copy.


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(ACTORS)
    context = multiprocessing.get_context(sys.argv[1] if len(sys.argv) > 1 else "spawn")
    rollouts = tensorlease.Domain(f"actors-{os.getpid()}").queue("rollouts", capacity=ACTORS)
    actors = [context.Process(target=act, args=(rank, rollouts)) for rank in range(ACTORS)]
    for actor in actors:
        actor.start()
    try:
        learn(rollouts)
    finally:
        rollouts.close()
        for actor in actors:
            actor.join()
