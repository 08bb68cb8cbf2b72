# SPDX-License-Identifier: Apache-2.0
"""PyTorch's data loader on recycled shared memory, and models' weights in the catalog.

Use `DataLoader` in place of torch's class, or call `install` if a framework builds the loader. Wrap
a dataset in `CachedDataset` to decode each sample once. Use `publish_state_dict` and
`load_state_dict` to run one copy of a model in many processes, and a `Checkpointer` to resume
after a crash. `status` says what is in effect.

`DataLoader` has torch's own workers, and `install` does nothing, if `TENSORLEASE_DISABLE` is 1 or
if this version of torch does not fit.
"""

from tensorlease.torch._cache.dataset import CachedDataset
from tensorlease.torch._checkpoint.checkpointer import Checkpointer
from tensorlease.torch._loader.idle_pools import set_max_idle_pools
from tensorlease.torch._loader.loader import DataLoader, install, uninstall
from tensorlease.torch._loader.timing import LoaderStats
from tensorlease.torch._status import Status, status
from tensorlease.torch._weights.weights import load_state_dict, publish_state_dict

__all__ = [
    "CachedDataset",
    "Checkpointer",
    "DataLoader",
    "LoaderStats",
    "Status",
    "install",
    "load_state_dict",
    "publish_state_dict",
    "set_max_idle_pools",
    "status",
    "uninstall",
]
