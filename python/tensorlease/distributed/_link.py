# SPDX-License-Identifier: Apache-2.0
"""A connection between two ranks.

It is a Gloo backend of its own, made through the group's store. When a wait times out, Gloo closes
every connection of that backend, which on the group's own would end its collectives too.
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

from tensorlease._native import Domain, Tensor, _Raw
from tensorlease.distributed._nccl import NcclLink
from tensorlease.distributed._outcome import RelayError
from tensorlease.distributed._waiter import Waiter
from tensorlease.distributed._words import Word

_HEAD = struct.Struct("=BQQ")  # the word, the number of segments, the size of the body
_SEGMENT = struct.Struct("=Q?")  # its size, and whether it was on a GPU
_FRAME = 2048
_ROOM = _FRAME - _HEAD.size
_CHUNK = 64 << 20
"""The timeout is for this many bytes, so that it does not limit the size of a message."""
_FRAMES, _DATA, _NEVER_SENT = range(3)


class LinkError(RelayError):
    """The peer is gone, or has failed. There is nobody to tell."""


def _over(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _chunks(rows: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Views that hold nothing, since an operation that is left behind keeps its tensor for good.

    Gloo touches their bytes only until the operation or the connection ends.
    """
    for row in rows:
        for start in range(0, row.nbytes, _CHUNK):
            chunk = (ctypes.c_char * _CHUNK).from_address(row.data_ptr() + start)
            yield torch.frombuffer(chunk, dtype=torch.uint8, count=min(row.nbytes - start, _CHUNK))


class Link:
    """One thread's, except that another may make it."""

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
        """GPU tensors arrive on `device`, or without one on the host."""
        self._peer, self._other, self._timeout, self._device = peer, int(sends), timeout, device
        self._out, self._in = bytearray(_FRAME), bytearray(_FRAME)
        self._out_tensor, self._in_tensor = _over(self._out), _over(self._in)
        self._listening: Any = None
        self._waiter = Waiter(timeout)
        self._nccl = None
        if by_nccl and device is not None:
            self._nccl = NcclLink(PrefixStore("nccl", store), sends, device, timeout)
        with self._on_the_wire():
            self._gloo: Any = dist.ProcessGroupGloo(
                PrefixStore("gloo", store), 1 - self._other, 2, timedelta(seconds=timeout)
            )

    def close(self) -> None:
        self._waiter.close()
        self._listening = self._gloo = None
        if self._nccl is not None:
            self._nccl.close()

    def _wait(self, work: Any) -> None:
        self._waiter.wait(work, self._hang_up)

    def _hang_up(self) -> None:
        """Closes the connection, by letting a wait time out."""
        with contextlib.suppress(RuntimeError):
            work = self._gloo.recv([_over(bytearray(1))], self._other, _NEVER_SENT)
            work.wait(timedelta(milliseconds=1))

    @contextlib.contextmanager
    def _on_the_wire(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TimeoutError) as error:
            if self._listening is not None:
                # A peer that fails says why before it hangs up.
                with contextlib.suppress(RuntimeError):
                    self._listening.wait(timedelta(milliseconds=1))
                    self._read_frame()
            if isinstance(error, TimeoutError) or "timed out" in str(error).lower():
                text = f"rank {self._peer} gave no answer for {self._timeout:g} s"
            else:
                text = f"the connection to rank {self._peer} was lost"
            raise LinkError(text) from error

    def _listen(self) -> None:
        if self._listening is None:
            self._listening = self._gloo.recv([self._in_tensor], self._other, _FRAMES)

    def _read_frame(self) -> tuple[Word, int, int]:
        word, segments, size = _HEAD.unpack_from(self._in)
        if word == Word.FAILED:
            reason = self._in[_HEAD.size :][:size].decode(errors="replace")
            raise LinkError(f"rank {self._peer} stopped: {reason}")
        return Word(word), segments, size

    def _send_frame(self, word: Word, body: bytes = b"", segments: int = 0) -> Any:
        _HEAD.pack_into(self._out, 0, word, segments, len(body))
        if len(body) <= _ROOM:
            self._out[_HEAD.size : _HEAD.size + len(body)] = body
        return self._gloo.send([self._out_tensor], self._other, _FRAMES)

    def _move(self, operation: Any, rows: list[torch.Tensor]) -> None:
        try:
            for work in [operation([chunk], self._other, _DATA) for chunk in _chunks(rows)]:
                self._wait(work)
        except BaseException:
            # The rows may be freed next.
            self._hang_up()
            raise

    def say(self, word: Word) -> None:
        with self._on_the_wire():
            self._listen()
            self._wait(self._send_frame(word))

    def say_last(self, word: Word, reason: str = "") -> None:
        """Expects no answer, and minds no failure."""
        with contextlib.suppress(RuntimeError, TimeoutError):
            self._wait(self._send_frame(word, reason.encode(errors="replace")[:_ROOM]))

    def send(self, description: bytes, segments: list[Tensor]) -> None:
        places = [(row, row.device != "cpu") for row in segments]
        body = b"".join(_SEGMENT.pack(row.nbytes, on_gpu) for row, on_gpu in places) + description
        rows = [] if len(body) <= _ROOM else [_over(bytearray(body))]
        by_nccl = []
        for row, on_gpu in places:
            if on_gpu and self._nccl is not None:
                by_nccl.append(row)
            else:
                rows.append((row.domain.copy(row, device="cpu") if on_gpu else row).torch())
        with self._on_the_wire():
            self._listen()
            frame = self._send_frame(Word.MESSAGE, body, len(segments))
            self._move(self._gloo.send, rows)
            self._wait(frame)
            if self._nccl is not None:
                self._nccl.move(by_nccl)

    def receive(self, domain: Domain) -> Word | _Raw:
        """The peer's next word, or its next message, in `domain`."""
        with self._on_the_wire():
            self._listen()
            listening, self._listening = self._listening, None
            self._wait(listening)
            word, count, size = self._read_frame()
            if word is not Word.MESSAGE:
                return word
            if size <= _ROOM:
                body = self._in[_HEAD.size : _HEAD.size + size]
            else:
                body = bytearray(size)
                self._move(self._gloo.recv, [_over(body)])
        start = count * _SEGMENT.size
        segments = self._receive_segments(domain, list(_SEGMENT.iter_unpack(body[:start])))
        return _Raw.assemble(bytes(memoryview(body)[start:]), segments, domain)

    def _receive_segments(self, domain: Domain, places: list[tuple[int, bool]]) -> list[Tensor]:
        gpu = "cpu" if self._device is None else f"cuda:{self._device}"
        segments = [
            domain.empty(size, "uint8", device=gpu if on_gpu and self._nccl else None)
            for size, on_gpu in places
        ]
        rows = [segment.torch() for segment in segments if segment.device == "cpu"]
        with self._on_the_wire():
            self._move(self._gloo.recv, rows)
            if self._nccl is not None:
                self._nccl.move([segment for segment in segments if segment.device != "cpu"])
        return [
            domain.copy(segment, device=gpu) if on_gpu and segment.device != gpu else segment
            for segment, (_, on_gpu) in zip(segments, places, strict=True)
        ]
