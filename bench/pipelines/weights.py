# SPDX-License-Identifier: Apache-2.0
"""Measures the memory and the loading time of 4 processes that run the same model."""

import contextlib
import ctypes
import gc
import statistics
import tempfile
import time
from functools import cache, partial
from operator import methodcaller

import local_ray
import models
import safetensors.torch
import torch
import turns
from processes import Worker, call_all, in_new_process
from rows import row
from usage import memory, process_tree

PROCESSES = 4
ROUNDS = 3

OURS, MAPPED, RAY = "ours", "safetensors, mmap", "Ray"
PRIVATE = CLONED, TORCH_LOAD = "safetensors, cloned", "torch.load"
AND_FIRST_PASS = ", with the first pass"


class Reader:
    def __init__(self, source, expected):
        self._source, self._expected = source, expected
        models.warm_up()
        self._model = models.without_weights()

    def connect(self, address):
        self._source.connect(address)

    def attach(self, published):
        """Returns the seconds to attach the weights, to attach them and run, and to run again."""
        start = time.monotonic()
        self._source.attach(self._model, published)
        attached = time.monotonic()
        logits = models.logits_of(self._model)
        ran = time.monotonic()
        again = models.logits_of(self._model)
        ran_again = time.monotonic()
        if not (torch.equal(logits, self._expected) and torch.equal(again, self._expected)):
            raise AssertionError("the outputs differ from those of a normal load")
        return attached - start, ran - start, ran_again - ran


def return_freed_memory(_=None):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def memory_in_use(workers):
    call_all(workers, return_freed_memory)
    return memory(process_tree())


def trial(source, expected):
    """Returns the medians of the readers' times, and the growth of all processes' PSS."""
    with contextlib.ExitStack() as stack:
        publisher = stack.enter_context(Worker(lambda: source))
        address = publisher.call(methodcaller("start"))
        stack.callback(publisher.call, methodcaller("stop"))
        make_reader = partial(Reader, source, expected)
        readers = [stack.enter_context(Worker(make_reader)) for _ in range(PROCESSES)]
        call_all(readers, Reader.connect, address)
        before = memory_in_use([publisher, *readers])
        published = publisher.call(methodcaller("publish"))
        times = [reader.call(Reader.attach, published) for reader in readers]
        growth = memory_in_use([publisher, *readers]) - before
        return *map(statistics.median, zip(*times, strict=True)), growth


def save(folder):
    """Writes the weights, and nothing else, in both formats. Returns their size."""
    weights = {name: w.clone() for name, w in models.weights_of(models.load_normally()).items()}
    safetensors.torch.save_file(weights, f"{folder}/weights.safetensors")
    torch.save(weights, f"{folder}/weights.pt")
    return sum(weight.nbytes for weight in weights.values())


def file_sources(folder):
    load_file = partial(safetensors.torch.load_file, f"{folder}/weights.safetensors")
    return {
        CLONED: models.File(lambda: {name: w.clone() for name, w in load_file().items()}),
        TORCH_LOAD: models.File(partial(torch.load, f"{folder}/weights.pt", mmap=False)),
        MAPPED: models.File(load_file),
    }


def take_turns(sources, expected):
    return turns.take_turns(sources, ROUNDS, lambda name: trial(sources[name], expected))


@cache
def measure():
    """Returns the weights' size and then, for each of a trial's figures, its value by side."""
    # Running the model here also leaves the forked processes nothing to import.
    expected = models.logits_of(models.load_normally())
    return_freed_memory()
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        size = in_new_process(save, folder)
        figures = take_turns({OURS: models.Catalog(), **file_sources(folder)}, expected)
    if local_ray.may_run():
        of_ray = take_turns({RAY: models.RayStore()}, expected)
        figures = [others | ray for others, ray in zip(figures, of_ray, strict=True)]
    return size, *figures


def shown(figures, scale):
    """Returns the figure of the best private copy, and then those of the other ways to share."""
    names = [min(PRIVATE, key=figures.get), MAPPED, RAY]
    return [(name, figures[name] * scale) for name in names if name in figures]


def summed_pss():
    size, *_, growth = measure()
    references = shown(growth, 1e-6)
    return row(growth[OURS] / 1e6, size / 1e6, "one copy", "MB", 1.25, references=references)


def attaching():
    _, attach, with_pass, later_pass, _ = measure()
    (peer, peer_time), *references = shown(attach, 1e3)
    for name, value in [(OURS, with_pass[OURS] * 1e3), *shown(with_pass, 1e3)]:
        references.append((name + AND_FIRST_PASS, value))
    references.append(("a later pass of ours", later_pass[OURS] * 1e3))
    return row(attach[OURS] * 1e3, peer_time, peer, "ms", 0.1, references=references)


CASES = {"model-memory": summed_pss, "model-attach": attaching}
