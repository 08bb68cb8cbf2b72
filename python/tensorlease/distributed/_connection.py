# SPDX-License-Identifier: Apache-2.0
"""A connection between two ranks, which carries frames and the bytes of messages.

Each connection is a Gloo backend of its own, made through the group's store. When a wait times out,
Gloo closes every connection of that backend. On the group's own backend, that would also end the
group's collectives.
"""

import contextlib
import ctypes
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from tensorlease._native import Domain, Tensor, _RawMessage
from tensorlease.distributed._frames import FrameType
from tensorlease.distributed._nccl import NcclConnection
from tensorlease.distributed._outcome import RelayError
from tensorlease.distributed._waiter import Waiter

# A frame's header has its type, the number of segments and the size of the body.
_HEADER = struct.Struct("=BQQ")
# The body starts with the size of each segment, and whether the segment was on a GPU.
_SEGMENT = struct.Struct("=Q?")
_FRAME_SIZE = 2048
# A body of up to this many bytes travels inside its frame.
_INLINE_SIZE = _FRAME_SIZE - _HEADER.size
_OPERATION_SIZE = 64 << 20
"""The timeout applies to each operation, so that it does not limit the size of a message."""
_FRAME_TAG, _DATA_TAG, _UNUSED_TAG = range(3)


class PeerLostError(RelayError):
    """The peer is gone or has failed, so it need not be told of the error."""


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
        self._peer, self._timeout, self._device = peer, timeout, device
        self._other = int(sends)  # This is the peer's rank in the backend, where the sender is 0.
        self._out, self._in = bytearray(_FRAME_SIZE), bytearray(_FRAME_SIZE)
        self._out_tensor, self._in_tensor = _as_tensor(self._out), _as_tensor(self._in)
        self._pending_receive: Any = None
        self._waiter = Waiter(timeout)
        self._nccl = None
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
        self._waiter.wait(work, self._disconnect)

    def _disconnect(self) -> None:
        """Closes the connection by letting a wait time out."""
        with contextlib.suppress(RuntimeError):
            work = self._gloo.recv([_as_tensor(bytearray(1))], self._other, _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns the errors of Gloo and NCCL into `PeerLostError`."""
        try:
            yield
        except (RuntimeError, TimeoutError) as error:
            if self._pending_receive is not None:
                # A peer that fails sends the reason before it disconnects.
                with contextlib.suppress(RuntimeError):
                    self._pending_receive.wait(timedelta(milliseconds=1))
                    self._read_frame()
            if isinstance(error, TimeoutError) or "timed out" in str(error).lower():
                text = f"rank {self._peer} gave no answer for {self._timeout:g} s"
            else:
                text = f"the connection to rank {self._peer} was lost"
            raise PeerLostError(text) from error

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

    def send(self, description: bytes, segments: list[Tensor]) -> None:
        places = [(row, row.device != "cpu") for row in segments]
        body = b"".join(_SEGMENT.pack(row.nbytes, on_gpu) for row, on_gpu in places) + description
        buffers = [] if len(body) <= _INLINE_SIZE else [_as_tensor(bytearray(body))]
        by_nccl = []
        for row, on_gpu in places:
            if on_gpu and self._nccl is not None:
                by_nccl.append(row)
            else:
                buffers.append((row.domain.copy(row, device="cpu") if on_gpu else row).torch())
        with self._translating_errors():
            self._post_receive()
            frame = self._send_frame(FrameType.MESSAGE, body, len(segments))
            self._transfer(self._gloo.send, buffers)
            self._wait(frame)
            if self._nccl is not None:
                self._nccl.transfer(by_nccl)

    def receive(self, domain: Domain) -> FrameType | _RawMessage:
        """Returns the peer's next message, placed in `domain`, or the type of any other frame."""
        with self._translating_errors():
            self._post_receive()
            pending, self._pending_receive = self._pending_receive, None
            self._wait(pending)
            kind, count, size = self._read_frame()
            if kind is not FrameType.MESSAGE:
                return kind
            if size <= _INLINE_SIZE:
                body = self._in[_HEADER.size : _HEADER.size + size]
            else:
                body = bytearray(size)
                self._transfer(self._gloo.recv, [_as_tensor(body)])
        start = count * _SEGMENT.size
        segments = self._receive_segments(domain, list(_SEGMENT.iter_unpack(body[:start])))
        return _RawMessage.assemble(bytes(memoryview(body)[start:]), segments, domain)

    def _receive_segments(self, domain: Domain, places: list[tuple[int, bool]]) -> list[Tensor]:
        gpu = "cpu" if self._device is None else f"cuda:{self._device}"
        segments = [
            domain.empty(size, "uint8", device=gpu if on_gpu and self._nccl else None)
            for size, on_gpu in places
        ]
        buffers = [segment.torch() for segment in segments if segment.device == "cpu"]
        with self._translating_errors():
            self._transfer(self._gloo.recv, buffers)
            if self._nccl is not None:
                self._nccl.transfer([segment for segment in segments if segment.device != "cpu"])
        return [
            domain.copy(segment, device=gpu) if on_gpu and segment.device != gpu else segment
            for segment, (_, on_gpu) in zip(segments, places, strict=True)
        ]
