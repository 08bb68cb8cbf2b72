# SPDX-License-Identifier: Apache-2.0
"""A connection between two ranks, which carries frames and the bytes of messages.

Each connection is a Gloo backend of its own, made through the group's store. When a wait times out,
Gloo closes every connection of that backend. On the group's own backend, that would also end the
group's collectives.

Gloo's own timeout would also count the time in which the job was suspended. But without a timeout,
the wait for an operation that is half done when the connection ends never returns, and nothing can
interrupt it. So a `Waiter` does the waiting.
"""

import contextlib
import ctypes
import enum
import struct
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from tensorlease._native import Domain, Tensor, _RawMessage, _RelayGpu
from tensorlease.distributed._frames import FrameType
from tensorlease.distributed._nccl import NcclConnection
from tensorlease.distributed._outcome import RelayError
from tensorlease.distributed._waiter import Waiter

# A frame's header has its type, the number of segments and the size of the body.
_HEADER = struct.Struct("=BQQ")
# The body starts with the size of each segment, and its route.
_SEGMENT = struct.Struct("=QB")
_FRAME_SIZE = 2048
# A body of up to this many bytes travels inside its frame.
_INLINE_SIZE = _FRAME_SIZE - _HEADER.size
_OPERATION_SIZE = 64 << 20
"""The timeout applies to each operation, so that it does not limit the size of a message."""
_FRAME_TAG, _DATA_TAG, _UNUSED_TAG = range(3)
_FOREVER = timedelta(days=10_000)


class _Route(enum.IntEnum):
    HOST = 0
    GPU_THROUGH_HOST = 1
    NCCL = 2


class PeerLostError(RelayError):
    """The peer is gone or has failed, so it need not be told of the error."""


class _ErrorTranslation:
    """From Python 3.12, a generator in this role would keep a message in a cycle with its error."""

    def __init__(self, explain: Callable[[BaseException], str]) -> None:
        self._explain = explain

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError | TimeoutError):
            raise PeerLostError(self._explain(error)) from error


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _split(buffers: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Cuts buffers into views of at most one operation's size.

    The views own no memory, because an abandoned operation keeps its tensor for good. Gloo touches
    their bytes only until the operation or the connection ends.
    """
    for buffer in buffers:
        for start in range(0, buffer.nbytes, _OPERATION_SIZE):
            part = (ctypes.c_char * _OPERATION_SIZE).from_address(buffer.data_ptr() + start)
            size = min(buffer.nbytes - start, _OPERATION_SIZE)
            yield torch.frombuffer(part, dtype=torch.uint8, count=size)


class PeerConnection:
    """Only one thread may use a connection. It can be constructed on another."""

    def __init__(
        self,
        store: Store,
        peer: int,
        *,
        sends: bool,
        timeout: float,
        device: int | None,
        by_nccl: bool,
    ) -> None:
        """Connects to rank `peer`. GPU tensors arrive on `device`, or on the host if it is None."""
        self._peer, self.timeout, self._device = peer, timeout, device
        self._other = int(sends)  # This is the peer's rank in the backend, where the sender is 0.
        self._out, self._in = bytearray(_FRAME_SIZE), bytearray(_FRAME_SIZE)
        self._out_tensor, self._in_tensor = _as_tensor(self._out), _as_tensor(self._in)
        self._pending_receive: Any = None
        self._waiter = Waiter(timeout)
        self._nccl = None
        self._has_compared_gpus = False
        if by_nccl and device is not None:
            self._nccl = NcclConnection(PrefixStore("nccl", store), sends, device, timeout)
        with self._translating_errors():
            self._gloo: Any = dist.ProcessGroupGloo(
                PrefixStore("gloo", store), 1 - self._other, 2, timedelta(seconds=timeout)
            )

    def close(self) -> None:
        self._waiter.close()
        self._pending_receive = self._gloo = None
        if self._nccl is not None:
            self._nccl.close()

    def _wait(self, work: Any) -> None:
        self._waiter.wait(partial(work.wait, _FOREVER), self._disconnect)

    def _disconnect(self) -> None:
        """Closes the connection by letting a wait time out."""
        with contextlib.suppress(RuntimeError):
            work = self._gloo.recv([_as_tensor(bytearray(1))], self._other, _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))

    def _translating_errors(self) -> _ErrorTranslation:
        """Turns the errors of Gloo and NCCL into `PeerLostError`."""
        return _ErrorTranslation(self._explain)

    def _explain(self, error: BaseException) -> str:
        if self._pending_receive is not None:
            # A peer that fails sends the reason before it disconnects.
            with contextlib.suppress(RuntimeError):
                self._pending_receive.wait(timedelta(milliseconds=1))
                self._read_frame()
        if isinstance(error, TimeoutError) or "timed out" in str(error).lower():
            return f"rank {self._peer} gave no answer for {self.timeout:g} s"
        return f"the connection to rank {self._peer} was lost"

    def _post_receive(self) -> None:
        if self._pending_receive is None:
            self._pending_receive = self._gloo.recv([self._in_tensor], self._other, _FRAME_TAG)

    def _read_frame(self) -> tuple[FrameType, int, int]:
        kind, segments, size = _HEADER.unpack_from(self._in)
        if kind == FrameType.FAILED:
            reason = self._in[_HEADER.size :][:size].decode(errors="replace")
            raise PeerLostError(f"rank {self._peer} stopped: {reason}")
        return FrameType(kind), segments, size

    def _send_frame(self, kind: FrameType, body: bytes = b"", segments: int = 0) -> Any:
        _HEADER.pack_into(self._out, 0, kind, segments, len(body))
        if len(body) <= _INLINE_SIZE:
            self._out[_HEADER.size : _HEADER.size + len(body)] = body
        return self._gloo.send([self._out_tensor], self._other, _FRAME_TAG)

    def _transfer(self, operation: Any, buffers: list[torch.Tensor]) -> None:
        try:
            for work in [operation([part], self._other, _DATA_TAG) for part in _split(buffers)]:
                self._wait(work)
        except BaseException:
            # The caller may free the buffers next, so Gloo must stop using them.
            self._disconnect()
            raise

    def send_control(self, kind: FrameType) -> None:
        with self._translating_errors():
            self._post_receive()
            self._wait(self._send_frame(kind))

    def send_final(self, kind: FrameType, reason: str = "") -> None:
        """Sends a frame that expects no answer, and ignores a failure to send it."""
        with contextlib.suppress(RuntimeError, TimeoutError):
            self._wait(self._send_frame(kind, reason.encode(errors="replace")[:_INLINE_SIZE]))

    def _next_frame(self) -> tuple[FrameType, int, int]:
        self._post_receive()
        pending, self._pending_receive = self._pending_receive, None
        self._wait(pending)
        return self._read_frame()

    def _inline_body(self, size: int) -> bytearray:
        return self._in[_HEADER.size : _HEADER.size + size]

    def _own_gpu(self) -> bytes:
        """This starts CUDA, so the ranks compare their GPUs only when a GPU tensor is to cross."""
        return b"" if self._device is None else _RelayGpu.uuid(self._device).encode()

    def _compare_gpus(self) -> None:
        """NCCL refuses two ranks on one GPU, whose tensors therefore go through the host."""
        self._has_compared_gpus = True
        own = self._own_gpu()
        self.send_control(FrameType.WHICH_GPU)
        with self._translating_errors():
            _, _, size = self._next_frame()
        if self._inline_body(size) == own:
            self._nccl = None

    def _route_of(self, segment: Tensor) -> _Route:
        if (device := segment.device) == "cpu":
            return _Route.HOST
        # A communicator has one device, and torch would copy to it on the trainer's stream.
        if self._nccl is None or device != f"cuda:{self._device}":
            return _Route.GPU_THROUGH_HOST
        if not self._has_compared_gpus:
            self._compare_gpus()
        return _Route.GPU_THROUGH_HOST if self._nccl is None else _Route.NCCL

    def send(self, description: bytes, segments: list[Tensor]) -> None:
        routes = [(row, self._route_of(row)) for row in segments]
        body = b"".join(_SEGMENT.pack(row.nbytes, route) for row, route in routes) + description
        buffers = [] if len(body) <= _INLINE_SIZE else [_as_tensor(bytearray(body))]
        buffers += [
            (row if route is _Route.HOST else _RelayGpu.download(row.domain, row)).torch()
            for row, route in routes
            if route is not _Route.NCCL
        ]
        with self._translating_errors():
            self._post_receive()
            frame = self._send_frame(FrameType.MESSAGE, body, len(segments))
            self._transfer(self._gloo.send, buffers)
            self._wait(frame)
            if self._nccl is not None:
                self._nccl.transfer([row for row, route in routes if route is _Route.NCCL])

    def receive(self, domain: Domain) -> FrameType | _RawMessage:
        """Returns the peer's next message, placed in `domain`, or the type of any other frame."""
        with self._translating_errors():
            kind, count, size = self._next_frame()
        if kind is FrameType.WHICH_GPU:
            own = self._own_gpu()
            with self._translating_errors():
                self._post_receive()
                self._wait(self._send_frame(FrameType.WHICH_GPU, own))
                kind, count, size = self._next_frame()
        if kind is not FrameType.MESSAGE:
            return kind
        if size <= _INLINE_SIZE:
            body = self._inline_body(size)
        else:
            body = bytearray(size)
            with self._translating_errors():
                self._transfer(self._gloo.recv, [_as_tensor(body)])
        start = count * _SEGMENT.size
        places = [(size, _Route(route)) for size, route in _SEGMENT.iter_unpack(body[:start])]
        segments = self._receive_segments(domain, places)
        return _RawMessage.assemble(bytes(memoryview(body)[start:]), segments, domain)

    def _allocate(self, domain: Domain, size: int, route: _Route) -> Tensor:
        if route is not _Route.NCCL:
            return domain.empty(size, "uint8")
        if self._nccl is None or self._device is None:
            raise RelayError(f"rank {self._peer} sent by NCCL, which this connection lacks")
        return _RelayGpu.empty(domain, size, self._device)

    def _receive_segments(self, domain: Domain, places: list[tuple[int, _Route]]) -> list[Tensor]:
        routes = [(self._allocate(domain, size, route), route) for size, route in places]
        buffers = [row.torch() for row, route in routes if route is not _Route.NCCL]
        with self._translating_errors():
            self._transfer(self._gloo.recv, buffers)
            if self._nccl is not None:
                self._nccl.transfer([row for row, route in routes if route is _Route.NCCL])
        if self._device is None:
            return [row for row, _ in routes]
        staged = [row for row, route in routes if route is _Route.GPU_THROUGH_HOST]
        uploads = iter(_RelayGpu.upload(domain, staged, self._device))
        return [next(uploads) if route is _Route.GPU_THROUGH_HOST else row for row, route in routes]
