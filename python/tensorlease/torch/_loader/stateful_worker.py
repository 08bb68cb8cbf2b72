# SPDX-License-Identifier: Apache-2.0
"""The code that runs in a worker process around torchdata's worker loop."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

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


def _copying_tensors(make_state: Callable[..., Any]) -> Callable[..., Any]:
    """Lets torchdata notice that a dataset has changed a tensor of its state in place.

    Torchdata compares each tensor with the one in the previous state, and sends it if they differ.
    A tensor always equals itself, so the states get copies, which are renewed after a change.
    """
    copies = WeakIdKeyDictionary()

    def copy(value: Any) -> Any:
        if type(value) is dict:
            return {key: copy(each) for key, each in value.items()}
        if type(value) is not torch.Tensor or value.requires_grad:
            return value
        if value.is_inference():  # Such a tensor does not count its changes.
            return value.clone()
        if value not in copies or copies[value][0] != value._version:
            copies[value] = value._version, value.clone()
        return copies[value][1]

    return lambda *args, **kwargs: copy(make_state(*args, **kwargs))


def adapt(loop: Callable[..., None]) -> Callable[..., None]:
    """Returns the function for a worker to run in place of torch's or torchdata's `loop`."""
    is_torchdata = getattr(loop, "__module__", "").startswith("torchdata.")
    return functools.partial(_run, loop) if is_torchdata else loop


def _run(loop: Callable[..., None], *args: Any) -> None:
    """Runs torchdata's `loop`, whose fourth argument is the queue of results."""
    patches.STATEFUL_WORKER_STATE.wrap(_copying_tensors)
    loop(*args[:3], _ResultQueue(args[3]), *args[4:])
