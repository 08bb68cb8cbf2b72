# SPDX-License-Identifier: Apache-2.0
"""No object crashes the native module, and errors name a wrong argument. Tests run in children."""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import warnings

import numpy as np
import pytest
import torch
from support import run, run_script, through

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease._serialization import pickling as _pickling
from tensorlease._torch import storages

LARGE = 1 << 24
"""So many floats go back to the system when they are freed, and reading them then is a fault."""


class Calls:
    """This object calls a function while it is being pickled."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return int, ()


class CallsOnTorchFunction(torch.overrides.TorchFunctionMode):
    """Runs a function whenever the codec asks a torch tensor anything."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.function()
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("size", [0, 64])
def test_a_tensor_whose_storage_has_shrunk_is_refused(domain, queue, size):
    def send():
        reader, writer = mp.Pipe(duplex=False)
        for wrap in (lambda x: x, lambda x: x[-2:], lambda x: torch.nn.Parameter(x, False)):
            tensor = wrap(torch.ones(LARGE))
            tensor.untyped_storage().resize_(size)
            for call in (queue.put, mp.Queue().put, writer.send, domain.copy):
                with pytest.raises(ValueError, match=f"outside its storage of {size} bytes"):
                    call(tensor)
        assert queue.empty() and not reader.poll()

    run(send)


@pytest.mark.skipif(not storages.can_swap, reason="torch itself moves it, and frees the array")
@pytest.mark.parametrize("order", [1, -1])
def test_a_dlpack_view_is_sent_with_the_tensor_that_moves(order):
    def send():
        for export in (np.from_dlpack, lambda x: torch.from_dlpack(torch.to_dlpack(x))):
            tensor = torch.ones(LARGE)
            pair = (tensor, export(tensor))[::order]
            assert [part[-1] for part in through(mp.Queue(), pair)] == [1, 1]
        array = np.from_dlpack(tensor := torch.ones(LARGE))
        tensor.share_memory_()
        assert through(mp.Queue(), array)[-1] == 1

    run(send)


def test_an_array_that_is_freed_later_in_the_same_put_arrives_whole(queue):
    def send():
        for size in (4, LARGE):
            tensor, array = torch.ones(size), np.ones(size)
            free = Calls(lambda: (tensor.set_(), array.resize(0, refcheck=False)))  # noqa: B023
            got = through(queue, [tensor, array, free])
            assert (len(got[0]), len(got[1]), got[0][-1], got[1][-1]) == (size, size, 1, 1)

    run(send)


@pytest.mark.parametrize("kind", [list, dict, tensorlease.Message])
@pytest.mark.parametrize("grows", [False, True])
def test_a_container_that_changes_during_the_walk(queue, kind, grows):
    def send():
        items = {str(number) * 99: torch.ones(2) for number in range(50)}
        container = kind(items.values() if kind is list else items)
        del items
        numbers = iter(range(500))

        def change():
            if not grows:
                container.clear()
            for number in itertools.islice(numbers, 100 * grows):
                container.append(0) if kind is list else container.setdefault(str(number), 0)

        with CallsOnTorchFunction(change), contextlib.suppress(RuntimeError):
            queue.put(container)
        assert queue.empty() or type(queue.get_nowait()) is kind

    run(send)


def test_the_collector_never_sees_a_half_built_sequence(queue):
    def receive():
        sent = [([number], (number, [])) for number in range(500)]
        queue.put(sent)
        looks = []

        def look(*_):
            looks.append([[*obj] for obj in gc.get_objects(0) if type(obj) in (list, tuple)] and 1)

        gc.collect()
        gc.callbacks.append(look)
        assert queue.get_nowait() == sent
        gc.collect()
        assert looks

    run(receive)


NATIVE_CLASSES = ["Catalog", "Domain", "Queue", "Scope", "Subscription", "Tensor", "Topic"]


@pytest.mark.parametrize("name", NATIVE_CLASSES)
def test_an_instance_that_was_never_initialised(domain, queue, name):
    def use():
        warnings.simplefilter("ignore")
        kind = getattr(tensorlease, name)
        empty = kind.__new__(kind)
        uses = [queue.put, mp.Queue().put, domain.copy, domain.ticket, domain.share, memoryview]
        uses += [tensorlease.from_dlpack, lambda x: queue.put(tensorlease.Message({"x": x}))]
        for call in uses:
            with pytest.raises((TypeError, BufferError)):
                call(empty)
        for member in vars(kind).keys() - {"__init__", "__new__", "join"}:
            for arguments in ((), ("x",), ("x", "x"), (empty,)):
                with contextlib.suppress(TypeError):
                    getattr(empty, member)(*arguments)

    run(use)


def test_a_class_that_takes_the_name_of_numpys_array():
    run_script("""
        import tensorlease
        queue = tensorlease.Domain().queue("queue")
        try:
            queue.put(tensorlease.Message({"x": type("numpy.ndarray", (), {})()}))
        except TypeError:
            import numpy
            queue.put(numpy.ones(2))
        assert tensorlease.is_shared(queue.get_nowait())
    """)


def test_a_pickler_that_outlives_its_put_is_refused(queue, monkeypatch):
    sinks = []
    monkeypatch.setattr(_pickling, "_CopyPickler", lambda sink, *_: sinks.append(sink) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        queue.put({1})
    with pytest.raises(ValueError, match="not encoding"):
        sinks[0].write(bytes(100_000))


class Capsule(ctypes.Structure):
    """This structure is a `DLManagedTensorVersioned` for 8 bytes, with some fields changed."""

    _fields_ = (
        *[(name, ctypes.c_uint32) for name in ("major", "minor")],
        *[(name, ctypes.c_uint64) for name in ("context", "deleter", "flags", "data")],
        *[(name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")],
        *[("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)],
        *[(name, ctypes.c_uint64) for name in ("shape", "strides", "byte_offset")],
    )
    NAME = b"dltensor_versioned"

    def __init__(self, sizes=(8,), **changes):
        self.buffers = np.arange(8, dtype=np.uint8), np.array(sizes, np.int64)
        data, shape = (buffer.ctypes.data for buffer in self.buffers)
        fields = {
            "major": 1,
            "device_type": 1,
            "ndim": len(sizes),
            "code": 1,
            "bits": 8,
            "lanes": 1,
        }
        super().__init__(**(fields | {"data": data, "shape": shape} | changes))

    def __dlpack__(self, **_):
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
        return new(ctypes.addressof(self), self.NAME, None)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"flags": 4, "code": 17, "bits": 4}, "pads its elements of 4 bits"),
        ({"ndim": -1}, "-1 dimensions"),
        ({"ndim": 1 << 30}, "the limit is 64"),
        ({"shape": 0}, "no shape"),
        ({"data": 0}, "null pointer"),
        ({"data": 0, "byte_offset": 8}, "no data"),
        ({"sizes": (-8,)}, "negative size"),
        ({"sizes": (1 << 40,) * 3}, "overflows"),
        ({"bits": 0}, "no dtype"),
        ({"lanes": 0}, "no dtype"),
        ({"code": 200}, "no dtype"),
        ({"major": 2}, "DLPack 0 or 1"),
        ({"device_type": 7}, "not in host or CUDA memory"),
    ],
    ids=str,
)
def test_a_wrong_dlpack_tensor_is_refused(domain, changes, complaint):
    def copy():
        assert bytes(domain.copy(Capsule(flags=4))) == bytes(range(8))
        with pytest.raises((ValueError, BufferError), match=complaint):
            domain.copy(Capsule(**changes))

    run(copy)


def test_an_error_in_looking_for_dlpack_is_not_swallowed(domain):
    class Interrupted(bytes):
        def __getattr__(self, name):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        domain.copy(Interrupted(b"abc"))


class Endless:
    def __getitem__(self, index):
        return 1


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda d, q: q.put(tensorlease.Message({}, "text")), TypeError, "bytes, not str"),
        (lambda d, q: q.put(tensorlease.Message({}, None)), TypeError, "bytes, not NoneType"),
        (lambda d, q: q.put(tensorlease.Message({}, 3)), TypeError, "bytes, not int"),
        (lambda d, q: q.put(tensorlease.Message({1: np.ones(1)})), TypeError, "strings, not int"),
        (lambda d, q: q.put(tensorlease.Message({"\ud800": 1})), ValueError, "surrogates"),
        (lambda d, q: q.put(tensorlease.Message({"x": np.ones(1, "U1")})), TypeError, "pickling"),
        (lambda d, q: d.empty(3, "\ud800"), ValueError, "unsupported dtype"),
        (lambda d, q: d.empty(3, "int8\0"), ValueError, "unsupported dtype"),
        (lambda d, q: d.empty(3, ["int8"]), TypeError, "expected a torch dtype"),
        (lambda d, q: d.empty(Endless(), "int8"), ValueError, "the limit is 64"),
        (lambda d, q: d.empty(3, "int8", device="\ud800"), ValueError, "the device is"),
        (lambda d, q: d.copy(type("X", (), {"__dlpack__": dict})()), BufferError, "capsule"),
    ],
)
def test_a_wrong_argument_is_named(domain, queue, call, error, complaint):
    with pytest.raises(error, match=complaint):
        call(domain, queue)
    assert queue.empty()


@pytest.mark.parametrize("pipe", [multiprocessing.Pipe, mp.Pipe])
def test_the_end_of_a_pipe_is_refused_by_every_channel(domain, queue, pipe):
    def send():
        near, far = pipe()
        for put in (
            queue.put,
            domain.topic("news").put,
            lambda value: domain.catalog().publish("key", value),
            lambda value: domain.cache("values", 1 << 20).put("key", value),
        ):
            for value in far, {"request": torch.ones(1), "reply_to": [far]}:
                with pytest.raises(TypeError, match="cannot put a Connection in a message"):
                    put(value)
        assert queue.empty()
        far.send("still open")
        assert near.poll(10) and near.recv() == "still open"

    run(send)


def test_nesting_too_deep_for_pickle_is_an_error(queue):
    def send():
        deep = [torch.ones(1)]
        for _ in range(100_000):
            deep = [deep]
        with pytest.raises(RecursionError):
            queue.put(deep)

    run(send)


@pytest.mark.parametrize("size", [1, 1 << 16])
@pytest.mark.parametrize("step", [1, 2])
def test_views_of_a_buffer_that_reducers_reuse_have_the_values_of_their_turn(queue, size, step):
    buffer = np.zeros(2 * size)

    class Fills:
        def __init__(self, value):
            self.value = value

        def __reduce__(self):
            buffer[-2] = self.value
            return np.asarray, (buffer[::step],)

    first, second, third, again = through(queue, [Fills(0), Fills(1), Fills(2), Fills(0)])
    assert [array.sum() for array in (first, second, third, again)] == [0, 1, 2, 0]
    assert np.shares_memory(first, again)


def test_a_dict_whose_reducer_changes_its_arrays_arrives_changed(queue):
    class Flushes(dict):
        def __reduce__(self):
            for array in self.values():
                array += 7
            return dict, (dict(self),)

    arrived = through(queue, Flushes({str(key): np.zeros(1) for key in range(100)}))
    assert [array.item() for array in arrived.values()] == [7] * 100
