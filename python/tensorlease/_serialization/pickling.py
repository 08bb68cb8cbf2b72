# SPDX-License-Identifier: Apache-2.0
"""Pickling: the general route of a message, and handles that travel to other processes."""

import os
import pickle
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

from tensorlease import _native
from tensorlease._errors import DomainError
from tensorlease._native import Catalog, Domain, Queue, Scope, Tensor, Topic, _PickleSink
from tensorlease._serialization import loans as _loans
from tensorlease._serialization import transport as _transport
from tensorlease._serialization.parts import PartsReader
from tensorlease._serialization.transport import Reduction as Reduction


def destination() -> Domain:
    """The domain into which to move what is being pickled."""
    sending = _transport.local.sending
    return _native._default_domain() if sending is None else sending.domain


def unique_name(kind: str) -> str:
    return f"{kind}-{os.getpid()}-{os.urandom(6).hex()}"


class SentByReference:
    """The base of classes that pickle by value, except on their way to another process."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, cls._reduce_by_reference)

    def _reduce_by_reference(self) -> Any:
        raise NotImplementedError


class _Arrival:
    """What a message's pickle calls to get each of its arrays.

    It is the first entry in the memos of the pickler and the unpickler, and is never pickled.
    Persistent ids would cost a call for every number and string in the message.
    """

    __slots__ = ("_arrays",)

    def __init__(self, arrays: list[object]) -> None:
        self._arrays = arrays

    def __call__(self, index: int, dtype: object = None) -> object:
        array = self._arrays[index]
        return array if dtype is None else _native._ndarray_from_bytes(array, dtype)


_ARRIVAL = _Arrival([])
# An unpickler's memo cannot be set. These opcodes put its out-of-band buffer, any object, there.
_REMEMBER_ARRIVAL = pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP


_copy_reducers: dict[Callable[[], tuple[type, ...]], Callable[[object], Any]] = {}


def register_copy_reducer(
    find_types: Callable[[], tuple[type, ...]], reduce: Callable[[object], Any]
) -> None:
    """Has the copy policy call `reduce` for instances of the types that `find_types` returns.

    The types are looked up for each message, since their library may be imported at any time.
    """
    _copy_reducers[find_types] = reduce


class _Pickler(pickle.Pickler):
    """Takes tensors apart until they are plain, as a native queue needs them."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, SentByReference):
            return obj._reduce_by_reference()
        for reduce in _copy_reducers.values():
            if (reduction := reduce(obj)) is not NotImplemented:
                return reduction
        return NotImplemented


def dump(
    obj: object, sink: _PickleSink, domain: Domain, in_place: bool, channel: str | None
) -> _transport.Sending:
    """For the native module: pickles an object into `sink`, which takes its plain arrays."""
    pickler: Any = (ForkingPickler if in_place else _Pickler)(sink, 5)
    reduce = getattr(pickler, "reducer_override", None)
    if in_place:
        types = () if reduce is None else getattr(reduce, "types", (object,))
    else:
        types = (SentByReference,)
        for find_types in _copy_reducers:
            types += find_types()
    pickler.memo = {id(_ARRIVAL): (0, _ARRIVAL)}
    sink.configure(_ARRIVAL, types, reduce or id)
    pickler.reducer_override = sink.reduce
    sending = _transport.Sending(domain, channel)
    sending.run(pickler.dump, obj)
    return sending


def load(data: bytes | list[bytes | Tensor], arrays: list[object]) -> object:
    """For the native module: unpickles what `dump` wrote, as one short part or a list."""
    buffers: list[Any] = [_Arrival(arrays)]
    outer, claims = _loans.receiving.claims, []  # type: ignore[var-annotated]
    try:
        _loans.receiving.claims = claims
        if isinstance(data, bytes):
            obj = pickle.loads(_REMEMBER_ARRIVAL + data, buffers=buffers)
        else:
            file: Any = PartsReader([_REMEMBER_ARRIVAL, *data])
            obj = pickle.load(file, buffers=buffers)
    finally:
        _loans.receiving.claims = outer
    # No call may follow: a signal handler could raise in it, and the tickets would be gone.
    if claims and claims[0] in _loans.claimed:
        del _loans.claimed[claims[0]]
    return obj


def _keep_for_child(handle: object) -> None:
    """Keeps a handle for as long as the process that is being started, if any, is referenced."""
    if (child := context.get_spawning_popen()) is not None:
        vars(child).setdefault("_tensorlease_handles", []).append(handle)


def reduce_domain(domain: Domain) -> Reduction:
    # Opening it makes a forked child admit whoever unpickles this, should all others be gone.
    Domain(domain.name)
    _keep_for_child(domain)
    if (sending := _transport.local.sending) is not None:
        sending.note = pickle.dumps(_join_domain, 5)
    return _join_domain, (domain.name, domain._is_default())


def _join_domain(name: str, is_default: bool) -> Domain:
    domain = Domain.join(name)
    if is_default:
        domain._adopt_as_default()
    return domain


def reduce_queue(queue: Queue) -> Reduction:
    _keep_for_child(queue)
    return _find, (queue.domain, "queue", queue.name)


def reduce_topic(topic: Topic) -> Reduction:
    _keep_for_child(topic)
    return _find, (topic.domain, "topic", topic.name)


def _find(domain: Domain, kind: str, name: str) -> Queue | Topic:
    found = domain.find_queue(name) if kind == "queue" else domain.find_topic(name)
    if found is None:
        raise DomainError(f"{kind} {name!r} ended before it reached this process")
    return found


def reduce_catalog(catalog: Catalog) -> Reduction:
    return _open_catalog, (catalog.domain,)


def _open_catalog(domain: Domain) -> Catalog:
    return domain.catalog()


def reduce_scope(scope: Scope) -> Reduction:
    _keep_for_child(scope)
    return _open_scope, (scope.domain, scope.name)


def _open_scope(domain: Domain, name: str) -> Scope:
    return domain.scope(name)


# Tickets that no pipe or child process answers for end with the process that made them.
_own_scopes: dict[Domain, Scope] = {}
os.register_at_fork(after_in_child=_own_scopes.clear)


def _ticket_scope(domain: Domain) -> Scope:
    child = context.get_spawning_popen()
    scopes = _own_scopes if child is None else vars(child).setdefault("_tensorlease_scopes", {})
    if domain not in scopes:
        scopes.setdefault(domain, domain.scope(unique_name("tickets")))
    return scopes[domain]


def _reduce_tensor(tensor: Tensor) -> Reduction:
    domain, sending = tensor.domain, _transport.local.sending
    if sending is None or context.get_spawning_popen() is not None:
        ticket = domain.ticket(tensor, _ticket_scope(domain))
    elif domain != sending.domain:
        return _loans.lend(tensor, sending)
    else:
        ticket = sending.issue(tensor, sending.scope or _ticket_scope(domain))
    return _redeem, (domain, ticket, tensor.read_only)


def _redeem(_domain: Domain, ticket: bytes, read_only: bool) -> Tensor:
    tensor = _native.redeem(ticket)
    return _native._read_only(tensor) if read_only else tensor


ForkingPickler.register(Tensor, _reduce_tensor)
