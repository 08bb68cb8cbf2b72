# SPDX-License-Identifier: Apache-2.0
"""Transfers GPU memory between two ranks, on an NCCL communicator that nothing else uses."""

import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from tensorlease import _timeouts
from tensorlease._native import Tensor


class NcclConnection:
    """The communicator is opened at the first transfer, so an unused connection touches no GPU."""

    def __init__(self, store: Store, sends: bool, device: int, timeout: float) -> None:
        self._store, self._sends, self._device, self._timeout = store, sends, device, timeout
        self._backend: Any = None

    def _open(self) -> None:
        torch.cuda.set_device(self._device)
        # This thread has a stream of its own, so that no transfer waits for the trainer's kernels.
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
        options = dist.ProcessGroupNCCL.Options()
        # Torch may end the process at its own timeout, so the relay's timeout must come first.
        options._timeout = timedelta(days=1, seconds=self._timeout)
        self._backend = dist.ProcessGroupNCCL(self._store, int(not self._sends), 2, options)

    def transfer(self, segments: list[Tensor]) -> None:
        """Sends or fills each segment, and waits until that is done. Raises `TimeoutError`."""
        if segments and self._backend is None:
            self._open()
        for segment in segments:
            row = segment.torch()
            if self._sends:
                self._finish(self._backend.send([row.to(f"cuda:{self._device}")], 1, 0))
            else:
                self._finish(self._backend.recv([row], 0, 0))

    def _finish(self, work: Any) -> None:
        waits = _timeouts.slices(self._timeout)
        while not work.is_completed():
            if next(waits, None) is None:
                # Aborting before the segment is dropped stops any kernel that still uses it.
                self.close()
                raise TimeoutError
            time.sleep(1e-4)
        work.wait()

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()
