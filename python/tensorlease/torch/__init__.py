# SPDX-License-Identifier: Apache-2.0
"""PyTorch's data loader on recycled shared memory, and models' weights in the catalog.

from tensorlease.torch import DataLoader, load_state_dict, publish_state_dict
"""

from tensorlease.torch._loader.idle import set_max_idle_pools
from tensorlease.torch._loader.loader import DataLoader, install, uninstall
from tensorlease.torch._weights.weights import load_state_dict, publish_state_dict

__all__ = [
    "DataLoader",
    "install",
    "load_state_dict",
    "publish_state_dict",
    "set_max_idle_pools",
    "uninstall",
]
