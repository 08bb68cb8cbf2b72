# SPDX-License-Identifier: Apache-2.0
"""Seeded random objects must cross a queue as they cross pickle: values, types and identities."""

import collections
import contextlib
import dataclasses
import io
import math
import pickle
import random

import numpy as np
import pytest
import torch
from support import through

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease._native import _RawMessage

Pair = collections.namedtuple("Pair", "left right")
DTYPES = ["?", "i1", "u2", "q", "f2", "f4", "c16", "g", ">f4", "U3", "M8[s]", "V5", "i1,f8"]
PLAIN = [None, True, False, 0, -1, 64, -(2**63), 2**63 - 1, 0.5, -0.0, math.nan, np.float32(2)]
NEEDS_PICKLE = [2**63, "\udc80", 1j, frozenset({1}), np.str_("ab"), range(3), len]


@dataclasses.dataclass(eq=False)
class Box:
    content: object


class Maker:
    """Makes a random object, whose parts may repeat and whose containers may contain themselves."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.is_plain = self.rng.random() < 0.5
        self.made = []

    def make(self, depth=0):
        rng = self.rng
        if self.made and rng.random() < 0.15:
            return rng.choice(self.made)
        is_leaf = depth == 4 or (depth and rng.random() < 0.5)
        obj = self.make_leaf() if is_leaf else self.make_container(depth + 1)
        self.made.append(obj)
        return obj

    def make_leaf(self):
        rng = self.rng
        size = rng.choices([0, 1, 5, 200, 40_000, 100_000], [9, 9, 40, 9, 1, 1])[0]
        makers = [
            lambda: rng.choice(PLAIN),
            lambda: rng.getrandbits(63) >> rng.randrange(63),
            lambda: rng.choice("aé€😀") * size,
            lambda: rng.randbytes(size),
            self.make_array,
            lambda: torch.arange(rng.choice([0, 6, 6000])).reshape(-1, 3).t()[rng.randrange(2) :],
        ]
        if not self.is_plain:
            makers += [lambda: rng.choice(NEEDS_PICKLE), lambda: bytearray(rng.randbytes(size))]
        return rng.choice(makers)()

    def make_array(self):
        rng = self.rng
        dtype = np.dtype(rng.choice(DTYPES[:7] if self.is_plain else DTYPES))
        shape = [rng.choice([0, 1, 2, 3, 3, 20]) for _ in range(rng.randrange(4))]
        array = np.frombuffer(rng.randbytes(math.prod(shape) * dtype.itemsize), dtype)
        index = [slice(None, None, rng.choice([1, 1, 2, -1])) for _ in shape]
        array = array.reshape(shape)[(*index, ...)]
        return array.transpose(rng.sample(range(len(shape)), len(shape)))

    def make_container(self, depth):
        rng = self.rng
        if rng.random() < 0.03:
            return [self.make_array() for _ in range(100)]
        count = rng.randrange(6)
        if rng.random() < 0.3:
            items = tuple(self.make(depth) for _ in range(count))
            wrap = rng.choice([tuple, Box, lambda x: Pair(x, 1)])
            return wrap(items)
        container = rng.choice([list, dict] + [collections.OrderedDict] * (not self.is_plain))()
        if rng.random() < 0.1:
            self.made.append(container)
        for number in range(count):
            if isinstance(container, list):
                container.append(self.make(depth))
            else:
                keys = [number, f"key {number}", "key"] + [(number,)] * (not self.is_plain)
                container[rng.choice(keys)] = self.make(depth)
        return container


def describe(obj, numbers):
    """Returns an object's types and values, with a number for each part that was seen before."""
    if obj is None or isinstance(obj, int | float | complex):
        return type(obj), repr(obj)
    # Python interns these values, so their identity says nothing about the codec.
    if (type(obj) in (str, bytes) and len(obj) <= 1) or (type(obj) is tuple and not obj):
        return obj
    if id(obj) in numbers:
        return numbers[id(obj)]
    numbers[id(obj)] = len(numbers)
    if isinstance(obj, np.ndarray):
        contents = obj.dtype, obj.shape, obj.tobytes()
    elif isinstance(obj, torch.Tensor):
        contents = obj.dtype, obj.shape, obj.tolist()
    elif isinstance(obj, dict):
        contents = [describe(part, numbers) for item in obj.items() for part in item]
    elif isinstance(obj, list | tuple):
        contents = [describe(item, numbers) for item in obj]
    else:
        contents = describe(obj.content, numbers) if isinstance(obj, Box) else obj
    return type(obj), contents


class ArraysAsTheyAre(pickle.Pickler):
    """Leaves arrays out of the pickle, since numpy's own pickle changes some arrays' byte order."""

    def persistent_id(self, obj):
        if isinstance(obj, np.ndarray):
            self.arrays.append(obj)
            return len(self.arrays) - 1
        return None


def through_pickle(obj):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index):
            return pickler.arrays[index]

    file = io.BytesIO()
    pickler = ArraysAsTheyAre(file, pickle.HIGHEST_PROTOCOL)
    pickler.arrays = []
    pickler.dump(obj)
    return Unpickler(io.BytesIO(file.getvalue())).load()


@pytest.mark.parametrize("route", ["native", "multiprocessing", "relayed"])
def test_a_queue_gives_what_pickle_gives(domain, queue, route):
    channel = mp.Queue() if route == "multiprocessing" else queue
    for seed in range(400):
        sent = Maker(seed).make()
        is_drop_in = route == "multiprocessing"
        expected = describe(
            pickle.loads(pickle.dumps(sent)) if is_drop_in else through_pickle(sent), {}
        )
        channel.put(sent)
        if route == "relayed":
            _RawMessage.assemble(*_RawMessage.get(queue, 0).split(domain), domain).put(queue, 0)
        assert describe(channel.get_nowait(), {}) == expected, f"seed {seed}"


def test_a_damaged_manifest_of_torch_tensors_is_an_error_or_stays_in_bounds(domain, queue):
    rng = random.Random(11)
    tensors = {
        "row": domain.zeros(48, "uint8"),
        "matrix": domain.zeros((4, 4), torch.int32)[1:].t(),
    }
    # The header ends with a body of two bytes, which refers to the first array.
    header = b"\x89TLP\1\2\x0a\0"
    accepted = 0
    for _ in range(3000):
        flags = rng.choice([1, 5, 9, 9, 9, 17, 25])
        sizes = rng.choices([0, 1, 4, 16, 47, 48, 64, 65, 255], k=2 * (flags == 9))
        payload = header + bytes([flags, rng.randrange(3), *sizes])
        with contextlib.suppress(tensorlease.InvalidArgumentError):
            got = through(queue, tensorlease.Message(tensors, payload))
            assert got.untyped_storage().nbytes() <= 64 and not got.any()
            accepted += 1
    assert accepted > 100


def test_a_damaged_manifest_of_numpy_values_is_an_error_or_stays_in_bounds(domain, queue):
    rng = random.Random(12)
    tensors = {"row": domain.zeros(48, "uint8"), "matrix": domain.zeros((4, 4), "int32")}
    accepted = 0
    for _ in range(3000):
        shape = rng.choices([0, 1, 2, 3, 6, 48, 127], k=rng.randrange(4))
        start = [rng.choice([34, 98, 66, 33]), rng.randrange(3), rng.choice([2, 5, 12, 13, 17])]
        record = bytes([*start, rng.choice([0, 1, 40, 47, 48]), len(shape), *shape])
        with contextlib.suppress(tensorlease.InvalidArgumentError):
            got = through(queue, tensorlease.Message(tensors, b"\x89TLP\1\2\x0a\0" + record))
            assert got.nbytes <= 48 and not got.any()
            accepted += 1
    assert accepted > 50
