# SPDX-License-Identifier: Apache-2.0
"""Transfers GPU memory between two ranks, on an NCCL communicator that nothing else uses.

Making a communicator blocks, and so may a send or an abort, and nothing can interrupt them. So all
of NCCL's and torch's calls are made on a thread that can be abandoned.
"""

import contextlib
import ctypes
import time
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from tensorlease._native import Tensor, _RelayGpu
from tensorlease.distributed._waiter import Waiter

_RELAXED_CAPTURE_MODE = 2
_POLL_INTERVAL = 1e-4


def _ignore_other_threads_captures() -> None:
    """Without this, an event query on this thread would invalidate the trainer's graph capture."""
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    if error := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode gave error {error}")


def _view_of(segment: Tensor) -> torch.Tensor:
    """Returns a view that owns nothing. One that did would be held until every stream is done."""
    interface = {
        "data": (_RelayGpu.address(segment), False),
        "shape": (segment.nbytes,),
        "typestr": "|u1",
        "version": 2,
    }
    owner = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(owner, device=segment.device)


class NcclConnection:
    """The communicator is opened at the first transfer, so an unused connection touches no GPU."""

    def __init__(self, store: Store, sends: bool, device: int, timeout: float) -> None:
        self._store, self._sends, self._device, self._timeout = store, sends, device, timeout
        self._waiter = Waiter(timeout)
        self._is_used = self._is_abandoned = False
        self._backend: Any = None  # Only the waiter's thread uses this.

    def transfer(self, segments: list[Tensor]) -> None:
        """Sends or fills each segment, and waits until that is done. Raises `TimeoutError`."""
        if segments and not self._is_used:
            self._is_used = True
            self._waiter.wait(self._open, self._abandon)
        for segment in segments:
            self._waiter.wait(partial(self._move_segment, segment), self._abandon)

    def close(self) -> None:
        if self._is_used:
            with contextlib.suppress(RuntimeError, TimeoutError):
                self._waiter.wait(self._abort, self._abandon)
        self._waiter.close(self._abort)

    def _abandon(self) -> None:
        self._is_abandoned = True

    def _open(self) -> None:
        stream = _RelayGpu.stream(self._device)
        _ignore_other_threads_captures()
        torch.cuda.set_device(self._device)
        # A stream from torch's pool might also be one of the trainer's.
        torch.cuda.set_stream(torch.cuda.ExternalStream(stream))  # type: ignore[no-untyped-call]
        options = dist.ProcessGroupNCCL.Options()
        # NCCL's own stream does come from a pool. Few programs use the one of high priority.
        options.is_high_priority_stream = True
        # Torch may end the process at its own timeout, so the relay's timeout must come first.
        options._timeout = timedelta(days=1, seconds=self._timeout)
        store = self._store
        # Waiting for the peer would block the store's other users. Old stores cannot be cloned.
        with contextlib.suppress(AttributeError, RuntimeError):
            store = store.clone()
        self._backend = dist.ProcessGroupNCCL(store, int(not self._sends), 2, options)
        # The first transfer makes the communicator. If it never returns, it keeps only this byte.
        self._move(torch.empty(1, dtype=torch.uint8, device=f"cuda:{self._device}"))

    def _move_segment(self, segment: Tensor) -> None:
        self._move(_view_of(segment))

    def _move(self, row: torch.Tensor) -> None:
        try:
            operation = self._backend.send if self._sends else self._backend.recv
            work = operation([row], int(self._sends), 0)
            while not work.is_completed():
                if self._is_abandoned:
                    raise TimeoutError
                time.sleep(_POLL_INTERVAL)
            work.wait()
        except BaseException:
            # Aborting before the segment is dropped stops any kernel that still uses it.
            self._abort()
            raise

    def _abort(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()
