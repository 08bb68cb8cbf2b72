# SPDX-License-Identifier: Apache-2.0
"""Runs the two ends of a transport in processes of their own.

CUDA does not survive a fork, so only those processes start it. Each pair has its own imports too,
since importing tensorlease.multiprocessing changes how torch's queues pickle.
"""

import contextlib
import importlib
import os
import signal
import traceback
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from processes import Worker

NATIVE, DROP_IN = "native queue", "tensorlease.multiprocessing"


class End(NamedTuple):
    goes_first: bool
    send: Callable
    receive: Callable
    empty: Callable
    """Takes a shape, and allocates int32 on the GPU where the transport prefers it."""


def _empty_of_torch(shape):
    return torch.empty(shape, dtype=torch.int32, device="cuda")


def native(in_pool=True):
    import tensorlease

    domain = tensorlease.Domain()
    queues = [domain.queue(f"bench-{os.getpid()}-{n}", temporary=True) for n in range(2)]
    in_domain = partial(domain.empty, dtype=torch.int32, device="cuda")
    return queues, in_domain if in_pool else _empty_of_torch


def _of_module(module, kind):
    make = getattr(importlib.import_module(module), kind)
    return [make(), make()], _empty_of_torch


# The sharing strategy does not apply to CUDA tensors.
STOCK = {
    f"torch {kind}": partial(_of_module, "torch.multiprocessing", kind)
    for kind in ("Queue", "SimpleQueue")
}
TRANSPORTS = {NATIVE: native, DROP_IN: partial(_of_module, DROP_IN, "Queue"), **STOCK}


def _in_second(function, first, subject, *args):
    """The first process would wait for ever for a second one that has failed."""
    try:
        return function(subject, *args)
    except Exception:
        traceback.print_exc()
        os.kill(first, signal.SIGKILL)
        raise


class _Pair:
    """This object lives in the first process, which starts the second."""

    def __init__(self, transport, make_subject):
        queues, empty = transport()
        ends = [End(n == 0, queues[n].put, queues[1 - n].get, empty) for n in range(2)]

        def start(end):
            # The first process must not wait for the second when the benchmark is stopped.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            return make_subject(end)

        self._second = Worker(partial(start, ends[1]))
        self._subject = start(ends[0])

    def call(self, function, *args):
        self._second.begin(partial(_in_second, function, os.getpid()), *args)
        try:
            return function(self._subject, *args), self._second.result()
        except Exception:
            # An orderly exit would wait for the second process, which ends with this one.
            traceback.print_exc()
            os._exit(1)

    def close(self):
        self._second.__exit__(None)


@contextlib.contextmanager
def pair(transport, make_subject):
    """Yields a function that has both ends call `function(subject, *args)` at once."""
    with Worker(partial(_Pair, transport, make_subject)) as first:
        yield partial(first.call, _Pair.call)
        first.call(_Pair.close)
