# SPDX-License-Identifier: Apache-2.0
"""The code that runs in a worker process, around torch's own worker loop.

A task is (task id, command, argument), and its result is (task id, batch number, data). A pool
never uses an id twice, so it can tell the result of a pending task from a stale or repeated result.
"""

import atexit
import contextlib
import gc
import os
import pickle
import random
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from tensorlease import _native
from tensorlease._errors import ClosedError
from tensorlease._native import Queue, Tensor
from tensorlease._serialization import handles
from tensorlease._torch import compat, storages
from tensorlease._torch.worker_server import server
from tensorlease.torch._loader import collate, fetch_timing, parent_death
from tensorlease.torch._loader.born_shared import BornShared
from tensorlease.torch._loader.worker_errors import WorkerError

# These are the commands. RUN passes its argument to torch's loop.
RUN, SAVE_RANDOM_STATE, RESTORE_RANDOM_STATE, RESEED = range(4)
# These are the indices of the flags that a pool shares with its workers, one byte each. A worker
# sets INTERRUPTED when it survives Ctrl-C, and the flag STARTED + id once it is able to.
STOPPING, DISCARDING, INTERRUPTED, STARTED = range(4)
# These are positions among the arguments of torch's loop.
_AUTO_COLLATION, _COLLATE_FN = 5, 6


def _save_random_state() -> bytes:
    numpy = sys.modules.get("numpy")
    torch_state = bytearray(torch.get_rng_state().tolist())
    return pickle.dumps((random.getstate(), torch_state, numpy and numpy.random.get_state()))


def _restore_random_state(state: bytes) -> None:
    python_state, torch_state, numpy_state = pickle.loads(state)
    random.setstate(python_state)
    torch.set_rng_state(torch.frombuffer(torch_state, dtype=torch.uint8))
    if numpy_state is not None:
        sys.modules["numpy"].random.set_state(numpy_state)


def _reseed(seed: str) -> None:
    random.seed(seed)
    torch.manual_seed(random.getrandbits(63))
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(random.getrandbits(32))


class WorkerEndpoint:
    """A worker's side of its pool. Torch's loop uses it as both queues and as the event."""

    def __init__(
        self, worker_id: int, tasks: Queue, results: Queue, flags: Tensor, loader_id: str
    ) -> None:
        self._id, self._loader_id = worker_id, loader_id
        self._where = f"in DataLoader worker process {worker_id}, while sending a batch"
        self._tasks, self._results, self._flags = tasks, results, flags
        self._task_id = 0
        self._is_closed = False
        self._may_interrupt = True
        # The number of a batch that has been encoded, and is sent once torch's loop has dropped it.
        self._unsent: tuple[object] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Another library's context, such as loky's, may lack the reducer of our tensors."""
        return vars(self) | {"_flags": handles.ByReference(self._flags)}

    def run(self, worker_socket: socket.socket, loop: Callable[..., None], args: list[Any]) -> None:
        """Sets the worker process up, and then runs torch's loop."""
        parent_death.kill_on_close(worker_socket, os.getpid())
        # A garbage collection would write to, and so copy, every page of the parent's objects.
        # A worker server has frozen its own.
        if not server.is_warm_worker:
            gc.freeze()
            # Extension modules report frozen objects as leaks when a spawned worker ends.
            atexit.register(gc.unfreeze)
        self._flag_bytes = memoryview(self._flags)  # type: ignore[arg-type]
        self._sender = _native._BatchSender(self._results)
        self._born = BornShared(self._results.domain, covers_dataset=not args[_AUTO_COLLATION])
        args[_COLLATE_FN] = self._born.cover(args[_COLLATE_FN])
        collate.collate_into(self._results.domain)
        args[_COLLATE_FN] = collate.shortcut(args[_COLLATE_FN], self._results.domain)
        storages.share_through(self._results.domain)
        self._timer = fetch_timing.time_this_worker(self._results.domain, self._loader_id, self._id)
        self._inherited_handler = signal.getsignal(signal.SIGINT)
        # Unlike SIG_IGN, a handler does not pass to the programs that a dataset runs.
        if callable(self._inherited_handler):
            signal.signal(signal.SIGINT, self._handle_ctrl_c)
            _native._watch_sigint()
        self._flag_bytes[STARTED + self._id] = True
        with contextlib.suppress(KeyboardInterrupt):
            loop(*args)
            self._may_interrupt = False

    def _handle_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        """Lets Ctrl-C end this worker only if the pool stops. The main process may catch it."""
        is_from_outside = _native._take_foreign_sigint()
        try:
            self._inherited_handler(number, frame)  # type: ignore[misc, operator]
        except KeyboardInterrupt:
            # Some datasets put a time limit on a sample by interrupting themselves.
            if not is_from_outside:
                raise
            self._flag_bytes[INTERRUPTED] = True
            if self._flag_bytes[STOPPING] and self._may_interrupt:
                self._may_interrupt = False
                raise

    def is_set(self) -> bool:
        return self._is_closed or bool(self._flag_bytes[STOPPING])

    def get(self, timeout: float | None = None) -> Any:
        """Returns the next argument for torch's loop, after carrying out any other commands."""
        self._born.close()
        if self._unsent is not None:
            self._flush(*self._unsent)
        self._timer.rest()
        while True:
            try:
                self._task_id, command, argument = self._tasks.get(True, timeout)
            except ClosedError:
                self._is_closed = True
                return None
            if command == RUN:
                if self._born.covers_dataset:
                    self._born.open_for_dataset()
                return argument
            if command == SAVE_RANDOM_STATE:
                self._send(None, _save_random_state())
            elif command == RESTORE_RANDOM_STATE:
                _restore_random_state(argument)
            else:
                _reseed(argument)

    def put(self, result: tuple[object, object]) -> None:
        """Sends a batch, or else the error that sending the batch raised."""
        self._born.close()
        if self._flag_bytes[DISCARDING]:
            return
        number, data = result
        if type(data) is compat.ExceptionWrapper:
            data = WorkerError(data)
        try:
            if self._sender.put((self._task_id, number, data)):
                self._unsent = (number,)
        except Exception:
            self._send_error(number)

    def _flush(self, number: object) -> None:
        self._unsent = None
        try:
            self._sender.flush()
        except Exception:
            self._send_error(number)
        self._born.learn(self._sender)

    def _send_error(self, number: object) -> None:
        self._send(number, WorkerError(compat.ExceptionWrapper(where=self._where)))

    def _send(self, number: object, data: object) -> None:
        with contextlib.suppress(ClosedError):
            self._results._by_snapshot().put((self._task_id, number, data))

    def cancel_join_thread(self) -> None:
        """Does nothing, as there is no feeder thread."""

    def close(self) -> None:
        """Does nothing, as the pool closes the queues."""
