# SPDX-License-Identifier: Apache-2.0
"""Numpy arrays of ml_dtypes' bfloat16 and 8-bit floats are tensors of those dtypes."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, run, run_script, through
from test_drop_in_arrays import describe
from test_numpy_arrays import LAYOUTS, assert_same, filled

import tensorlease
from tensorlease import _native

FLOAT8 = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
TYPED = ["bfloat16", *(f"float8_{name}" for name in FLOAT8.split())]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# DLPack packs the floats of under a byte, and ml_dtypes does not.
UNTYPED = [
    *map(np.dtype, ["int4", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float8_e5m3fnu"]),
    np.dtype(ml_dtypes.complex32),
    BFLOAT16.newbyteorder(),
    np.dtype(BFLOAT16, metadata={"unit": "m"}),
    np.dtype([("weight", BFLOAT16)]),
]


def as_cpp_sees(queue, obj):
    """Returns the tensors that the message of `obj` has under a key, by hiding its mark."""
    queue.put(obj)
    description, segments = _native._RawMessage.get(queue, WAIT_LIMIT).split(queue.domain)
    unmarked = description.replace(b"\x89TLP", b"none")
    _native._RawMessage.assemble(unmarked, segments, queue.domain).put(queue, WAIT_LIMIT)
    tensors = queue.get(timeout=WAIT_LIMIT)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("\udcff")}


@pytest.mark.parametrize("dtype", [*TYPED, *UNTYPED], ids=str)
def test_an_array_crosses_in_shared_memory(domain, queue, dtype):
    views = [layout(filled(dtype, rows)) for layout in LAYOUTS for rows in (4, 3000)]
    many = [view[...] for _ in range(8) for view in views]
    received = [through(queue, {"x": view})["x"] for view in views] + through(queue, many)
    for got, sent in zip(received, views + many, strict=True):
        assert_same(got, sent)
    for layout in LAYOUTS:
        sent = layout(filled(dtype, 4, domain.copy))
        assert through(queue, sent).ctypes.data == sent.ctypes.data


@pytest.mark.parametrize("policy", ["_in_place", "_by_snapshot"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", *UNTYPED], ids=str)
def test_the_drop_ins_give_what_pickle_gives(queue, policy, dtype):
    for sent in (layout(filled(dtype, rows)) for layout in LAYOUTS for rows in (4, 200, 12_000)):
        got = through(getattr(queue, policy)(), sent)
        assert describe(got) == describe(pickle.loads(pickle.dumps(sent)))


@pytest.mark.parametrize("name", TYPED)
def test_cpp_finds_an_array_under_its_key_with_its_dtype(queue, name):
    sent = filled(name, 4)
    for got in (
        as_cpp_sees(queue, {"x": sent, "step": 1}),
        through(queue, tensorlease.Message({"x": sent})),
    ):
        assert [(key, each.dtype, each.shape) for key, each in got.items()] == [("x", name, (4, 6))]
        assert_same(got["x"].numpy(), sent)


@pytest.mark.parametrize("dtype", UNTYPED, ids=str)
def test_other_dtypes_are_no_tensors(queue, dtype):
    sent = filled(dtype, 4)
    assert as_cpp_sees(queue, {"x": sent}) == {}
    with pytest.raises(TypeError, match="needs pickling"):
        queue.put(tensorlease.Message({"x": sent}))


@pytest.mark.parametrize("name", TYPED)
def test_a_domain_makes_such_arrays(domain, name):
    kind, sent = getattr(ml_dtypes, name), filled(name, 4)
    assert_same(domain.zeros((2, 3), kind), np.zeros((2, 3), np.uint16).view(kind)[:, :3])
    assert_same(domain.copy(sent[::-1, 1::2]), sent[::-1, 1::2])
    array = domain.empty((4, 6), np.dtype(kind))[1:].T
    for tensor in tensorlease.from_dlpack(array), tensorlease.redeem(domain.ticket(array)):
        assert (tensor.dtype, tensor.strides) == (name, (1, 6))
        assert_same(tensor.numpy(), array)
        assert tensor.numpy().ctypes.data == array.ctypes.data


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_and_numpy_read_each_others_values(domain, queue, name):
    values = [-1.5, 0.25, 3.0]

    def send():
        queue.put(np.array(values, name))
        queue.put(torch.tensor(values).to(getattr(torch, name)))

    run(send)
    assert tensorlease.from_dlpack(queue.get_nowait()).torch().float().tolist() == values
    assert tensorlease.from_dlpack(queue.get_nowait()).numpy().tolist() == values


def test_a_published_array_stays_read_only(catalog):
    catalog.publish("x", np.ones(3, BFLOAT16))
    array = catalog.get("x").value
    for view in array, tensorlease.from_dlpack(array).numpy():
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True


def test_a_key_that_is_no_utf8_names_nothing(queue):
    array = np.ones(3, BFLOAT16)
    sent = {**{str(index): np.ones(1) for index in range(64)}, "\ud800": array, "x": array}
    assert as_cpp_sees(queue, sent)["x"].dtype == "bfloat16"


def test_a_receiver_imports_ml_dtypes_or_says_that_it_is_missing(domain, queue):
    for _ in range(2):
        queue.put(np.array([1.5, -2], BFLOAT16))
    output = run_script(
        """
        import sys, tensorlease
        domain = tensorlease.Domain.join(sys.argv[1])
        queue = domain.queue("queue")
        sys.modules["ml_dtypes"] = None
        for call in queue.get_nowait, domain.zeros(1, "bfloat16").numpy:
            try:
                call()
            except BufferError as error:
                print(str(error).partition(":")[0])
        del sys.modules["ml_dtypes"]
        array = queue.get_nowait()
        print(array.dtype, array.tolist())
        """,
        domain.name,
    )
    assert output.splitlines() == [
        *["numpy needs the package ml_dtypes for bfloat16"] * 2,
        "bfloat16 [1.5, -2.0]",
    ]
