# SPDX-License-Identifier: Apache-2.0
"""The code that runs in a worker process around torchdata's worker loop."""

import contextlib
import functools
import io
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from tensorlease._torch import compat, patches
from tensorlease.torch._loader.worker_errors import WorkerError


class _ResultQueue:
    """Forwards to the endpoint, which cannot see an error that torchdata has put in a tuple."""

    def __init__(self, endpoint: Any) -> None:
        self._endpoint = endpoint

    def __getattr__(self, name: str) -> Any:
        return getattr(self._endpoint, name)

    def put(self, result: tuple[object, Any]) -> None:
        number, data = result
        if type(data) is tuple:
            if type(data[0]) is compat.ExceptionWrapper:
                result = number, (WorkerError(data[0]), *data[1:])
        elif type(data.initial_state) is compat.ExceptionWrapper:
            result = number, data.initial_state
        self._endpoint.put(result)


class _TensorFinder(pickle.Pickler):
    """Pickles a value only to find its tensors, wherever they are in it."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.is_cpu and value.layout is torch.strided and not value.is_nested:
            self.tensors.append(value.detach())
        return int, ()


def _copy_tensors(value: object) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns each host tensor in a value, with a copy."""
    if type(value) in (int, float, str, bytes, bool):
        return []
    finder = _TensorFinder()
    # If the value cannot be pickled, sending it raises the error.
    with contextlib.suppress(Exception):
        finder.dump(value)
    return [(tensor, tensor.clone()) for tensor in finder.tensors]


def _watching_tensors(tracker: Any) -> type:
    """Extends torchdata's tracker of a state's changes, so that it sees a change in place.

    The tracker compares each value with the previous one, which may be the same object. It relies
    on torch's queue, which would have shared the tensors with the main process.
    """

    class WatchingTracker(tracker):  # type: ignore[misc]
        def __init__(self, state: Any) -> None:
            super().__init__(state)
            self._sent = {key: _copy_tensors(value) for key, value in self.flat_state.items()}

        def generate_delta(self, new_state: Any) -> Any:
            delta = super().generate_delta(new_state)
            for key, value in self.flat_state.items():
                pairs = self._sent.get(key)
                if key in delta or (pairs and not all(itertools.starmap(torch.equal, pairs))):
                    delta[key], self._sent[key] = value, _copy_tensors(value)
            for key in delta.keys() - self.flat_state.keys():
                self._sent.pop(key, None)
            return delta

    return WatchingTracker


def adapt(loop: Callable[..., None]) -> Callable[..., None]:
    """Returns the function for a worker to run in place of torch's or torchdata's `loop`."""
    is_torchdata = getattr(loop, "__module__", "").startswith("torchdata.")
    return functools.partial(_run, loop) if is_torchdata else loop


def _run(loop: Callable[..., None], *args: Any) -> None:
    """Runs torchdata's `loop`, whose fourth argument is the queue of results."""
    # A worker that was forked from another has the patch already.
    if not patches.STATEFUL_WORKER_STATE.is_applied:
        patches.STATEFUL_WORKER_STATE.apply(_watching_tensors(compat.StateTracker))
    loop(*args[:3], _ResultQueue(args[3]), *args[4:])
