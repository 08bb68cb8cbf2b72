# SPDX-License-Identifier: Apache-2.0
"""What runs in a worker, around torch's own loop.

A task is (serial, order, argument), and its result is (serial, batch number, data). A pool never
uses a serial twice, so it can tell a result that it awaits from a stale or a repeated one.
"""

import contextlib
import gc
import os
import pickle
import random
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper

from tensorlease._errors import ClosedError
from tensorlease._native import Queue, Tensor
from tensorlease._torch import (
    tensors as _torch_sharing,  # noqa: F401  (or else each worker would import it)
)
from tensorlease.torch._loader import collate as _collate
from tensorlease.torch._loader import lifeline as _lifeline

# The orders. RUN passes its argument to torch's loop.
RUN, SAVE_RANDOM_STATE, RESTORE_RANDOM_STATE, RESEED = range(4)
# The bytes of a pool's flags.
STOPPING, DISCARDING = range(2)


def _save_random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    of_torch = bytearray(torch.get_rng_state().tolist())
    return pickle.dumps((random.getstate(), of_torch, numpy and numpy.random.get_state()))


def _restore_random_state(state: bytes) -> None:
    of_python, of_torch, of_numpy = pickle.loads(state)
    random.setstate(of_python)
    torch.set_rng_state(torch.frombuffer(of_torch, dtype=torch.uint8))
    if of_numpy is not None:
        sys.modules["numpy"].random.set_state(of_numpy)


def _reseed(seed: str) -> None:
    random.seed(seed)
    torch.manual_seed(random.getrandbits(63))
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(random.getrandbits(32))


class Link:
    """A worker's side of its pool. Torch's loop takes it for both its queues and its event."""

    def __init__(self, worker_id: int, tasks: Queue, results: Queue, flags: Tensor) -> None:
        self._where = f"in DataLoader worker process {worker_id}, while sending a batch"
        self._tasks = tasks
        self._results = results
        self._flags = flags
        self._serial = 0
        self._is_dismissed = False

    def run(self, lifeline: socket.socket, loop: Callable[..., None], args: list[Any]) -> None:
        _lifeline.tie(lifeline, os.getpid())
        # A collection would write to, and so copy, every page of the parent's objects.
        gc.freeze()
        self._flag = memoryview(self._flags)  # type: ignore[arg-type]
        _collate.collate_into(self._results.domain)
        loop(*args)

    def is_set(self) -> bool:
        return self._is_dismissed or bool(self._flag[STOPPING])

    def get(self, timeout: float | None = None) -> Any:
        while True:
            try:
                self._serial, order, argument = self._tasks.get(True, timeout)
            except ClosedError:
                self._is_dismissed = True
                return None
            if order == RUN:
                return argument
            if order == SAVE_RANDOM_STATE:
                self._send(None, _save_random_state())
            elif order == RESTORE_RANDOM_STATE:
                _restore_random_state(argument)
            else:
                _reseed(argument)

    def put(self, result: tuple[object, object]) -> None:
        if self._flag[DISCARDING]:
            return
        number, data = result
        try:
            self._send(number, data)
        except Exception:
            self._send(number, ExceptionWrapper(where=self._where))  # type: ignore[no-untyped-call]

    def _send(self, number: object, data: object) -> None:
        with contextlib.suppress(ClosedError):
            self._results.put((self._serial, number, data))

    def cancel_join_thread(self) -> None:
        """There is no such thread."""

    def close(self) -> None:
        """The pool closes the queues."""
