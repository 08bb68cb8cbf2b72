# SPDX-License-Identifier: Apache-2.0
"""The pickler, which encodes every object that the native module's fast format cannot.

The native module takes the plain arrays out of the pickle. For everything else there are two
policies:

- Copy, for native queues, topics and the catalog. A tensor is reduced to plain tensors, whose
  elements are copied.
- Share in place, for `tensorlease.multiprocessing`. It uses the reducers of `multiprocessing`'s own
  pickler, so that a queue, a pipe and the arguments of a process all treat an object alike.
"""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorlease import _native
from tensorlease._native import Domain, Tensor, _PickleSink
from tensorlease._serialization.fragments import FragmentReader
from tensorlease._serialization.transport import SendContext, decode_caches, local


class SentByReference:
    """The base of classes that pickle by value, except on their way to another process."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, cls._reduce_by_reference)

    def _reduce_by_reference(self) -> Any:
        raise NotImplementedError


class _ArrayLookup:
    """The function that a message's pickle calls to get each of the message's arrays.

    It is the first entry in the memos of the pickler and the unpickler, so it is never pickled.
    Persistent ids would do the same job, but cost a call for every number and string.
    """

    __slots__ = ("_arrays",)

    def __init__(self, arrays: list[object]) -> None:
        self._arrays = arrays

    def __call__(self, index: int, dtype: object = None) -> object:
        array = self._arrays[index]
        return array if dtype is None else _native._ndarray_from_bytes(array, dtype)


_LOOKUP_PLACEHOLDER = _ArrayLookup([])
# An unpickler's memo cannot be set directly. These opcodes put its first out-of-band buffer, which
# may be any object, in the memo.
_MEMOIZE_LOOKUP = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP

_copy_reducers: dict[Callable[[], tuple[type, ...]], Callable[[object], Any]] = {}


def register_copy_reducer(
    find_types: Callable[[], tuple[type, ...]], reduce: Callable[[object], Any]
) -> None:
    """Has the copy policy call `reduce` for instances of the types that `find_types` returns.

    The types are looked up for each message, since their library may be imported at any time.
    `reduce` must return `NotImplemented` for any other object.
    """
    _copy_reducers[find_types] = reduce


class _CopyPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, SentByReference):
            return obj._reduce_by_reference()
        for reduce in _copy_reducers.values():
            if (reduction := reduce(obj)) is not NotImplemented:
                return reduction
        return NotImplemented


def dump(
    obj: object, sink: _PickleSink, domain: Domain, in_place: bool, channel: str | None
) -> SendContext:
    """Pickles an object into `sink`, which takes its plain arrays. The native module calls this."""
    pickler: Any = (ForkingPickler if in_place else _CopyPickler)(sink, 5)
    # The sink calls `reduce` only for instances of `types`, which saves a call for other objects.
    reduce = getattr(pickler, "reducer_override", None)
    if in_place:
        types = () if reduce is None else getattr(reduce, "types", (object,))
    else:
        types = (SentByReference,)
        for find_types in _copy_reducers:
            types += find_types()
    pickler.memo = {id(_LOOKUP_PLACEHOLDER): (0, _LOOKUP_PLACEHOLDER)}
    sink.configure(_LOOKUP_PLACEHOLDER, types, reduce or id)
    pickler.reducer_override = sink.reduce
    context = SendContext(domain, channel)
    context.run(pickler.dump, obj)
    return context


def load(data: bytes | list[bytes | Tensor], arrays: list[object]) -> object:
    """Unpickles one short fragment, or a list of fragments. The native module calls this."""
    buffers: list[Any] = [_ArrayLookup(arrays)]
    outer, keys = local.cache_keys, []  # type: ignore[var-annotated]
    try:
        local.cache_keys = keys
        if isinstance(data, bytes):
            obj = pickle.loads(_MEMOIZE_LOOKUP + data, buffers=buffers)
        else:
            file: Any = FragmentReader([_MEMOIZE_LOOKUP, *data])
            obj = pickle.load(file, buffers=buffers)
    finally:
        local.cache_keys = outer
    # No call may follow this statement. A signal handler could raise in that call, and the message
    # would then be decoded again without its redeemed tickets.
    if keys and keys[0] in decode_caches:
        del decode_caches[keys[0]]
    return obj
