# SPDX-License-Identifier: Apache-2.0
"""`SharedList`, a list that many processes can read without each getting a private copy."""

import array
import copyreg
import operator
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, SupportsIndex, TypeVar, overload

from tensorlease import _native
from tensorlease._native import Domain, Tensor
from tensorlease._serialization import pickling

_T_co = TypeVar("_T_co", covariant=True)
# The pickled state is the storage or its bytes, the offset of the item boundaries, and a subclass's
# attributes. Users' files contain this state and the name of this module, so every later version
# must be able to read both.
_State = tuple[Any, int, dict[str, Any] | None]


class SharedList(Sequence[_T_co], pickling.SentByReference):
    """A read-only sequence of picklable objects, stored once in shared memory.

    Reading an item of a plain list writes its reference count, so a forked process ends up with a
    copy of every page that it reads. Reading an item of a `SharedList` unpickles a new object and
    writes nothing. Changing that object does not change the list. A slice gives a plain list.

    The list goes to another process by reference. Through a standard queue or a manager, the
    reference can be loaded once, while its sender lives. Any other pickle of the list, such as a
    checkpoint, contains the items, and loads into the default domain.
    """

    # One storage has the items' pickles, end to end, and then the offsets of their boundaries.
    __slots__ = ("_bounds", "_bytes", "_storage")

    def __init__(self, items: Iterable[_T_co] = (), *, domain: Domain | None = None) -> None:
        """Stores `items` in `domain`, or else in the default domain."""
        if domain is not None and not isinstance(domain, Domain):
            raise TypeError(f"the domain is a tensorlease.Domain or None, not {domain!r}")
        data = bytearray()
        bounds = array.array("q", [0])
        for item in items:
            data += pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            bounds.append(len(data))
        data += bytes(-len(data) % bounds.itemsize)
        start = len(data)
        data += bounds
        self._view((domain or _native._default_domain()).copy(data), start)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: SupportsIndex) -> _T_co: ...
    @overload
    def __getitem__(self, index: slice) -> list[_T_co]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        size = len(self._bounds) - 1
        if isinstance(index, slice):
            return [self[position] for position in range(size)[index]]
        position = operator.index(index)
        if not -size <= position < size:
            raise IndexError(f"index {position} is out of range for a SharedList of {size} items")
        position %= size
        return pickle.loads(self._bytes[self._bounds[position] : self._bounds[position + 1]])

    def __iter__(self) -> Iterator[_T_co]:
        return map(self.__getitem__, range(len(self)))

    @property
    def nbytes(self) -> int:
        """The number of bytes of shared memory that the list takes."""
        return self._storage.nbytes

    def __repr__(self) -> str:
        return f"<tensorlease.SharedList of {len(self)} items>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _view(self, storage: Tensor, start: int) -> None:
        self._storage = storage
        self._bytes = memoryview(storage).toreadonly()  # type: ignore[arg-type]
        self._bounds = self._bytes[start:].cast("q")

    def _state(self, contents: object) -> _State:
        in_dict, in_slots = object.__getstate__(self)  # type: ignore[misc]
        attributes = {**(in_dict or {}), **in_slots}  # type: ignore[has-type]
        for name in SharedList.__slots__:
            del attributes[name]
        return contents, self.nbytes - self._bounds.nbytes, attributes or None

    def _reduce_by_reference(self) -> Any:
        hooks = "__getstate__", "__reduce__", "__reduce_ex__"
        if any(getattr(type(self), hook) is not getattr(SharedList, hook) for hook in hooks):
            # The subclass defines its own pickling.
            return self.__reduce_ex__(4)
        return copyreg.__newobj__, (type(self),), self._state(self._storage)  # type: ignore[attr-defined]

    def __getstate__(self) -> _State:
        return self._state(self._bytes.tobytes())

    def __setstate__(self, state: _State) -> None:
        contents, start, attributes = state
        is_shared = isinstance(contents, Tensor)
        self._view(contents if is_shared else _native._default_domain().copy(contents), start)
        for name, value in (attributes or {}).items():
            object.__setattr__(self, name, value)
