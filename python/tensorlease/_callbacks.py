# SPDX-License-Identifier: Apache-2.0
"""Gives the native module every object that it needs from this package.

The names are those of the table in python/src/callbacks.hpp. The native module calls each `_load_*`
function once, when it first needs one of the callbacks that the function returns, so that importing
the package imports neither torch nor numpy.
"""

import atexit
import functools
import importlib
import queue

from tensorlease import _arrays, _errors, _jax, _messages, _native, _signals, _stats, _threads
from tensorlease._serialization import handles, jax_arrays, ndarrays, pickle_rules, pickling
from tensorlease._torch import fork_server_children, guard, registration


def _load_numpy() -> dict[str, object]:
    numpy = _threads.import_uninterrupted("numpy")
    core = "core" if numpy.__version__.startswith("1.") else "_core"
    api = importlib.import_module(f"numpy.{core}._multiarray_umath")._ARRAY_API
    # The arrays that are about to be made must go to a spawned child by reference.
    registration.override_forking_pickler()
    return {
        "numpy_api": api,
        "numpy_asarray": numpy.asarray,
        "has_own_array_reducer": lambda: registration.registered_reducer(numpy.ndarray) is not None,
        "is_domain_array": ndarrays.is_domain_array,
    }


def _load_numpy_scalars() -> dict[str, object]:
    numpy = _threads.import_uninterrupted("numpy")
    # A scalar's position here is its code in a message. The boolean must come first.
    dtypes = map(numpy.dtype, "?bBhHiIlLqQefdgFDG")
    return {
        # A pickle names only the kind and the size, so a `longlong` arrives as an `int64`.
        "numpy_scalar_types": [
            (dtype.type, numpy.dtype(dtype.str).type, dtype.itemsize) for dtype in dtypes
        ],
        "numpy_booleans": (numpy.False_, numpy.True_),
    }


@functools.cache
def _find_ml_dtype(name: str) -> object:
    try:
        scalar_type = getattr(_threads.import_uninterrupted("ml_dtypes"), name)
    except (ImportError, AttributeError) as error:
        raise BufferError(f"numpy needs the package ml_dtypes for {name}: {error}") from error
    return importlib.import_module("numpy").dtype(scalar_type)


def _load_torch() -> dict[str, object]:
    # The reducers import the other modules, and the pickle of a tensor may name any of them.
    _threads.import_uninterrupted("tensorlease._torch.reducers")
    from tensorlease._torch import cuda, reducers, storages, tensors

    return {
        "torch_module": importlib.import_module("torch"),
        "sample_tensor": tensors.sample_tensor,
        "sample_allocation": tensors.sample_allocation,
        "has_own_tensor_reducer": reducers.has_own_reducer,
        "sample_from_numpy": tensors.sample_from_numpy,
        "is_sent_by_torch": storages.is_sent_by_torch,
        "check_exportable": tensors.check_exportable,
        "share_tensor": storages.share_tensor,
        "copy_empty_tensor": tensors.copy_empty,
        "view_of_storage": tensors.view_of,
        "current_stream": cuda.current_stream,
        "copy_to_pool": cuda.copy_to_pool,
        "prepare_to_lend": cuda.prepare_to_lend,
        "share_the_gpu": cuda.share_the_gpu_with_torch,
        "empty_cuda_cache": cuda.empty_cache,
    }


CALLBACKS: dict[str, object] = {
    "errors": _errors,
    "queue_full": queue.Full,
    "queue_empty": queue.Empty,
    "is_from_handler": _signals.is_from_handler,
    "send_again_at_exit": _signals.send_again_at_exit,
    "do_nothing": lambda: None,
    "keep_guard_in_workers": guard.keep_in_workers,
    "message_type": _messages.Message,
    "catalog_entry_type": _messages.CatalogEntry,
    "stats_types": _stats,
    "parse_dtype": _arrays.parse_dtype,
    "parse_device": _arrays.parse_device,
    "find_ml_dtype": _find_ml_dtype,
    "view_in_jax": _jax.view_in_jax,
    "view_on_host": jax_arrays.view_on_host,
    "dump_pickle": pickling.dump,
    "load_pickle": pickling.load,
    "pickle_rules": pickle_rules,
    "reducer_tables": registration.REDUCER_TABLES,
    "load_numpy": _load_numpy,
    "load_numpy_scalars": _load_numpy_scalars,
    "load_torch": _load_torch,
}
_native._register_callbacks(**CALLBACKS)
handles.register_reducers()
fork_server_children.pass_default_domain_on()
atexit.register(_native._stop_destroying_keep_alives)
