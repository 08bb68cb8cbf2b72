# SPDX-License-Identifier: Apache-2.0
"""Runs the scenes one after another, and prints each scene's signals, work and faults."""

import argparse
import collections
import faulthandler
import gc
import random
import sys
import time

import torch

import tensorlease
from storm import caches, catalog, loaders, pools, queues
from storm.ledger import FAULTS, Faults
from storm.supervisor import BecomeActor, Supervisor

SCENES = queues.SCENES | catalog.SCENES | caches.SCENES | pools.SCENES | loaders.SCENES
_FAULTS_SHOWN = 3


def _parse():
    parser = argparse.ArgumentParser("scripts/storm", description=sys.modules["storm"].__doc__)
    parser.add_argument("--signals", type=int, default=10_000, help="in all (default: 10000)")
    parser.add_argument("--seed", type=int, default=1, help="(default: 1)")
    parser.add_argument("--scene", action="append", choices=SCENES, help="(default: all)")
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds without progress that are a wedge"
    )
    return parser.parse_args()


def _channels_and_other_members(stats):
    return [*stats.queues, *stats.topics, *stats.caches, *stats.members[1:]]


def _check_leaks(domain, faults, patience):
    try:
        domain.check_no_leaks(patience)
    except tensorlease.LeakError as error:
        faults.add("leaked", str(error))
    deadline = time.monotonic() + patience
    while left := _channels_and_other_members(domain.stats()):
        if time.monotonic() > deadline:
            faults.add("leaked", str(left))
            return
        time.sleep(0.01)


def _run_scene(name, signals, options):
    """Runs a scene. Returns the counts of the supervisor's actions and of work, and the faults."""
    scene, faults = SCENES[name](), Faults()
    chance = random.Random(f"{options.seed} {name}")
    supervisor = Supervisor(scene.actors, faults, chance, options.patience)
    supervisor.run(signals)
    if "wedged" not in faults.count():
        scene.audit(faults)
    work = {
        "handlers raised": sum(actor.raised for actor in scene.actors),
        "steps": sum(actor.progress for actor in scene.actors),
    }
    return supervisor.actions, collections.Counter(work), faults


def _describe(actions, work, found):
    kinds = ", ".join(f"{count} {action}" for action, count in sorted(actions.items()))
    done = ", ".join(f"{count} {what}" for what, count in work.items())
    faults = ", ".join(f"{found[kind]} {kind}" for kind in FAULTS)
    return f"{actions.total()} signals ({kinds}); {done}; {faults}"


def main():
    options = _parse()
    faulthandler.enable()
    # If torch had used its thread pool before a fork, the child would hang in that pool.
    torch.set_num_threads(1)
    domain = tensorlease.Domain()
    gc.freeze()
    names = options.scene or list(SCENES)
    totals = [collections.Counter() for _ in range(3)]
    start = time.monotonic()
    for number, name in enumerate(names):
        actions, work, faults = _run_scene(name, (options.signals + number) // len(names), options)
        _check_leaks(domain, faults, options.patience)
        counts = actions, work, faults.count()
        print(f"{name}: {_describe(*counts)}", flush=True)
        for text in faults.read()[:_FAULTS_SHOWN]:
            print(f"  {text}")
        for total, count in zip(totals, counts, strict=True):
            total.update(count)
    print(f"all, in {time.monotonic() - start:.0f} s: {_describe(*totals)}")
    return 1 if totals[-1] else 0


try:
    sys.exit(main())
except BecomeActor as child:
    run_actor = child.run_actor
run_actor()
