# SPDX-License-Identifier: Apache-2.0
"""Makes objects of many shapes, each about ten times the size of a large everyday message."""

import dataclasses
import datetime

import numpy as np
import torch

MANY = 1_000_000
RECORDS = 100_000
LARGE = 64 << 20


@dataclasses.dataclass
class Sample:
    label: int
    content: object


class ReducedSample(Sample):
    """Its own `__reduce__` leaves it to the pickler, whereas a `Sample` is encoded natively."""

    def __reduce__(self):
        return ReducedSample, (self.label, self.content)


def records():
    return [{"path": f"{n}.jpg", "label": n % 10, "split": "train"} for n in range(RECORDS)]


def cycle():
    message = {"records": records()}
    message["self"] = message
    return message


def deep():
    nested = records()
    for _ in range(200):
        nested = [nested]
    return nested


def shared_parts():
    parts = [[n, str(n)] for n in range(RECORDS)]
    return [parts[n * 7 % RECORDS] for n in range(MANY)]


def small_arrays(dtype=np.float32):
    return [np.full(4, n % 100).astype(dtype) for n in range(RECORDS)]


SHAPES = {
    "ints": lambda: list(range(MANY)),
    "floats": lambda: [n / 3 for n in range(MANY)],
    "records": records,
    "repeated-strings": lambda: ["train", "validation"] * MANY,
    "shared-parts": shared_parts,
    "cycle": cycle,
    "deep": deep,
    "late-pickle": lambda: [records(), {1}],
    "objects": lambda: [Sample(n, None) for n in range(RECORDS)],
    "dates": lambda: [datetime.date.fromordinal(n + 1) for n in range(RECORDS)],
    "ints-in-object": lambda: Sample(0, list(range(MANY))),
    "bytes": lambda: b"x" * LARGE,
    "bytearray": lambda: bytearray(b"x") * LARGE,
    "str": lambda: "x" * LARGE,
    "str-in-object": lambda: Sample(0, "x" * LARGE),
    "str-in-reduced": lambda: ReducedSample(0, "x" * LARGE),
    "many-blobs": lambda: [bytes([n % 256]) * 20_000 for n in range(3_000)],
    "small-arrays": small_arrays,
    "named-arrays": lambda: {f"field {n}": array for n, array in enumerate(small_arrays())},
    "date-arrays": lambda: small_arrays("datetime64[s]"),
    "record-array": lambda: np.ones(LARGE // 24, [("observation", "f4", 4), ("action", "i8")]),
    "small-tensors": lambda: [torch.full((4,), n) for n in range(RECORDS // 20)],
}
