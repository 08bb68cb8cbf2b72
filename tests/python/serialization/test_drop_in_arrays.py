# SPDX-License-Identifier: Apache-2.0
"""In the drop-ins a numpy array is a value, unless a domain made it. Pickle is the control."""

import copyreg
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, run, run_script, through
from test_numpy_arrays import DTYPES, LAYOUTS, filled

import tensorlease
import tensorlease.multiprocessing as mp

LARGE = 64 << 10
MORE_LAYOUTS = [
    lambda array: array[:1],
    lambda array: array[:, :1],
    lambda array: np.asfortranarray(array)[:, :1],
    lambda array: array.reshape(-1, 2, 3).transpose(2, 0, 1),
    lambda array: np.asfortranarray(array.reshape(-1, 1, 6)),
    lambda array: np.ndarray((len(array), 4, 3), array.dtype, array.base, 0, (*array.strides, 0)),
]


@pytest.fixture(params=["_in_place", "_by_snapshot"])
def channel(request, queue):
    return getattr(queue, request.param)()


def bases(owner):
    while (owner := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        yield owner


def describe(array):
    """Returns all that a program can find out about an array, except its address."""
    dtype = array.dtype
    # The base of a large array is a listed difference.
    base = array.base is None if array.nbytes >= LARGE else [*map(type, bases(array))]
    return (
        (type(array), base, array.shape, array.strides, repr(array.flags)),
        (dtype, dtype.num, dtype.str, dtype.metadata, dtype.isalignedstruct),
        # The padding of records is not copied reliably, and NaNs are equal only as bytes.
        [array[name].tobytes() for name in dtype.names] if dtype.names else array.tobytes(),
    )


@pytest.mark.parametrize("dtype", ["l", "L", *DTYPES], ids=str)
def test_an_array_arrives_as_pickle_makes_it(channel, dtype):
    sizes = (4, 50, 900)
    views = [layout(filled(dtype, rows)) for layout in LAYOUTS + MORE_LAYOUTS for rows in sizes]
    for view in views[::2]:
        view.flags.writeable = False
    received = [through(channel, view) for view in views] + through(channel, views)
    for got, sent in zip(received, views * 2, strict=True):
        assert describe(got) == describe(pickle.loads(pickle.dumps(sent)))
        assert not tensorlease.is_shared(got)


@pytest.mark.parametrize("size", [1, 1000, 1001, 16 << 10, (16 << 10) + 1, 5 << 20])
def test_a_forked_child_writes_to_its_own_copy(domain, channel, size):
    sent = np.arange(size).astype(np.uint8)
    got = through(channel, sent)
    assert describe(got) == describe(pickle.loads(pickle.dumps(sent)))
    assert domain.stats().held.storages == (size >= LARGE)
    run(got.fill, 7)
    assert np.array_equal(got, sent)
    assert got.base is None or bytes(got.base) == sent.tobytes()


def test_only_one_and_the_same_array_arrives_as_one(channel):
    array = np.zeros(4)
    first, again, view = through(channel, [array, array, array[:]])
    assert first is again and not np.shares_memory(first, view)


def test_many_small_arrays_share_few_storages_on_the_way(domain, channel):
    channel.put([np.full(3, number) for number in range(20_000)])
    assert domain.stats().held.storages < 10
    assert np.array_equal(channel.get_nowait(), np.arange(20_000).repeat(3).reshape(-1, 3))


def test_the_array_of_a_shared_tensor_is_a_value(domain, channel):
    tensor = domain.zeros(4, torch.int32)
    for array in tensor.numpy(), np.from_dlpack(tensor):
        through(channel, array).fill(1)
    assert not tensor.any()


def views_of(array):
    records = array.view("i4,f4")
    windows = np.lib.stride_tricks.sliding_window_view(array, 2, 1)
    return [array, array.T, array[::-1, 1::2], array[1, 1, ...], records, records["f1"], windows]


def assert_same_memory(received, sent):
    for got, view in zip(received, sent, strict=True):
        assert (type(got), got.dtype, got.shape) == (type(view), view.dtype, view.shape)
        assert (got.strides, got.flags.writeable) == (view.strides, view.flags.writeable)
        assert got.ctypes.data == view.ctypes.data


def test_a_domains_array_is_a_reference(domain, channel):
    sent = views_of(domain.zeros((4, 6), np.int64))
    assert_same_memory(through(channel, sent), sent)


def test_an_array_of_another_domain_is_a_reference_in_queues_and_pipes(domain):
    array = domain.zeros((4, 6), np.int64)
    sent = [*views_of(array), array.view(np.recarray), np.asarray(domain.zeros(3, "uint8"))]
    assert_same_memory(through(mp.Queue(), sent), sent)
    reader, writer = mp.Pipe(duplex=False)
    writer.send(sent)
    assert reader.poll(WAIT_LIMIT)
    assert_same_memory(reader.recv(), sent)


def test_a_standard_queue_delivers_a_domains_array_after_its_sender_ends(domain):
    standard = multiprocessing.SimpleQueue()
    run(standard.put, domain.zeros(3, np.int8))
    assert not standard.empty() and standard.get().tolist() == [0, 0, 0]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_writes_to_a_domains_array_without_any_drop_in(method):
    script = """
        import multiprocessing, sys, numpy, tensorlease
        shared, private = tensorlease.Domain().zeros((3, 4), numpy.int16), numpy.zeros(2)
        for array in shared[::-1, 1], private:
            context = multiprocessing.get_context(sys.argv[1])
            child = context.Process(target=numpy.copyto, args=(array, 5))
            child.start()
            child.join(60)
        print(shared.sum(0), private, "torch" in sys.modules)
    """
    assert run_script(script, method) == "[ 0 15  0  0] [0. 0.] False\n"


@pytest.mark.parametrize("table", [ForkingPickler._extra_reducers, copyreg.dispatch_table])
def test_a_reducer_for_all_arrays_is_used(domain, channel, table, monkeypatch):
    monkeypatch.setitem(table, np.ndarray, lambda array: (list, (array.tolist(),)))
    assert through(channel, [np.arange(2), domain.zeros(1, np.int8)]) == [[0, 1], [0]]


def test_objects_are_pickled_with_the_standard_protocol(channel):
    class Probe:
        def __reduce_ex__(self, protocol):
            return int, (protocol,)

    assert through(channel, Probe()) == pickle.DEFAULT_PROTOCOL
