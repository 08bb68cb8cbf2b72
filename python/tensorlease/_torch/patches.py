# SPDX-License-Identifier: Apache-2.0
"""Every change that the package makes to torch or to the standard library.

This module declares what is replaced, and it is the only module that assigns to a foreign class,
module or table. Each replacement is written in the module that applies it. `import tensorlease`
applies no patch, and neither does a drop-in that gives way to stock. The patches are applied at
these moments:

1. When tensorlease first meets a torch tensor, or when `tensorlease.torch` or
   `tensorlease.multiprocessing` is imported. `storages.py` and `captures.py` apply the patches as
   they are imported.
2. When `tensorlease.multiprocessing` is imported, by `reducers.share_in_place_everywhere`. The
   pickler's patch also comes with the first numpy array, and with a loader that does not fork.
3. When tensorlease first uses a GPU beside torch, by `cuda.share_the_gpu_with_torch`, and when it
   first shares a CUDA tensor in place, by `cuda.prepare_to_lend`.
4. When the program calls `tensorlease.torch.install`, until it calls `uninstall`. The same
   happens in the processes that it starts, through `child_processes`.
5. When a worker of our data loader starts, in that process only. `collate.collate_into`,
   `storages.share_through` and `fetch_timing.time_this_worker` apply these patches, and the
   tensors' patches of moment 2.
6. When a channel delivers a message under `TENSORLEASE_GUARD`, by `guard.keep_in_workers`.

The hooks on the allocators of torch and numpy use those libraries' own calls for that purpose, and
are in `tensorlease._allocation`. Those on torch's CUDA allocator come at moment 3, and are in
python/src/cuda.

Every patch can be reverted. The package itself reverts only those of `install`, because shared
tensors that are still alive depend on the others.
"""

import functools
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorlease._torch import compat

declared: list["Patch"] = []


def _remove(owner: object, name: str) -> None:
    if name in vars(owner):
        delattr(owner, name)


class Patch:
    """Replaces one attribute of a class or module, or one entry of a dict that is keyed by type.

    `owner` is a path as in `compat`. `name` is the attribute's name, or the path of the key.
    """

    def __init__(self, owner: str, name: str) -> None:
        self.owner, self.name = owner, name
        self.is_applied = False
        self.new_owner: type | None = None
        """The owner, if it is a class that was patched before its module had stored it."""
        self._restore: Callable[[], None] | None = None
        declared.append(self)

    def __str__(self) -> str:
        target = f"{self.owner}[{self.name}]" if ":" in self.name else f"{self.owner}.{self.name}"
        return target.replace(":", ".")

    def _find_owner(self) -> Any:
        return self.new_owner or compat.require(self.owner)

    def has_target(self) -> bool:
        """Returns whether this version and build of torch has the attribute to replace."""
        return hasattr(self._find_owner(), self.name)

    def save_original(self) -> Callable[[object], None]:
        """Saves what `revert` restores, at the first call only. Returns the target's setter."""
        owner, key = self._find_owner(), self.name
        store: Callable[..., None] = partial(setattr, owner)
        if isinstance(owner, dict):
            key, store = compat.require(key), owner.__setitem__
        old = owner if isinstance(owner, dict) else vars(owner)
        restore = partial(store, key, old[key]) if key in old else partial(_remove, owner, key)
        self._restore = self._restore or restore
        return partial(store, key)

    def apply(self, replacement: object) -> None:
        """Puts `replacement` in place."""
        self.save_original()(replacement)
        self.is_applied = True

    def wrap(self, decorator: Callable[[Any], Callable[..., Any]]) -> None:
        """Replaces a function with `decorator(function)`, unless the patch is applied already."""
        if not self.is_applied:
            function = getattr(self._find_owner(), self.name)
            self.apply(functools.wraps(function)(decorator(function)))

    def revert(self) -> None:
        """Restores the original, if it has been saved."""
        if self._restore is not None:
            self._restore()
        self.is_applied = False


def add_process_setting(key: str, value: object) -> None:
    """Adds an entry to the settings that `multiprocessing` passes on to every child."""
    # A process object that has been made already may be started later.
    references = compat.process_objects.data.copy()
    for process in multiprocessing.current_process(), *(each() for each in references):
        getattr(process, "_config", {})[key] = value


def set_import_hook(hook: Any, *, is_wanted: bool) -> None:
    """Adds or removes a finder. The list is replaced, as a thread may be iterating over it."""
    if is_wanted != (hook in sys.meta_path):
        others = [finder for finder in sys.meta_path if finder is not hook]
        sys.meta_path = [hook, *others] if is_wanted else others


def alias_submodules(package: str, stock_package: str, names: list[str]) -> None:
    """Makes an import of each of these submodules of our package give the stock package's."""
    for name in names:
        sys.modules[f"{package}.{name}"] = importlib.import_module(f"{stock_package}.{name}")


def forget_modules(names: set[str]) -> None:
    """Lets these modules be collected, in a process that is exiting."""
    for name in names:
        sys.modules.pop(name, None)


def set_environment_variable(name: str, value: str) -> None:
    os.environ[name] = value


# Moment 1. Torch recognises a domain's memory as shared, and does not move a storage out of it.
STORAGE_IS_SHARED = Patch("torch:UntypedStorage", "is_shared")
STORAGE_SHARE_MEMORY = Patch("torch:UntypedStorage", "share_memory_")
STORAGE_REDUCER = Patch(compat.ALIASES["forking_reducers"], "torch:UntypedStorage")
# A refused resize leaves the tensor's shape as it was.
TENSOR_RESIZE = Patch("torch:Tensor", "resize_")
TENSOR_RESIZE_AS = Patch("torch:Tensor", "resize_as_")
# No event is recorded on a whole context while torch captures a CUDA graph.
CAPTURE_BEGIN = Patch("torch:cuda.CUDAGraph", "capture_begin")
CAPTURE_ENDS = (
    Patch("torch:cuda.CUDAGraph", "capture_end"),
    Patch("torch:cuda.CUDAGraph", "capture_end_pre"),
)

# Moment 2. All of `multiprocessing` shares tensors in place, in the default domain.
PICKLER_OVERRIDE = Patch("multiprocessing.reduction:ForkingPickler", "reducer_override")
# An array that was exported by DLPack stays valid when its tensor is moved.
TENSOR_DLPACK = Patch("torch:Tensor", "__dlpack__")
# This patch is needed only where torch cannot swap the memory of a storage.
TENSOR_SHARE_MEMORY = Patch("torch:Tensor", "share_memory_")

# Moment 3. Torch's calls that free idle GPU memory free ours too.
CUDA_RELEASES = (
    Patch("torch:_C", "_cuda_emptyCache"),
    Patch("torch:_C", "_accelerator_emptyCache"),
)
CUDA_IPC_COLLECT = Patch("torch:_C", "_cuda_ipc_collect")
# Torch's allocator goes on heeding `record_stream` for a tensor that has been shared in place.
TENSOR_RECORD_STREAM = Patch("torch:Tensor", "record_stream")

# Moment 4. Torch's own loader class starts our workers.
LOADER_GET_ITERATOR = Patch("torch.utils.data:DataLoader", "_get_iterator")
LOADER_ITER = Patch("torch.utils.data:DataLoader", "__iter__")
LOADER_STATS = Patch("torch.utils.data:DataLoader", "stats")
# A loader records when it was built, from which `idle_pools` tells what the loader replaces.
LOADER_INIT = Patch("torch.utils.data:DataLoader", "__init__")
# So does torchdata's loader class. If it is imported later, it is patched as it is defined.
STATEFUL_GET_ITERATOR = Patch(compat.STATEFUL_LOADER, "_get_iterator")
LOADER_INIT_SUBCLASS = Patch("torch.utils.data:DataLoader", "__init_subclass__")
# Any other iterator with workers gives a warning.
ITERATOR_INIT = Patch(compat.ALIASES["BaseDataLoaderIter"], "__init__")

# Moment 5. `default_collate` stacks tensors in shared memory.
COLLATE_TENSORS = Patch(compat.ALIASES["collate_fn_map"], "torch:Tensor")
# A collate function that asks torch for shared memory gets the domain's.
STORAGE_NEW_SHARED = Patch("torch:UntypedStorage", "_new_shared")
# The fetchers of the worker's dataset are timed.
FETCHER_INIT = Patch(compat.ALIASES["BaseDatasetFetcher"], "__init__")
# A spawned worker that a worker server has forked lets go of its dataset as it exits.
WORKER_INFO = Patch("torch.utils.data._utils:worker", "_worker_info")
# Torchdata's worker sends a tensor of the dataset's state again after a change in place.
STATEFUL_WORKER_STATE = Patch(
    "torchdata.stateful_dataloader:incremental_state", "_IncrementalState"
)

# Moment 6. A loader's worker puts the guard's handler of SIGSEGV back in front of torch's.
WORKER_SIGNAL_HANDLERS = Patch(
    "torch.utils.data._utils:signal_handling", "_set_worker_signal_handlers"
)
