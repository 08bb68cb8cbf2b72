# SPDX-License-Identifier: Apache-2.0
"""`torch.multiprocessing`, with its tensors and queues in a tensorlease domain.

    import tensorlease.multiprocessing as mp

The module has every name that torch's module has, and works under fork, spawn and forkserver.
Sending a tensor shares it: the sender's storage moves into the default domain in place, and its
views follow. `Queue`, `SimpleQueue`, `JoinableQueue`, `Pipe`, `Pool` and `get_context` are defined
here. All other names are torch's or the standard library's own.

As with torch's module, importing this module changes how all of `multiprocessing` pickles tensors
in this process. Every process that receives a tensor needs tensorlease installed.

Without torch, the module has the standard library's names only. If `TENSORLEASE_DISABLE` is 1, or
if this version of torch does not fit, the module makes stock objects and changes nothing.
"""

import multiprocessing as _standard
from multiprocessing import *  # noqa: F403

from tensorlease._torch import drop_ins as _drop_ins
from tensorlease._torch import patches as _patches

_has_torch = _drop_ins.import_torch()
if _has_torch:
    import torch.multiprocessing as _stock
    from torch.multiprocessing import (  # noqa: F401
        get_all_sharing_strategies,
        get_sharing_strategy,
        reductions,
        set_sharing_strategy,
    )
    from torch.multiprocessing.spawn import (  # noqa: F401
        ProcessContext,
        ProcessExitedException,
        ProcessRaisedException,
        SpawnContext,
        spawn,
        start_processes,
    )

    _patches.alias_submodules(__name__, _stock.__name__, ["pool", "queue", "reductions", "spawn"])
else:
    import multiprocessing as _stock  # type: ignore[no-redef]

if _drop_ins.activate(_drop_ins.MULTIPROCESSING):
    from tensorlease.multiprocessing._context import get_context
    from tensorlease.multiprocessing._joinable import JoinableQueue
    from tensorlease.multiprocessing._pipe import Pipe
    from tensorlease.multiprocessing._pool import Pool
    from tensorlease.multiprocessing._queues import Queue, SimpleQueue

    if _has_torch:
        from tensorlease._torch import reducers as _reducers

        _reducers.share_in_place_everywhere()
else:
    from tensorlease.multiprocessing._stock_classes import (
        JoinableQueue,
        Pool,
        Queue,
        SimpleQueue,
    )

__all__ = ["JoinableQueue", "Pipe", "Pool", "Queue", "SimpleQueue", "get_context"]
__all__ += [name for name in _standard.__all__ if name not in __all__]
_TORCH_NAMES = [
    "ProcessContext",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SpawnContext",
    "get_all_sharing_strategies",
    "get_sharing_strategy",
    "reductions",
    "set_sharing_strategy",
    "spawn",
    "start_processes",
]
if _has_torch:
    __all__ += _TORCH_NAMES


def __getattr__(name: str) -> object:
    """Returns the other attributes of the stock module, such as its submodules."""
    if name in _TORCH_NAMES:
        raise AttributeError(f"{__name__}.{name} needs torch, which cannot be imported")
    if name.startswith("__") or not hasattr(_stock, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_stock, name)
