# SPDX-License-Identifier: Apache-2.0
"""`torch.multiprocessing`, with its tensors and queues in a tensorlease domain.

    import tensorlease.multiprocessing as mp

The module has every name that torch's module has, and works under fork, spawn and forkserver.
Sending a tensor shares it: the sender's storage moves into the default domain in place, and its
views follow. `Queue`, `SimpleQueue`, `JoinableQueue`, `Pipe`, `Pool` and `get_context` are defined
here. All other names are torch's or the standard library's own.

As with torch's module, importing this module changes how all of `multiprocessing` pickles tensors
in this process. Every process that receives a tensor needs tensorlease installed.
"""

import multiprocessing as _standard
from multiprocessing import *  # noqa: F403

from torch.multiprocessing import (
    get_all_sharing_strategies,
    get_sharing_strategy,
    reductions,
    set_sharing_strategy,
)
from torch.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    SpawnContext,
    spawn,
    start_processes,
)

from tensorlease._torch import reducers as _reducers
from tensorlease.multiprocessing._context import get_context
from tensorlease.multiprocessing._joinable import JoinableQueue  # type: ignore[assignment]
from tensorlease.multiprocessing._pipe import Pipe
from tensorlease.multiprocessing._pool import Pool
from tensorlease.multiprocessing._queues import Queue, SimpleQueue  # type: ignore[assignment]

__all__ = [
    "JoinableQueue",
    "Pipe",
    "Pool",
    "ProcessContext",
    "ProcessExitedException",
    "ProcessRaisedException",
    "Queue",
    "SimpleQueue",
    "SpawnContext",
    "get_all_sharing_strategies",
    "get_context",
    "get_sharing_strategy",
    "reductions",
    "set_sharing_strategy",
    "spawn",
    "start_processes",
]
__all__ += [name for name in _standard.__all__ if name not in __all__]

_reducers.share_in_place_everywhere()


def __getattr__(name: str) -> object:
    """Returns the other attributes of torch's module, such as its submodules."""
    import torch.multiprocessing

    if name.startswith("__") or not hasattr(torch.multiprocessing, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.multiprocessing, name)
