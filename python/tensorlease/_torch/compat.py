# SPDX-License-Identifier: Apache-2.0
"""Every private name of torch, torchdata, Pillow and CPython that the package uses.

A name is private if any part of its path starts with an underscore. Other modules get a private
function, class or module as `compat.ALIAS`, and may use the private members that `MEMBERS` lists.
Paths are written `module:attribute`. Importing this module resolves no path, so it does not import
torch. A drop-in gives way to stock if `fit` finds that a name which it needs is missing or changed.
Any other feature raises an error when it needs a missing name.

To support a new version of torch or Python, run tests/python/torch/test_compat.py and correct the
names that it reports here. That test also fails if a module uses a name that is not declared here.
"""

import contextlib
import pkgutil
import sys
from typing import Any

_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
STATEFUL_LOADER = f"{_STATEFUL}:StatefulDataLoader"

ALIASES = {
    # Tensors and storages.
    "DisableTorchDispatch": "torch._C:_DisableTorchDispatch",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "has_storage": "torch._C:_has_storage",
    "is_functorch_wrapped": "torch._C._functorch:is_functorch_wrapped_tensor",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "neg_view": "torch:_neg_view",
    "nested_view_from_buffer": "torch:_nested_view_from_buffer",
    "get_obj_state": "torch._utils:_get_obj_state",
    "set_obj_state": "torch._utils:_set_obj_state",
    # Checkpoints. The files that `torch.save` writes name the two functions that rebuild a tensor.
    "rebuild_tensor": "torch._utils:_rebuild_tensor_v2",
    "rebuild_tensor_as": "torch._utils:_rebuild_tensor_v3",
    "storage_names": "torch.storage:_dtype_to_storage_type_map",
    "validate_sparse_tensors": "torch._utils:_validate_loaded_sparse_tensors",
    # The data loader.
    "BaseDataLoaderIter": "torch.utils.data.dataloader:_BaseDataLoaderIter",
    "MultiProcessingDataLoaderIter": "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
    "InfiniteConstantSampler": "torch.utils.data.dataloader:_InfiniteConstantSampler",
    "BaseDatasetFetcher": "torch.utils.data._utils.fetch:_BaseDatasetFetcher",
    "IterableDatasetFetcher": "torch.utils.data._utils.fetch:_IterableDatasetFetcher",
    "ExceptionWrapper": "torch._utils:ExceptionWrapper",
    "loader_utils": "torch.utils.data:_utils",
    "remove_worker_pids": "torch.utils.data._utils.signal_handling:_remove_worker_pids",
    "collate_module": "torch.utils.data._utils:collate",
    "collate_tensor_fn": "torch.utils.data._utils.collate:collate_tensor_fn",
    "collate_fn_map": "torch.utils.data._utils.collate:default_collate_fn_map",
    # Torchdata's loader. These names are resolved only if the program uses that loader.
    "StatefulIterator": f"{_STATEFUL}:_StatefulMultiProcessingDataLoaderIter",
    "StateTracker": "torchdata.stateful_dataloader.incremental_state:_IncrementalState",
    "finished_key": f"{_STATEFUL}:_ITERATOR_FINISHED",
    # Pinning and streams. Only the CUDA builds of torch have the names with `_cuda_`.
    "pin_memory": "torch.utils.data._utils.pin_memory:pin_memory",
    "push_function_mode": "torch._C:_push_on_torch_function_stack",
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "cuda_has_primary_context": "torch._C:_cuda_hasPrimaryContext",
    "cuda_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    # Relays. A group has a public method for its store only from torch 2.9.
    "process_group_store": "torch.distributed.distributed_c10d:_get_process_group_store",
    # The standard library.
    "process_objects": "multiprocessing.process:_dangling",
    "IMapIterator": "multiprocessing.pool:IMapIterator",
    "fork_server": "multiprocessing.forkserver:_forkserver",
    "run_pickled_process": "multiprocessing.spawn:_main",
    "run_exit_handlers": "atexit:_run_exitfuncs",
    "finalizers": "weakref:finalize._registry",
    "RLock": "_thread:RLock",
    "forking_reducers": "multiprocessing.reduction:ForkingPickler._extra_reducers",
}

# The private members that the package reads, writes, overrides or imitates, for each class or
# module. It also has the members that are undocumented, though their names are public.
MEMBERS = {
    # python/src/arrays/torch.cpp also reads `_cdata`, to find a tensor's `TensorImpl`.
    "torch:Tensor": """_cdata _indices _is_zerotensor _make_subclass _reduce_ex_internal _use_count
        _values _nested_tensor_size _nested_tensor_storage_offsets
        _nested_tensor_strides""",
    "torch:UntypedStorage": "_cdata _new_shared _new_with_weak_ptr _swap_data_ptr_",
    "torch:TypedStorage": "_untyped_storage",
    # `_metadata` is an attribute of the dict that `state_dict` returns.
    "torch.nn:Module": """_buffers _parameters _non_persistent_buffers_set _metadata
        _load_from_state_dict _load_state_dict_post_hooks _load_state_dict_pre_hooks""",
    "torch._C._distributed_c10d:Backend.Options": "_timeout",
    "torch.multiprocessing:reductions": "reduce_storage reduce_tensor reduce_typed_storage",
    "torch.utils.data:DataLoader": "_get_iterator _iterator check_worker_number_rationality",
    "torch.utils.data:_utils": "MP_STATUS_CHECK_INTERVAL python_exit_status",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": """_next_data _reset
        _shutdown_workers _try_get_data _base_seed _index_sampler _num_yielded _pin_memory
        _rcvd_idx _sampler_iter _send_idx _task_info _tasks_outstanding _worker_pids_set
        _worker_queue_idx_cycle _workers_num_tasks _workers_status _dataset _shutdown _workers
        _pin_memory_device _IterableDataset_len_called""",
    "torch.autograd:profiler": "_is_profiler_enabled",
    "torch.utils.data.dataloader:_SingleProcessDataLoaderIter": "_dataset_fetcher",
    ALIASES["BaseDatasetFetcher"]: "auto_collation collate_fn dataset fetch",
    ALIASES["StateTracker"]: "flat_state",
    STATEFUL_LOADER: "_get_iterator next_iter_state",
    ALIASES["StatefulIterator"]: """_get_data _get_main_state _next_data _next_index _process_data
        _reset _shutdown_workers _try_get_data _SNAPSHOT _SNAPSHOT_STEP _STEPS_SINCE_SNAPSHOT
        _finished _last_yielded_worker_id _main_snapshots _rcvd_idx _sampler_iter_yielded _send_idx
        _shutdown _snapshot _task_info _tasks_outstanding _worker_pids_set _worker_queue_idx_cycle
        _workers _workers_status""",
    # python/src/codec/instances.cpp reads this member too, and calls CPython's `_PyType_Lookup`.
    "dataclasses:Field": "_field_type",
    "multiprocessing.pool:Pool": """_get_sentinels _help_stuff_finish _map_async _setup_queues
        _terminate_pool _cache _change_notifier _inqueue _outqueue _pool _quick_get _quick_put
        _taskqueue""",
    "multiprocessing.pool:ApplyResult": "_cache _callback _error_callback _event _job _pool",
    "multiprocessing.pool:IMapIterator": "_cache _cond _index _items _job _length _pool",
    "multiprocessing:process": "_children",
    "multiprocessing.process:BaseProcess": "_args _bootstrap _config _popen _Popen",
    "multiprocessing.forkserver:ForkServer": "_forkserver_alive_fd _forkserver_pid",
    "multiprocessing.forkserver": "SIGNED_STRUCT connect_to_new_process read_signed",
    "multiprocessing.popen_forkserver:Popen": "_launch DupFd duplicate_for_child",
    "multiprocessing.util": "spawnv_passfds",
    "multiprocessing.queues:Queue": "_closed _maxsize",
    "multiprocessing.queues:SimpleQueue": "_reader _rlock _writer",
    "_thread:RLock": "_at_fork_reinit",
}

# The private members of Pillow's images that `CachedDataset` uses. Pillow is optional and no
# drop-in needs it, so `fit` leaves these to the tests of that class.
PILLOW_MEMBERS = "_exif _fp _new _size"

# The package works without these members and aliases, which some versions or builds lack.
OPTIONAL = {
    "_field_type",  # Without it, frozen dataclasses with slots go to the pickler.
    "_swap_data_ptr_",  # Torch has it from 2.12.
    "_workers_num_tasks",  # Torch has it from 2.7.
    "cuda_has_primary_context",
    "cuda_raw_stream",
}

# The parameters of the functions that the package overrides, imitates or calls. `a|b` accepts
# either name, `_` and `self` accept any name, and a final `...` accepts more parameters that have
# defaults.
_ITERATOR = ALIASES["MultiProcessingDataLoaderIter"]
_STATEFUL_ITERATOR = ALIASES["StatefulIterator"]
SIGNATURES = {
    "torch:Tensor._reduce_ex_internal": "self _ ...",
    "torch:UntypedStorage._new_shared": "size device",
    "torch.multiprocessing.reductions:reduce_storage": "_",
    "torch.multiprocessing.reductions:reduce_typed_storage": "_ ...",
    ALIASES["get_obj_state"]: "_ ...",
    ALIASES["set_obj_state"]: "obj state ...",
    "torch.utils.data:DataLoader.__iter__": "self",
    "torch.utils.data:DataLoader._get_iterator": "self",
    f"{_ITERATOR}.__init__": "self loader ...",
    f"{_ITERATOR}._next_data": "self",
    f"{_ITERATOR}._reset": "self loader first_iter",
    f"{_ITERATOR}._shutdown_workers": "self",
    f"{_ITERATOR}._try_get_data": "self timeout",
    "torch.utils.data._utils.worker:_worker_loop": """dataset_kind dataset|dataset_holder
        index_queue data_queue done_event auto_collation collate_fn drop_last base_seed init_fn
        worker_id num_workers persistent_workers shared_seed ...""",
    f"{STATEFUL_LOADER}._get_iterator": "self",
    f"{_STATEFUL_ITERATOR}.__init__": "self loader next_iter_state",
    f"{_STATEFUL_ITERATOR}._get_main_state": "self",
    f"{_STATEFUL_ITERATOR}._next_data": "self",
    f"{_STATEFUL_ITERATOR}._process_data": "self data worker_id state_dict",
    f"{_STATEFUL_ITERATOR}._reset": "self loader first_iter prime_prefetch",
    f"{_STATEFUL_ITERATOR}._try_get_data": "self timeout",
    ALIASES["StateTracker"]: "_",
    f"{ALIASES['StateTracker']}.generate_delta": "self _",
    "torchdata.stateful_dataloader.worker:_worker_loop": """dataset_kind dataset|dataset_holder
        index_queue data_queue done_event auto_collation collate_fn drop_last base_seed init_fn
        worker_id num_workers persistent_workers shared_seed worker_state""",
    f"{ALIASES['BaseDatasetFetcher']}.fetch": "self _",
    ALIASES["ExceptionWrapper"]: "exc_info where ...",
    ALIASES["remove_worker_pids"]: "_ ...",
    ALIASES["collate_tensor_fn"]: "batch collate_fn_map",
    ALIASES["pin_memory"]: "_ _ ...",
    ALIASES["run_pickled_process"]: "fd parent_sentinel",
    "multiprocessing.forkserver:connect_to_new_process": "fds ...",
    "multiprocessing.util:spawnv_passfds": "path args passfds ...",
}


def is_torchs_own(function: Any) -> bool:
    """Returns whether a function is one of `torch.utils.data`'s, and no program's replacement."""
    # Unlike `__module__`, the globals are not copied by `functools.wraps`.
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.utils.data.")


def require(path: str) -> Any:
    """Returns the object at `path`, or raises an `ImportError` with its name and the version."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        name, version = path.replace(":", "."), f"Python {sys.version.split()[0]}"
        if name.startswith("torch"):
            version = f"torch {pkgutil.resolve_name('torch:__version__')}"
        raise ImportError(f"tensorlease needs {name}, which {version} does not have") from error


def __getattr__(alias: str) -> Any:
    """Resolves an alias and stores it as a global, so that later uses cost no call."""
    if alias not in ALIASES:
        raise AttributeError(f"module {__name__!r} has no attribute {alias!r}")
    return globals().setdefault(alias, require(ALIASES[alias]))


def resolve_torch_aliases() -> None:
    """Resolves the aliases that torch has, since nothing can be resolved while Python exits."""
    for alias, path in ALIASES.items():
        if path.startswith(("torch.", "torch:")):
            with contextlib.suppress(ImportError):
                __getattr__(alias)
