# SPDX-License-Identifier: Apache-2.0
"""Makes a JAX array over a tensor's memory, which is what `Tensor.jax` does.

JAX's own calls copy or narrow an array without saying so, and its `from_dlpack` refuses a read-only
one. JAX never writes to memory that it does not own, even if the array is donated.
"""

from typing import Any

from tensorlease import _native, _threads
from tensorlease._errors import InvalidArgumentError
from tensorlease._native import Tensor

_ALIGNMENT = 64
_REMEDY = "Domain.copy makes a copy that JAX can view"


def view_in_jax(tensor: Tensor) -> Any:
    view = tensor.numpy()
    jax: Any = _threads.import_uninterrupted("jax")
    if (narrowed := jax.dtypes.canonicalize_dtype(view.dtype)) != view.dtype:
        raise InvalidArgumentError(
            f"JAX would narrow this tensor from {view.dtype} to {narrowed}; "
            "set jax_enable_x64, or convert the array before it is sent"
        )
    order = sorted(range(view.ndim), key=lambda dim: -view.strides[dim])
    if not view.transpose(order).flags.c_contiguous:
        raise InvalidArgumentError(
            f"JAX cannot view a tensor of shape {tensor.shape} with the strides {tensor.strides}, "
            f"which skip, repeat or reverse elements; {_REMEDY}"
        )
    if view.size and (excess := tensor.data_ptr() % _ALIGNMENT):
        raise InvalidArgumentError(
            f"JAX cannot view a tensor that starts {excess} bytes after a multiple of "
            f"{_ALIGNMENT}; {_REMEDY}"
        )

    # Without these, the array would be copied to a default GPU, or be a tracer under `jax.jit`.
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.ensure_compile_time_eval():
        if view.flags.c_contiguous:
            array = jax.device_put(view)
        else:
            # Only DLPack brings another order of the dimensions into JAX.
            array = jax.dlpack.from_dlpack(_without_read_only_flag(view), copy=False)
    if view.size and array.unsafe_buffer_pointer() != tensor.data_ptr():
        raise BufferError(f"JAX {jax.__version__} copied {tensor!r} instead of viewing it")
    return array


def _without_read_only_flag(view: Any) -> Tensor:
    """JAX asks for a capsule of DLPack before 1.0, which a read-only tensor does not give."""
    data = _native._find_bytes(view.ctypes.data, view.nbytes)
    return _native.from_dlpack(type(view)(view.shape, view.dtype, data, 0, view.strides))
