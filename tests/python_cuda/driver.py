# SPDX-License-Identifier: Apache-2.0
"""Implements a tiny GPU array library on the CUDA driver, which imports and exports DLPack."""

import contextlib
import ctypes as c
import functools
import threading

import pytest

import tensorlease

try:
    c.CDLL("libcuda.so.1")
except OSError:
    pytest.skip("there is no CUDA driver", allow_module_level=True)

_DELETER = c.CFUNCTYPE(None, c.c_void_p)
_NON_BLOCKING = _ATTACH_GLOBAL = 1
_PORTABLE_AND_MAPPED = 3
_WAIT_FOR_EQUAL = 1
_GLOBAL_CAPTURE = 0
_MOST_GATES = 1024
_LONGEST_HOLD_UP = 30
CUDA = 2


class _View(c.Structure):
    _fields_ = (
        ("data", c.c_uint64),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("dtype", c.c_uint8 * 4),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class _Legacy(c.Structure):
    _fields_ = (("view", _View), ("context", c.c_void_p), ("deleter", _DELETER))


_new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)
_open_capsule = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)
# This list keeps alive, until the process ends, all that the driver or a consumer may still use.
_kept = []


@functools.cache
def _load():
    library, context = c.CDLL("libcuda.so.1"), c.c_void_p()
    assert library.cuInit(0) == 0
    assert library.cuDevicePrimaryCtxRetain(c.byref(context), 0) == 0
    return library, context


def _library():
    """A thread that has no context gets that of GPU 0."""
    (library, context), current = _load(), c.c_void_p()
    assert library.cuCtxGetCurrent(c.byref(current)) == 0
    assert current or library.cuCtxSetCurrent(context) == 0
    return library


def call(name, *arguments):
    words = [c.c_uint64(word) if isinstance(word, int) else word for word in arguments]
    result = getattr(_library(), name)(*words)
    assert result == 0, f"{name} gave {result}"


def _make(name, *arguments):
    handle = c.c_uint64()
    call(name, c.byref(handle), *arguments)
    return handle.value


def new_stream():
    return _make("cuStreamCreate", _NON_BLOCKING)


def new_event():
    return _make("cuEventCreate", 0)


@contextlib.contextmanager
def capturing():
    """Captures a graph as torch does, and fails if any thread's call has invalidated it."""
    stream, graph = new_stream(), c.c_uint64()
    call("cuStreamBeginCapture_v2", stream, _GLOBAL_CAPTURE)
    yield
    call("cuStreamEndCapture", stream, c.byref(graph))
    call("cuGraphDestroy", graph)


@functools.cache
def _gate_flags():
    """Allocating may wait for a stream that is held up, so all the flags are allocated at once."""
    start = _make("cuMemHostAlloc", 4 * _MOST_GATES, _PORTABLE_AND_MAPPED)
    return iter(range(start, start + 4 * _MOST_GATES, 4))


class _Gate:
    """A wait for a value. A host function would also stall calls such as `cuMemHostRegister`."""

    def __init__(self, stream):
        self._flag = c.c_uint32.from_address(address := next(_gate_flags()))
        self._flag.value = 0
        call("cuStreamWaitValue32_v2", stream, address, 1, _WAIT_FOR_EQUAL)
        self._deadline = threading.Timer(_LONGEST_HOLD_UP, self.set)
        self._deadline.daemon = True
        self._deadline.start()

    def set(self):
        self._flag.value = 1
        self._deadline.cancel()

    def is_set(self):
        return self._flag.value == 1


def hold_up(stream):
    """Blocks `stream` until `set()` is called on the result, or for 30 s at most."""
    return _Gate(stream)


def warm_up(tensor):
    """Sends a GPU tensor once, so that sending it again behind a gate registers no memory."""
    assert tensorlease.redeem(tensor.domain.ticket(tensor)).wait(_LONGEST_HOLD_UP)


class Array:
    """An array is a range of bytes on GPU 0, which is used on one stream."""

    def __init__(self, address, size, stream, owner=None):
        self.address, self.size, self.stream, self._owner = address, size, stream, owner
        self.deleted = threading.Event()

    @classmethod
    def allocate(cls, size, managed=False):
        if managed:
            return cls(_make("cuMemAllocManaged", size, _ATTACH_GLOBAL), size, new_stream())
        return cls(_make("cuMemAlloc_v2", size), size, new_stream())

    @classmethod
    def from_dlpack(cls, tensor):
        assert tensor.__dlpack_device__() == (CUDA, 0)
        stream = new_stream()
        capsule = tensor.__dlpack__(stream=stream)
        view = _Legacy.from_address(_open_capsule(capsule, b"dltensor")).view
        assert list(view.device) == [CUDA, 0]
        return cls(view.data + view.byte_offset, tensor.nbytes, stream, capsule)

    def __dlpack__(self, stream=None):
        event = new_event()
        call("cuEventRecord", event, self.stream)
        call("cuStreamWaitEvent", stream or 0, event, 0)
        shape = (c.c_int64 * 1)(self.size)
        view = _View(self.address, (CUDA, 0), 1, (1, 8, 1, 0), shape, None, 0)
        _kept.append(_Legacy(view, None, _DELETER(lambda _, done=self.deleted: done.set())))
        return _new_capsule(c.addressof(_kept[-1]), b"dltensor", None)

    def fill(self, value):
        call("cuMemsetD8Async", self.address, value, self.size, self.stream)
        return self

    def is_idle(self):
        return _library().cuStreamQuery(c.c_uint64(self.stream)) == 0

    def values(self):
        """Waits for the array's stream, and returns the set of the array's byte values."""
        host = c.create_string_buffer(self.size)
        call("cuMemcpyDtoHAsync_v2", host, self.address, self.size, self.stream)
        call("cuStreamSynchronize", self.stream)
        return set(host.raw)
