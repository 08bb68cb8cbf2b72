# SPDX-License-Identifier: Apache-2.0
import os
import sys
from collections.abc import Iterable
from typing import Any, Literal, Self, SupportsIndex, TypeAlias, TypeVar, final, overload

import numpy as np
import numpy.typing as npt
import torch as pytorch

from tensorlease._arrays import CatalogEntry
from tensorlease._stats import Stats

__version__: str

_Name: TypeAlias = str | bytes | os.PathLike[str]
_Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
_Device: TypeAlias = str | pytorch.device | None
_Scalar = TypeVar("_Scalar", bound=np.generic)

@final
class Tensor:
    """A strided view of shared memory, which other libraries read with no copy.

    It offers DLPack and the buffer protocol. Its memory is held for as long as it, or any array
    made from it, is alive.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
    @property
    def dtype(self) -> str: ...
    @property
    def nbytes(self) -> int:
        """The size of the elements if they were contiguous."""
    @property
    def domain(self) -> Domain: ...
    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the GPU work of the tensor's senders. False if it is not done in time."""
    @property
    def read_only(self) -> bool: ...
    def data_ptr(self) -> int:
        """The address, in this process, of the element at index zero."""
    def torch(self) -> pytorch.Tensor: ...
    def numpy(self) -> npt.NDArray[Any]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...
        def __release_buffer__(self, buffer: memoryview, /) -> None: ...

    def _fetch_add(self, index: int, amount: int) -> int: ...

@final
class Queue:
    """Carries each object to one receiver, in order, between any processes and threads."""

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Sends any picklable object. Once this returns, it no longer depends on this process.

        Arrays in the queue's domain are shared, and others are copied. Raises `queue.Full`,
        `ClosedError`, `MemoryError`, or whatever pickling raises.
        """
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """The next object. Raises `queue.Empty`, or `ClosedError` at the end of the stream."""
    def put_nowait(self, obj: object) -> None: ...
    def get_nowait(self) -> Any: ...
    def __iter__(self) -> Self:
        """Yields objects until the stream ends."""
    def __next__(self) -> Any: ...
    def qsize(self) -> int: ...
    def empty(self) -> bool: ...
    def full(self) -> bool: ...
    def close(self) -> None:
        """Ends the stream for every process. What was sent can still be received."""
    def ended(self) -> bool:
        """Whether it is closed, or its declared senders are gone, and nothing is left."""
    def begin_sending(self) -> None:
        """Counts this process as a declared sender now, rather than at its first put."""
    def finish_sending(self) -> None:
        """Counts this process as a sender that has finished, as its end would."""
    @property
    def name(self) -> str: ...
    @property
    def capacity(self) -> int | None:
        """None if it is unbounded."""
    @property
    def domain(self) -> Domain: ...
    def _put(self, obj: object, block: bool, timeout: float | None) -> None: ...
    def _get(self, block: bool, timeout: float | None) -> Any: ...
    def _in_place(self) -> Queue: ...

@final
class Topic:
    """Carries each object to every subscriber, in one order, from any processes and threads."""

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Sends to all subscribers at once, or to none. It shares, copies and raises as a queue.

        With the policy "wait" it waits until the slowest has room, and an object that has no
        subscriber is dropped.
        """
    def put_nowait(self, obj: object) -> None: ...
    def subscribe(self) -> Subscription:
        """Starts with the next object or, with the policy "latest", with the one that is kept."""
    def subscribers(self) -> int:
        """How many subscriptions there are, in all processes."""
    def wait_for_subscribers(self, count: int, timeout: float | None = None) -> bool:
        """Waits until there are at least `count`. False after `timeout`, or if the stream ended."""
    def close(self) -> None:
        """Ends the stream for every process. What was sent can still be received."""
    def begin_sending(self) -> None:
        """Counts this process as a declared sender now, rather than at its first put."""
    def finish_sending(self) -> None:
        """Counts this process as a sender that has finished, as its end would."""
    @property
    def name(self) -> str: ...
    @property
    def policy(self) -> Literal["wait", "latest"]: ...
    @property
    def capacity(self) -> int: ...
    @property
    def domain(self) -> Domain: ...
    def _put(self, obj: object, block: bool, timeout: float | None) -> None: ...

@final
class Subscription:
    """One subscriber's place in a topic. It belongs to the process that subscribed.

    It ends with `close`, a `with` block, its last reference or its process.
    """

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """The next object, read-only where it can be. Raises as `Queue.get` does."""
    def get_nowait(self) -> Any: ...
    def __iter__(self) -> Self:
        """Yields objects until the stream ends."""
    def __next__(self) -> Any: ...
    def qsize(self) -> int:
        """How many objects are unread."""
    def ended(self) -> bool:
        """Whether this is closed, or the stream has ended and nothing is left to read."""
    def close(self) -> None:
        """Leaves the topic, giving up what is unread. The other subscribers go on."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *failure: object) -> None: ...
    def _get(self, block: bool, timeout: float | None) -> Any: ...
    @property
    def topic(self) -> Topic: ...

@final
class Catalog:
    """A domain's objects kept under names. An entry outlives its publisher."""

    def publish(self, name: _Name, obj: object) -> int:
        """Adds or replaces an entry in one step, and returns its version.

        Arrays in the catalog's domain are shared, and others are copied.
        """
    def get(self, name: _Name) -> CatalogEntry:
        """The current entry, its arrays read-only. Raises `KeyError` if there is none."""
    def wait(self, name: _Name, newer_than: int = 0, timeout: float | None = None) -> CatalogEntry:
        """The current entry, once its version is above `newer_than`. Raises `TimeoutError`."""
    def version(self, name: _Name) -> int:
        """The current version, or 0 if there is no such entry."""
    def names(self) -> list[str]: ...
    def remove(self, name: _Name) -> bool:
        """False if there is no such entry. Readers keep what they have."""
    def __contains__(self, name: _Name) -> bool: ...
    def _publish(self, name: _Name, obj: object) -> int: ...
    def _remove(self, name: _Name) -> bool: ...
    @property
    def domain(self) -> Domain: ...

@final
class Scope:
    """Bounds the life of tickets: they are revoked once no process has their scope."""

    @property
    def name(self) -> str: ...
    @property
    def domain(self) -> Domain: ...

@final
class Domain:
    """The processes of one user that share one heap. It lasts as long as it has a member."""

    def __init__(
        self,
        name: _Name | None = None,
        *,
        backing: Literal["shm", "memfd"] | None = None,
        capacity: int | None = None,
        timeout: float | None = 10.0,
    ) -> None:
        """Joins the domain of that name or creates it. With no name, it is the default domain."""
    @staticmethod
    def join(name: _Name, timeout: float | None = 10.0) -> Domain:
        """Joins a domain, or raises `DomainError` if there is none."""
    @property
    def name(self) -> str: ...
    @overload
    def empty(self, shape: _Shape, dtype: str, *, device: _Device = None) -> Tensor:
        """An uninitialised array in shared memory, of the library that `dtype` is from."""
    @overload
    def empty(
        self, shape: _Shape, dtype: pytorch.dtype, *, device: _Device = None
    ) -> pytorch.Tensor: ...
    @overload
    def empty(
        self, shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]
    ) -> npt.NDArray[_Scalar]: ...
    @overload
    def zeros(self, shape: _Shape, dtype: str) -> Tensor: ...
    @overload
    def zeros(self, shape: _Shape, dtype: pytorch.dtype) -> pytorch.Tensor: ...
    @overload
    def zeros(
        self, shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]
    ) -> npt.NDArray[_Scalar]: ...
    def copy(self, array: object, *, device: _Device = None) -> Any:
        """A copy in shared memory, by default on the same device. On the host it is contiguous.

        That of a torch tensor or a numpy array is one too. That of anything else with DLPack or
        the buffer protocol is a `Tensor`.
        """
    def share(self, array: object) -> Tensor:
        """A `Tensor` over another library's GPU array, with no copy, for as long as it is held."""
    def collect(self, timeout: float = 1.0) -> bool:
        """Frees and closes idle GPU memory now. False if other processes did not in time."""
    def queue(
        self,
        name: _Name,
        *,
        capacity: float | None = None,
        senders: int | None = None,
        temporary: bool | None = None,
    ) -> Queue:
        """Opens or creates a queue. Its capacity is 64 by default, and may be `math.inf`."""
    def find_queue(self, name: _Name) -> Queue | None: ...
    def remove_queue(self, name: _Name) -> bool:
        """Frees the name now, and the queue with the last handle to it."""
    def topic(
        self,
        name: _Name,
        *,
        policy: Literal["wait", "latest"] | None = None,
        capacity: int | None = None,
        senders: int | None = None,
        temporary: bool | None = None,
    ) -> Topic:
        """Opens or creates a topic. By default it waits once a subscriber is 64 objects behind."""
    def find_topic(self, name: _Name) -> Topic | None: ...
    def remove_topic(self, name: _Name) -> bool:
        """Frees the name now, and the topic with the last handle to it."""
    def catalog(self) -> Catalog: ...
    def scope(self, name: _Name) -> Scope: ...
    def ticket(self, array: object, scope: Scope | None = None) -> bytes:
        """A few bytes that hold a shared array until some process passes them to `redeem`."""
    def trim(self) -> int:
        """Gives unheld memory back to the machine now, and returns how many bytes that was."""
    def stats(self) -> Stats: ...
    def check_no_leaks(self, timeout: float = 1.0) -> None:
        """For tests: collects garbage, then waits until nothing holds a storage.

        Raises `LeakError`, which names the holders, if something still does after `timeout`.
        """
    def _ticket(self, array: object, scope: Scope | None) -> bytes: ...
    def _may_have_queue(self, name: str) -> bool: ...
    def _is_default(self) -> bool: ...
    def _adopt_as_default(self) -> None: ...
    def _copy_bytes(self, address: int, size: int) -> pytorch.Tensor: ...

@final
class _CallBySubscript:
    def __getitem__(self, call: object, /) -> Any: ...

_call: _CallBySubscript
"""`_call[function, argument, ...]` calls the function, and no signal handler runs after it."""

class _Raw:
    """A message that has not been decoded."""

    @staticmethod
    def get(source: Queue | Subscription, timeout: float, /) -> _Raw | None:
        """None at the end of the stream. Raises `queue.Empty`."""
    @staticmethod
    def wait(
        catalog: Catalog, name: str, newer_than: int, timeout: float, /
    ) -> tuple[int, _Raw] | None:
        """An entry and its version, or None after `timeout`."""
    @staticmethod
    def assemble(description: bytes, segments: list[Tensor], domain: Domain, /) -> _Raw: ...
    def split(self, domain: Domain, /) -> tuple[bytes, list[Tensor]]:
        """A description, with the payload in it, and the rows of bytes that the tensors reach."""
    @property
    def flags(self) -> int: ...
    def put(self, sink: Queue | Topic, timeout: float, /) -> None: ...
    def publish(self, catalog: Catalog, name: str, /) -> None: ...

def from_dlpack(array: object) -> Tensor:
    """A `Tensor` over an array that is in shared memory. It never copies: others raise."""

def redeem(ticket: bytes, timeout: float | None = 10.0) -> Tensor:
    """Turns a ticket into its tensor, once, joining its domain if need be."""
@final
class _PickleSink:
    def configure(
        self, fetch_array: object, special_types: tuple[type, ...], reduce_special: object, /
    ) -> None: ...
    def write(self, data: object, /) -> None: ...
    def reduce(self, obj: object, /) -> Any: ...

def _register_callbacks(**objects: object) -> None: ...
def _docstring(name: str, /) -> str:
    """Returns the docstring that this file has for a name such as "Queue.get"."""

def _load_torch() -> None:
    """Imports torch and the package's support for it, unless that has been done."""

def _send_again() -> None: ...
def _ndarray_from_bytes(array: object, dtype: object, /) -> Any: ...
def _plan_storage_copy(
    views: list[tuple[int, int, tuple[int, ...], tuple[int, ...]]], /
) -> tuple[int, int, int, bool]: ...
def _memory_order(strides: tuple[int, ...], /) -> list[int]: ...
def _read_only(tensor: Tensor) -> Tensor: ...
def _default_domain() -> Domain: ...
def _device_count() -> int: ...
def _find_bytes(address: int, size: int) -> Tensor | None: ...
def _is_lent(address: int) -> bool: ...
def _pin(array: object, devices: list[int]) -> Any: ...
