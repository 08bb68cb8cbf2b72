# SPDX-License-Identifier: Apache-2.0
"""Defines a link for each of the transports that are compared.

A link is made before its two processes fork. `open(index)` gives each of them an `End`, whose
messages are a float32 torch tensor or a list of them.
"""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import struct
from collections.abc import Callable
from multiprocessing import shared_memory
from typing import NamedTuple

import torch

OURS, DROP_IN = "native queue", "tensorlease.multiprocessing"

DEPTH = 8
"""This many messages may be in flight."""


class End(NamedTuple):
    send: Callable
    receive: Callable
    empty: Callable = torch.empty
    allocating: Callable = contextlib.nullcontext


class Queues:
    """This link has a queue for each direction."""

    def __init__(self, make_queue, *allocators):
        self._queues, self._allocators = (make_queue(0), make_queue(1)), allocators

    def open(self, index):
        return End(self._queues[index].put, self._queues[1 - index].get, *self._allocators)


def native():
    import tensorlease

    domain = tensorlease.Domain()
    return Queues(
        lambda index: domain.queue(f"bench-{os.getpid()}-{index}", capacity=DEPTH, temporary=True),
        lambda shape, device=None: domain.empty(shape, torch.float32, device=device),
        domain.allocating,
    )


def multiprocessing_queues(module, strategy="file_descriptor", simple=False, empty=torch.empty):
    mp = importlib.import_module(module)
    mp.set_sharing_strategy(strategy)
    return Queues(lambda _: mp.SimpleQueue() if simple else mp.Queue(DEPTH), empty)


def empty_shared_by_torch(shape):
    """Allocates a shared tensor in the way that the workers of torch's DataLoader do."""
    storage = torch.UntypedStorage._new_shared(4 * torch.Size(shape).numel())
    return torch.empty(0).set_(storage).view(shape)


# A transport that carries bytes puts a header before each tensor. The header has the number of
# tensors that follow, the numbers of elements and of dimensions, and the shape.
_HEADER = struct.Struct("8q")
_PADDING = [(0,) * (5 - ndim) for ndim in range(6)]


def packed_size(message):
    tensors = message if isinstance(message, list) else [message]
    return sum(_HEADER.size + tensor.nbytes for tensor in tensors)


def _pack_one(buffer, address, offset, tensor, following):
    shape = tensor.shape
    numel, ndim = tensor.numel(), len(shape)
    _HEADER.pack_into(buffer, offset, following, numel, ndim, *shape, *_PADDING[ndim])
    ctypes.memmove(address + offset + _HEADER.size, tensor.data_ptr(), 4 * numel)
    return offset + _HEADER.size + 4 * numel


def _pack(buffer, address, message):
    if type(message) is not list:
        _pack_one(buffer, address, 0, message, 0)
        return
    offset = 0
    for index, tensor in enumerate(message):
        offset = _pack_one(buffer, address, offset, tensor, len(message) - 1 - index)


def _unpack(buffer):
    tensors, offset, following = [], 0, 1
    while following:
        following, numel, ndim, *shape = _HEADER.unpack_from(buffer, offset)
        offset += _HEADER.size
        tensor = torch.frombuffer(buffer, dtype=torch.float32, count=numel, offset=offset)
        tensors.append(tensor if ndim == 1 else tensor.view(shape[:ndim]))
        offset += 4 * numel
    return tensors if len(tensors) > 1 else tensors[0]


class Iceoryx2:
    """This link publishes iceoryx2 samples of a fixed size. The receiver polls."""

    def __init__(self, size):
        self._size, self._name = size, f"tensorlease-bench-{os.getpid()}"

    def open(self, index):
        import iceoryx2 as iox2

        class Sample(ctypes.Structure):
            _fields_ = (("bytes", ctypes.c_uint8 * self._size),)

        iox2.set_log_level(iox2.LogLevel.Error)
        self._node = iox2.NodeBuilder.new().create(iox2.ServiceType.Ipc)
        services = [
            self._node.service_builder(iox2.ServiceName.new(f"{self._name}-{direction}"))
            .publish_subscribe(Sample)
            .max_subscribers(1)
            .subscriber_max_buffer_size(DEPTH)
            .enable_safe_overflow(False)
            .open_or_create()
            for direction in (0, 1)
        ]
        subscriber = services[1 - index].subscriber_builder().create()
        publisher = services[index].publisher_builder().create()
        self._ports = publisher, subscriber
        while services[index].dynamic_config.number_of_subscribers == 0:
            os.sched_yield()
        loan, take, at = publisher.loan_uninit, subscriber.receive, Sample.from_address

        def send(message):
            sample = loan()
            address = sample.payload_ptr
            _pack(at(address), address, message)
            sample.assume_init().send()

        def receive():
            while (sample := take()) is None:
                pass
            buffer = at(sample.payload_ptr)
            buffer.sample = sample
            return _unpack(buffer)

        return End(send, receive)


class SharedMemoryRing:
    """This link has a segment of reused slots for each direction, which semaphores count.

    A received tensor is valid only until the next receive.
    """

    def __init__(self, size):
        self._size = size
        self._segments = [shared_memory.SharedMemory(create=True, size=DEPTH * size) for _ in "ab"]
        for segment in self._segments:
            segment.unlink()
        # Each receive frees the slot of the previous message.
        self._free = [multiprocessing.Semaphore(DEPTH - 1) for _ in "ab"]
        self._filled = [multiprocessing.Semaphore(0) for _ in "ab"]

    def _slots(self, direction):
        kind = ctypes.c_uint8 * self._size
        base = ctypes.addressof(kind.from_buffer(self._segments[direction].buf))
        while True:
            yield from (kind.from_address(base + slot * self._size) for slot in range(DEPTH))

    def open(self, index):
        outgoing, incoming = self._slots(index), self._slots(1 - index)

        def send(message):
            self._free[index].acquire()
            slot = next(outgoing)
            _pack(slot, ctypes.addressof(slot), message)
            self._filled[index].release()

        def receive():
            self._filled[1 - index].acquire()
            self._free[1 - index].release()
            return _unpack(next(incoming))

        return End(send, receive)
