# SPDX-License-Identifier: Apache-2.0
"""The pickler, which encodes every object that the native module's fast format cannot.

The native module takes the plain arrays out of the pickle. For everything else there are three
policies:

- `COPY`, for native queues, topics, caches and the catalog. A tensor is reduced to plain tensors,
  whose elements are copied.
- `IN_PLACE`, for `tensorlease.multiprocessing`. A tensor's storage is moved into the domain. The
  same reducers can serve `multiprocessing`'s own pickler, so that a queue, a pipe and the arguments
  of a process all treat an object alike.
- `SNAPSHOT`, for the loader. A private tensor is copied, and a shared tensor is not.

The last two pickle as `multiprocessing` does: with its protocol, and its registered reducers.
"""

import pickle
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import methodcaller
from typing import Any, NoReturn

from tensorlease import _arrays, _native
from tensorlease._native import Domain, Tensor, _PickleSink
from tensorlease._serialization.fragments import FragmentReader
from tensorlease._serialization.transport import SendContext, decode_caches, local

# These are the values of the native module's `Sharing`.
COPY, IN_PLACE, SNAPSHOT = range(3)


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

_FindTypes = Callable[[], tuple[type, ...]]
_reducers: list[dict[_FindTypes, Callable[[Any], Any]]] = [{}, {}, {}]


def register_reducer(policy: int, find_types: _FindTypes, reduce: Callable[[Any], Any]) -> None:
    """Has a policy call `reduce` for instances of the types that `find_types` returns.

    The types are looked up for each message, since their library may be imported at any time.
    `reduce` may return `NotImplemented`, to leave an object to ordinary pickling.
    """
    # Another thread may be iterating over the old dict.
    _reducers[policy] = _reducers[policy] | {find_types: reduce}


def _types_of(policy: int) -> tuple[type, ...]:
    types: tuple[type, ...] = ()
    for find_types in _reducers[policy]:
        types += find_types()
    return types


def _reduce(policy: int, obj: object) -> Any:
    for find_types, reduce in _reducers[policy].items():
        if isinstance(obj, find_types()):
            return reduce(obj)
    return NotImplemented


def _find_connection_types() -> tuple[type, ...]:
    return _arrays.find_types("multiprocessing.connection", "Connection")


def _refuse_connection(_connection: object) -> NoReturn:
    """Plain pickle would send the descriptor's number, which names another file in the receiver."""
    raise TypeError(
        "cannot put a Connection in a message, since its file descriptor belongs to this process. "
        "Send a tensorlease.Queue instead, or use a queue of tensorlease.multiprocessing"
    )


register_reducer(COPY, lambda: (SentByReference,), methodcaller("_reduce_by_reference"))
register_reducer(COPY, _find_connection_types, _refuse_connection)


def make_reducer_override() -> Callable[[pickle.Pickler, object], Any]:
    """Returns a `reducer_override` that shares in place, for the libraries imported so far."""
    types = _types_of(IN_PLACE)

    def reducer_override(_pickler: pickle.Pickler, obj: object) -> Any:
        return _reduce(IN_PLACE, obj) if isinstance(obj, types) else NotImplemented

    return reducer_override


class _CopyPickler(pickle.Pickler):
    """Unlike those of its base, its instances can be given a `reducer_override`."""


class _PickledByProgram:
    """Stands for an object if the program has replaced `ForkingPickler.dumps`, as with dill."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __reduce__(self) -> Any:
        return _load_by_program, (bytes(ForkingPickler.dumps(self._obj)),)


def _load_by_program(data: bytes) -> Any:
    return ForkingPickler.loads(data)


def with_attributes(reduction: tuple[Any, ...], attributes: dict[str, object]) -> tuple[Any, ...]:
    """Adds attributes to a reduction that has no state. They bypass the class's `__setstate__`."""
    return *reduction[:2], attributes, None, None, _set_attributes


def _set_attributes(obj: object, attributes: dict[str, object]) -> None:
    vars(obj).update(attributes)


def dump(
    obj: object, sink: _PickleSink, domain: Domain, policy: int, channel: str | None
) -> SendContext:
    """Pickles an object into `sink`, which takes its plain arrays. The native module calls this."""
    pickler: Any = _CopyPickler(sink, 5) if policy == COPY else ForkingPickler(sink)
    pickler.memo = {id(_LOOKUP_PLACEHOLDER): (0, _LOOKUP_PLACEHOLDER)}
    # The sink reduces only instances of these types, which saves a call for other objects.
    sink.configure(_LOOKUP_PLACEHOLDER, _types_of(policy), partial(_reduce, policy))
    pickler.reducer_override = sink.reduce
    if policy != COPY and ForkingPickler.dumps.__module__ != ForkingPickler.__module__:
        obj = _PickledByProgram(obj)
    context = SendContext(domain, channel)
    if policy == COPY and issubclass(type(obj), dict):
        context.named = obj, sink  # type: ignore[assignment]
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
