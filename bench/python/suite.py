# SPDX-License-Identifier: Apache-2.0
"""Compares the Python package with its peers. docs/reference/benchmarks.md has the methods."""

from functools import cache, partial

import links
import local_ray
import pages
import pools
import ray_store
import records
import rows
import sides
import torch
from links import DROP_IN, OURS
from ping_pong import SMALL, ping, pong
from processes import in_new_process
from rows import MICROSECONDS
from turns import interleave

IN_PLACE, ALLOCATING = "filled in place", "inside allocating()"
ICEORYX, RING, RAY = "iceoryx2", "shared_memory ring", "Ray"
STRATEGIES = ("file_descriptor", "file_system")

BATCH = (64, 3, 224, 224)
# These are the shapes of a detection batch: 7 annotations for each of 16 images, and 2 tensors for
# the whole batch.
MANY = [(12, 4), (12,), (12,), (12,), (1,), (2,), (2,)] * 16 + [(16, 2), (16,)]


def torch_links(label="", **options):
    return {
        f"torch {kind}, {strategy}{label}": partial(
            links.multiprocessing_queues, "torch.multiprocessing", strategy, simple, **options
        )
        for kind, simple in (("Queue", False), ("SimpleQueue", True))
        for strategy in STRATEGIES
    }


def all_links(example):
    size = links.packed_size(example)
    return {
        OURS: links.native,
        DROP_IN: partial(links.multiprocessing_queues, "tensorlease.multiprocessing"),
        **torch_links(),
        ICEORYX: partial(links.Iceoryx2, size),
        RING: partial(links.SharedMemoryRing, size),
    }


def with_ray(timer, least):
    """Times Ray after the other sides, because its daemons use the CPU even while it is idle."""

    def measure():
        with ray_store.actor() as (ray, receiver):
            return interleave({RAY: partial(timer, ray, receiver)}, least)

    # Once a process has run Ray, the children that it forks can crash in Ray's library.
    return in_new_process(measure) if local_ray.may_run() else {}


@cache
def hand_offs():
    """Returns each side's seconds for a tensor to go one way."""
    example = torch.ones(SMALL)
    trips = sides.compare({n: (link, ping, pong) for n, link in all_links(example).items()}, 20)
    trips |= with_ray(lambda *ray: ray_store.time_round_trips(*ray[:2], example, ray[2]), 20)
    return {name: seconds / 2 for name, seconds in trips.items()}


def make_message(shapes, empty, number):
    if isinstance(shapes, list):
        return [empty(shape).fill_(number) for shape in shapes]
    return empty(shapes).fill_(number)


def produce(make, in_place, end, count):
    empty = end.empty if in_place else torch.empty
    for number in range(count):
        end.send(make(empty, number))


def produce_allocating(make, end, count):
    for number in range(count):
        with end.allocating():
            message = make(torch.empty, number)
        end.send(message)
        del message


def consume(end, count):
    for number in range(count):
        pages.check(end.receive(), number)


def streams(shapes, least, more_sides=()):
    """Returns each side's seconds per message, for a stream of newly made messages."""
    make = partial(make_message, shapes)
    private = all_links(make(torch.empty, 0))
    compared = {n: (link, partial(produce, make, False), consume) for n, link in private.items()}
    times = sides.compare(compared | dict(more_sides), least)
    return times | with_ray(lambda *ray: ray_store.time_stream(*ray[:2], make, ray[2]), least)


@cache
def batch_streams():
    by_torch = torch_links(", in place", empty=links.empty_shared_by_torch)
    make = partial(make_message, BATCH)
    more = {
        name: (link, partial(produce, make, True), consume)
        for name, link in {IN_PLACE: links.native, **by_torch}.items()
    }
    more[ALLOCATING] = links.native, partial(produce_allocating, make), consume
    return streams(BATCH, 8, more)


def best_of_torch(times, in_place=False):
    names = [n for n in times if n.startswith("torch") and (in_place or "in place" not in n)]
    return min(names, key=times.get)


def row(times, ours, peer, target, references, unit):
    """Makes a row. A time must be at most `target` times the peer's, and a rate at least that."""
    is_time = unit == MICROSECONDS
    figures = {name: seconds * 1e6 if is_time else 1 / seconds for name, seconds in times.items()}
    better, others = "lower" if is_time else "higher", [(n, figures[n]) for n in references]
    return rows.row(figures[ours], figures[peer], peer, unit, target, better, others)


def against_torch(times, ours, target, unit="/s", in_place=False):
    others = [name for name in (OURS, DROP_IN, ICEORYX, RING, RAY) if name in times.keys() - {ours}]
    peer = best_of_torch(times, in_place)
    return row(times, ours, peer, target, [] if in_place else others, unit)


def allocating_row():
    """Both sides run `torch.empty`. Torch's private call for shared memory is a reference."""
    times = batch_streams()
    references = [OURS, min((n for n in times if n.endswith(", in place")), key=times.get)]
    return row(times, ALLOCATING, best_of_torch(times), 10, references, "/s")


def against_faster_fifo(make):
    times = records.streams(make)
    peer = min(records.FASTER_FIFO, key=times.get)
    return row(times, OURS, peer, 4, [name for name in times if name not in (OURS, peer)], "/s")


@cache
def pool_results(task):
    """Returns the seconds per result of each kind of pool, all of which take turns."""
    consume = partial(pools.consume, task)
    compared = {}
    for kind in "Pool", "executor":
        compared[kind] = partial(pools.Workers, DROP_IN, kind), consume
        # Torch's sharing strategy does not affect numpy arrays.
        for strategy in STRATEGIES if task is pools.make_tensor else STRATEGIES[:1]:
            link = partial(pools.Workers, "torch.multiprocessing", kind, strategy)
            compared[f"torch {kind}, {strategy}"] = link, consume
    return sides.compare(compared, 8)


def pool_row(kind, task, target):
    times = {name: seconds for name, seconds in pool_results(task).items() if kind in name}
    return against_torch(times, kind, target)


CASES = {
    "handoff-vs-torch": lambda: against_torch(hand_offs(), OURS, 1 / 30, MICROSECONDS),
    "handoff-vs-iceoryx2": lambda: row(hand_offs(), OURS, ICEORYX, 1, [], MICROSECONDS),
    "handoff-drop-in": lambda: row(hand_offs(), DROP_IN, OURS, 2, [], MICROSECONDS),
    "dataclasses": lambda: against_faster_fifo(records.make_dataclass),
    "nested-dataclasses": lambda: against_faster_fifo(records.make_nested),
    "numpy-scalars": lambda: against_faster_fifo(records.make_scalars),
    "drop-in-4kib": lambda: against_torch(streams(SMALL, 50), DROP_IN, 8),
    "drop-in-38mb": lambda: against_torch(batch_streams(), DROP_IN, 1.4),
    "in-place-38mb": lambda: against_torch(batch_streams(), IN_PLACE, 10, in_place=True),
    "allocating-38mb": allocating_row,
    "114-tensors": lambda: against_torch(streams(MANY, 4), OURS, 20),
    "pool-16mib-arrays": lambda: pool_row("Pool", pools.make_array, 3),
    "executor-16mib-arrays": lambda: pool_row("executor", pools.make_array, 3),
    "pool-16mib-tensors": lambda: pool_row("Pool", pools.make_tensor, 1.4),
    "executor-16mib-tensors": lambda: pool_row("executor", pools.make_tensor, 1.4),
}

if __name__ == "__main__":
    rows.main(CASES)
