# SPDX-License-Identifier: Apache-2.0
"""Describes what a program can observe of its values, without changing them."""

import sys
import zlib
from collections.abc import Mapping

import numpy as np
import torch

ARRAY_FLAGS = "c_contiguous", "f_contiguous", "writeable", "aligned", "owndata"
TENSOR_FLAGS = "is_shared", "is_conj", "is_neg", "is_inference"


class Seen(dict):
    """Holds the facts that another process, such as a worker, found about its own values."""


def is_in_domain(tensor):
    """Tells whether the drop-ins carried the tensor. It does not import the package."""
    package = sys.modules.get("tensorlease")
    return package is not None and package.is_shared(tensor)


def walk(value, path=""):
    """Yields the path and the value of `value`, and of everything in it."""
    yield path, value
    if isinstance(value, Seen | np.ndarray | torch.Tensor | torch.UntypedStorage | BaseException):
        return
    if isinstance(value, torch.nn.Module):
        value = dict(value.named_parameters()) | dict(value.named_buffers())
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from walk(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from walk(item, f"{path}[{index}]")
    else:
        for name, item in getattr(value, "__dict__", {}).items():
            if not name.startswith("_"):
                yield from walk(item, f"{path}.{name}")


def describe(variables):
    """Returns a dictionary of facts for each path in the dictionary `variables`."""
    facts, first_paths = Seen(), {}
    for name, variable in variables.items():
        for path, value in walk(variable, name):
            if isinstance(value, Seen):
                facts.update({f"{path}, there {inner}": seen for inner, seen in value.items()})
                continue
            facts[path] = found = {"type": type(value).__qualname__} | _facts_of(value)
            if isinstance(value, np.ndarray | torch.Tensor | list | dict):
                found["same object as"] = first_paths.setdefault(("object", id(value)), path)
            if address := found.pop("address", None):
                found["same storage as"] = first_paths.setdefault(("storage", address), path)
    return facts


def _facts_of(value):
    if isinstance(value, torch.Tensor):
        return _tensor_facts(value)
    if isinstance(value, np.ndarray):
        return _array_facts(value)
    if isinstance(value, torch.UntypedStorage):
        values = _tensor_values(torch.empty(0, dtype=torch.uint8).set_(value))
        return {"values": values, "is_shared": value.is_shared(), "address": value.data_ptr()}
    if isinstance(value, Mapping):
        return {"keys": repr(list(value))}
    if isinstance(value, list | tuple):
        return {"length": len(value)}
    if isinstance(value, BaseException):
        # A loader puts the worker's traceback before the message.
        return {"values": str(value).strip().rpartition("\n")[2]}
    if hasattr(value, "__dict__"):
        return {}
    text = repr(value)
    return {"values": text if len(text) <= 200 else _digest(text.encode())}


def _digest(data):
    return f"{bytes(data[:8]).hex()}... with checksum {zlib.crc32(data):08x}"


def _array_values(array):
    if array.dtype.names:
        # The padding between fields has no defined value.
        return [_array_values(array[name]) for name in array.dtype.names]
    if array.dtype.kind in "OT":
        return _digest(repr(array.tolist()).encode())
    return _digest((array.astype(float) if array.dtype == np.longdouble else array).tobytes())


def _array_facts(array):
    return {flag: getattr(array.flags, flag) for flag in ARRAY_FLAGS} | {
        "dtype": f"{array.dtype!r} {array.dtype.char} {array.dtype.metadata}",
        "shape": array.shape,
        "strides": array.strides,
        "values": _array_values(np.asarray(array)),
        "attributes": repr([getattr(array, name, None) for name in ("tag", "mask")]),
    }


def _tensor_values(tensor):
    if tensor.is_meta:
        return None
    if tensor.is_nested:
        return [_tensor_values(part) for part in tensor.unbind()]
    dense = tensor.detach().to_dense()
    copy = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense)
    return _digest(copy.view(-1).view(torch.uint8).numpy())


def _tensor_facts(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        facts = {
            "dtype": f"{tensor.dtype} {tensor.layout} {tensor.device}",
            "requires_grad": tensor.requires_grad,
            "has a gradient": tensor.is_leaf and tensor.grad is not None,
            "values": _tensor_values(tensor),
            "attributes": repr(getattr(tensor, "tag", None)),
        }
        if tensor.is_nested:
            return facts
        facts["shape"] = tuple(tensor.shape)
        if tensor.layout != torch.strided:
            return facts | {"is_coalesced": tensor.is_sparse and tensor.is_coalesced()}
        storage = tensor.untyped_storage()
        facts |= {flag: getattr(tensor, flag)() for flag in TENSOR_FLAGS}
        if type(tensor) is torch.Tensor:
            # A view refuses some calls, such as `detach_`.
            facts["is a view"] = tensor._is_view()
        return facts | {
            "strides": tensor.stride(),
            "storage offset": tensor.storage_offset(),
            "storage size": storage.nbytes(),
            "address": tensor.numel() and not tensor.is_meta and storage.data_ptr(),
        }
