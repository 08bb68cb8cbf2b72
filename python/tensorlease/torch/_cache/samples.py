# SPDX-License-Identifier: Apache-2.0
"""Packs a sample into a pickle and its plain arrays, and unpacks private copies of the sample.

A cache stores the packed form in the codec's fast format. Misses are unpacked like hits, so every
epoch gets the same, and no transform can write to the dataset's own arrays.
"""

import copyreg
import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch

from tensorlease import _threads
from tensorlease._native import Domain, Tensor, _PickleSink
from tensorlease._serialization import pickling
from tensorlease.torch._cache import images
from tensorlease.torch._cache.planes import PendingPixels

Packed = tuple[bytes, list[Any]]
"""A pickle and the parts that it refers to: arrays, and each image's pixels in a tuple of one."""

_PICKLE_METHODS = "__reduce__", "__reduce_ex__", "__setstate__"


@functools.cache
def _tensors() -> Any:
    """`tensorlease.torch` must be importable on a torch that lacks what this module needs."""
    return _threads.import_uninterrupted("tensorlease._torch.tensors")


class _Pixels:
    def __init__(self, data: bytes) -> None:
        self.data = data


class _Sink:
    """Takes the place of the native module's sink, but only collects the arrays."""

    def __init__(self) -> None:
        self.fragments: list[bytes] = []
        self.parts: list[object] = []
        self.write = self.fragments.append

    def configure(
        self, look_up: object, special_types: tuple[type, ...], reduce_special: Callable[..., Any]
    ) -> None:
        self._look_up = look_up
        self._special_types, self._reduce_special = special_types, reduce_special

    def name(self, array: object, key: str) -> None:
        """Does nothing, since no C++ program reads a sample."""

    def reduce(self, obj: Any) -> Any:
        kind, numpy = type(obj), sys.modules.get("numpy")
        if kind is _Pixels:
            # A hit copies bytes, but not an array.
            return self._add((numpy.frombuffer(obj.data, "uint8") if numpy else obj.data,))
        if kind is Tensor or (numpy and kind is numpy.ndarray and not obj.dtype.hasobject):
            return self._add(obj)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return _with_attributes(
                self._add(obj) if _is_plain(obj) else self._reduce_special(obj), obj
            )
        if numpy and _is_ordinary_subclass(kind, numpy):
            return _with_attributes((numpy.ndarray.view, (numpy.asarray(obj), kind)), obj)
        if images.is_image(obj):
            return images.reduce(obj, _Pixels)
        if issubclass(kind, self._special_types):
            return self._reduce_special(obj)
        return NotImplemented

    def _add(self, part: object) -> tuple[object, tuple[int]]:
        self.parts.append(part)
        return self._look_up, (len(self.parts) - 1,)


def _is_plain(tensor: torch.Tensor) -> bool:
    tensors = _tensors()
    if not tensors.is_plain(tensor, allow_cuda=True) or tensor.dtype in tensors.OPAQUE_DTYPES:
        return False
    tensors.check_fits_its_storage(tensor)
    return True


def _is_ordinary_subclass(kind: type, numpy: Any) -> bool:
    """Returns whether numpy pickles this subclass of its array, and so would drop the attributes.

    Those of a `memmap` describe its file, which a copy does not have.
    """
    return (
        kind is not numpy.ndarray
        and issubclass(kind, numpy.ndarray)
        and not (issubclass(kind, numpy.memmap) or kind in copyreg.dispatch_table)
        and all(getattr(kind, name) is getattr(numpy.ndarray, name) for name in _PICKLE_METHODS)
    )


def _with_attributes(reduction: Any, array: object) -> Any:
    """Adds an array's attributes to a reduction that has no state."""
    if reduction is NotImplemented or not getattr(array, "__dict__", None):
        return reduction
    return pickling.with_attributes(reduction, vars(array))


def pack(sample: object, domain: Domain) -> Packed:
    """Returns the packed form, which has the sample's own arrays. This raises what pickle does."""
    sink = _Sink()
    pickling.dump(sample, cast(_PickleSink, sink), domain, pickling.COPY, None)
    return b"".join(sink.fragments), sink.parts


def _copy(array: Any) -> Any:
    if type(array) is torch.Tensor:
        return array.clone()
    return array.domain.copy(array) if type(array) is Tensor else array.copy("K")


def unpack(packed: Packed, transform: Callable[[Any], Any] | None) -> Any:
    """Makes a new sample, and transforms it. The result shares no memory with `packed`."""
    data, parts = packed
    pending: list[PendingPixels] = []
    try:
        parts = [(part[0], pending) if type(part) is tuple else _copy(part) for part in parts]
        if transform is None:
            return pickling.load(data, parts)
        # No variable may keep the sample, or an image that was only cropped would be copied whole.
        return transform(pickling.load(data, parts))
    finally:
        for pixels in pending:
            pixels.finish()
