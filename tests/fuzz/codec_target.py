# SPDX-License-Identifier: Apache-2.0
"""Decodes each input of codec_fuzzer.cpp as the payload of a message with tensors.

An input is the flags and the format, the size of the body, the body, and the manifest.
"""

import collections
import contextlib
import dataclasses
import enum
import itertools
import os
import pickle
import sys
import types

import numpy as np

import tensorlease
from tensorlease import _callbacks

# Importing torch under the sanitizers takes longer than the whole run.
sys.modules["torch"] = None
# A pickle can call anything, so its fragments are only read.
_callbacks.CALLBACKS["load_pickle"] = lambda fragments, arrays: [fragments, arrays]
# The fuzzer's environment lacks ml_dtypes, so bytes of the same sizes stand in for its dtypes.
_callbacks.CALLBACKS["find_ml_dtype"] = lambda name: np.dtype("V2" if name == "bfloat16" else "V1")
tensorlease._native._register_callbacks(**_callbacks.CALLBACKS)

# A walk can call whatever it names too, so it may name only these classes.
_classes = sys.modules["m"] = types.ModuleType("m")
_classes.D = dataclasses.make_dataclass("D", ["a"])
_classes.F = dataclasses.make_dataclass("F", ["a"], frozen=True, slots=True)
_classes.S = dataclasses.make_dataclass("S", ["a"], slots=True)
_classes.N = collections.namedtuple("N", "a")
_classes.E = enum.Enum("E", "a")
_classes.X = None
_named = []


def _allow_own_classes(event, arguments):
    if event == "pickle.find_class":
        if arguments[0] != "m" or len(arguments[1]) != 1:
            raise ModuleNotFoundError
        _named.append(arguments[1])


sys.addaudithook(_allow_own_classes)

_domain = tensorlease.Domain(f"fuzz-{os.getpid()}")
_queue = _domain.queue("messages")
_runs = itertools.count()


_tensors = {
    "row": _domain.zeros(48, np.uint8),
    "matrix": _domain.zeros((3, 4), np.float32).T,
    "empty": _domain.empty((0, 2), np.int64),
    "brain": _domain.zeros(2, "bfloat16"),
}
_held = _domain.stats().held


def _check(obj, seen):
    if id(obj) in seen:
        return
    seen.add(id(obj))
    if isinstance(obj, np.ndarray) and obj.flags.owndata:
        obj.tobytes()  # The array is a private copy, whose bounds the sanitizer checks.
    elif isinstance(obj, np.ndarray) and obj.size:
        first, end = np.lib.array_utils.byte_bounds(obj)
        start = obj.base.data_ptr()
        assert start <= first and end <= start + obj.base.nbytes, "an array is within its storage"
    elif isinstance(obj, dict | list | tuple):
        for item in itertools.chain(*obj.items()) if isinstance(obj, dict) else obj:
            _check(item, seen)
    elif dataclasses.is_dataclass(obj):
        _check(getattr(obj, "a", None), seen)


def _put(data):
    _queue.put(tensorlease.Message(_tensors, b"\x89TLP" + data))


def test_one(data):
    _put(data)
    _named.clear()
    with contextlib.suppress(tensorlease.InvalidArgumentError, ModuleNotFoundError):
        try:
            _check(_queue.get_nowait(), set())
        except (AttributeError, TypeError, ValueError, pickle.UnpicklingError):
            # These are pickle's errors for a class that does not fit its arguments or its state.
            if not _named:
                raise
    if next(_runs) % 1000 == 0:
        assert _domain.stats().held == _held, "nothing stays held"


def seeds():
    # These bytes follow walk_tags.hpp, pickle_format.cpp and manifest.hpp.
    values = (
        b"\x07\x06" + b"\x00\x01" + b"\x03\x81\x01" + b"\x04" + bytes(8) + b"\x05\x01a\x06\x01b"
    )
    shared = b"\x09\x02" + b"\x0b\x05\x01k\x0a\x00" + b"\x03\x02\x08\x03\x0c\x00\x0d\x00\x0e\x00"
    arrays = b"\x02\x01\x0b" + b"\x04\x03" + b"\x12\x00\x03\x08\x02\x04\x04\x04\x01"
    fragments = b"\x00\x02ab" + b"\x01\x00"
    scalars = b"\x08\x03" + b"\x0f\x00\x01" + b"\x0f\x0c" + bytes(4) + b"\x0f\x11" + bytes(32)
    instances = [
        b"\x11\x00\x01m\x01D\x00" + b"\x01\x01a" + b"\x11\x00\x00\x01\x01a\x0a\x00\x00" + b"\x00",
        b"\x11\x01\x01m\x01S\x00" + b"\x00" + b"\x01\x01a\x01",
        b"\x11\x02\x01m\x01N\x01\x00" + b"\x00\x00",
        b"\x12\x03\x01m\x01F\x00" + b"\x01\x02",
        b"\x0b\x10\x04\x01m\x01E\x01\x03\x02",
    ]
    inputs = [
        (1, scalars, b""),
        (1, b"\x07\x05" + b"".join(instances), arrays),
        (1, values, b""),
        (1, shared, arrays),
        (1, b"\x0a\x02", arrays),
        (1, b"\x0a\x00", b"\x02\x03\x80" + b"\x12\x00\x84\x08\x01\x04\x02"),
        (2, fragments, arrays),
    ]
    encoded = [bytes([kind, len(body)]) + body + manifest for kind, body, manifest in inputs]
    for data in encoded:
        _put(data)
        _queue.get_nowait()  # This call raises if a change of the format has made the seed invalid.
    return encoded
