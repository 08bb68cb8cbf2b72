# SPDX-License-Identifier: Apache-2.0
"""Every numpy dtype without objects crosses a native queue in shared memory, in any layout."""

import random

import numpy as np
import pytest
from support import through

import tensorlease

DTYPES = [
    *[
        "?",
        "b",
        "H",
        "q",
        "Q",
        "e",
        "f",
        "D",
        "g",
        "G",
        ">f4",
        ">i8",
        ">c16",
        "S5",
        "U3",
        ">U2",
        "V7",
        "M8[ns]",
        "m8[D]",
        "M8",
    ],
    [("observation", "f4", (2, 2)), ("action", "i8")],
    [("inner", [("flag", "?"), ("name", "U2")]), ("odd:name", "S1")],
    np.dtype("i1,f8", align=True),
    np.dtype({"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 2], "itemsize": 9}),
    np.dtype(("i4", [("low", "i2"), ("high", "i2")])),
    np.dtype("f4", metadata={"unit": "m"}),
    [],
]
LAYOUTS = [
    lambda array: array,
    lambda array: array.T,
    lambda array: array[::-1, 1::2],
    lambda array: array[:, 2],
    lambda array: array[1, 1, ...],
    lambda array: array[:0],
    lambda array: np.broadcast_to(array[0], (3, 5, 6)),
]


def filled(dtype, rows, allocate=np.array):
    dtype = np.dtype(dtype)
    data = np.frombuffer(random.Random(rows).randbytes(rows * 6 * dtype.itemsize + 1), np.uint8)
    return np.ndarray((rows, 6), dtype, allocate(data))


def bytes_of(array):
    # A copy of the array itself would leave out the padding of its records.
    return array.view(f"V{array.itemsize}").tobytes() if array.itemsize else b""


def assert_same(got, sent):
    assert (type(got), got.shape, got.dtype) == (np.ndarray, sent.shape, sent.dtype)
    for detail in ("type", "str", "metadata", "fields", "isalignedstruct"):
        assert getattr(got.dtype, detail) == getattr(sent.dtype, detail)
    assert bytes_of(got) == bytes_of(sent) and tensorlease.is_shared(got)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_private_array_is_copied_into_shared_memory(queue, dtype):
    views = [layout(filled(dtype, rows)) for layout in LAYOUTS for rows in (4, 3000)]
    assert not any(map(tensorlease.is_shared, views))
    # A message with many arrays takes a different code path from a message with one.
    many = [view[...] for _ in range(8) for view in views]
    received = [through(queue, {"x": view})["x"] for view in views] + through(queue, many)
    for got, sent in zip(received, views + many, strict=True):
        assert_same(got, sent)
        assert got.flags.writeable and (got.flags.f_contiguous or not sent.flags.f_contiguous)


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_a_shared_array_is_not_copied(domain, queue, dtype):
    for layout in LAYOUTS:
        sent = layout(filled(dtype, 4, domain.copy))
        got = through(queue, sent)
        assert_same(got, sent)
        assert (got.ctypes.data, got.flags.writeable) == (sent.ctypes.data, sent.flags.writeable)


def test_a_field_of_shared_records_is_not_copied(domain, queue):
    records = domain.zeros(90, np.uint8).view("i1,f8")
    through(queue, records["f1"])[3] = 2.5
    assert records[3].tolist() == (0, 2.5)


def test_a_published_array_of_any_dtype_is_read_only(catalog):
    catalog.publish("all", [np.zeros(2, dtype) for dtype in ["U3", "f4"] * 50])
    for array in catalog.get("all").value:
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.parametrize(
    "dtype", ["O", [("a", "i4"), ("b", "O")], np.dtypes.StringDType()], ids=str
)
def test_an_array_with_objects_is_pickled(queue, dtype):
    sent = np.ones(3, dtype)
    got = through(queue, sent)
    assert (got.dtype, got.tolist()) == (sent.dtype, sent.tolist())
    assert not tensorlease.is_shared(got)


def test_many_small_arrays_are_independent_and_share_few_storages(domain, queue):
    got = through(queue, [np.full(3, number) for number in range(20_000)])
    assert np.array_equal(got, np.arange(20_000).repeat(3).reshape(-1, 3))
    assert domain.stats().held.storages < 5 and domain.stats().held.bytes < 40 * 20_000
    assert through(queue, got[-1]).ctypes.data == got[-1].ctypes.data
