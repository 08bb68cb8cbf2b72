# SPDX-License-Identifier: Apache-2.0
# The types and the documentation of the native module. The build copies these docstrings into the
# module, so this file is their only source. Of several overloads, the first has the docstring.
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, Self, SupportsIndex, TypeAlias, TypeVar, final, overload

import jax as pyjax
import numpy as np
import numpy.typing as npt
import torch as pytorch

from tensorlease._messages import CatalogEntry
from tensorlease._stats import CacheStats, Stats

__version__: str

_Name: TypeAlias = str | bytes | os.PathLike[str]
_Key: TypeAlias = SupportsIndex | str | bytes
_Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
_Device: TypeAlias = str | pytorch.device | None
_Scalar = TypeVar("_Scalar", bound=np.generic)
_Storage = TypeVar("_Storage", bound=pytorch.UntypedStorage)

@final
class Tensor:
    """A strided view of shared memory that belongs to no array library.

    A tensor offers DLPack and the buffer protocol, so `torch.from_dlpack(tensor)`,
    `numpy.from_dlpack(tensor)` and `memoryview(tensor)` view it without a copy. Its memory is held
    for as long as the tensor, or any array made from it, is alive.

    Tensors come from a `Domain`, from messages, from `from_dlpack` and from `redeem`.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
    @property
    def strides(self) -> tuple[int, ...]:
        """The step of each dimension, counted in elements and not in bytes."""
    @property
    def dtype(self) -> str:
        """The name of the elements' type, such as "float32"."""
    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements would take if they were contiguous."""
    @property
    def domain(self) -> Domain:
        """The domain whose memory the tensor views."""
    @property
    def device(self) -> str:
        """Where the elements are: "cpu" or "cuda:N"."""
    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the GPU work of the tensor's senders is done.

        Returns false if that takes more than `timeout` seconds, and true at once for a host tensor.
        Raises `ProducerGoneError` if a sender died before its work was done. A process that ends by
        `os._exit` loses its queued GPU work, so it should call this after its last `put`.
        """
    @property
    def read_only(self) -> bool:
        """Whether writing is refused, as it is for a tensor from a topic, a cache or the catalog.

        The buffer protocol, numpy and DLPack carry this flag. Torch ignores it: a write through
        torch succeeds, and every holder sees it.
        """
    def data_ptr(self) -> int:
        """Returns the address, in this process, of the element at index zero."""
    def torch(self) -> pytorch.Tensor:
        """Returns a `torch.Tensor` over the same memory, and imports torch if that is needed.

        For a GPU tensor, torch's current stream waits for the work of the tensor's senders. Raises
        `ValueError` if a stride is negative.
        """
    def numpy(self) -> npt.NDArray[Any]:
        """Returns a `numpy.ndarray` over the same memory, which is read-only if the tensor is.

        The dtypes bfloat16 and `float8_*` are those of the package ml_dtypes, which this imports.
        Raises `BufferError` if that package is needed and missing, for any other dtype that numpy
        lacks, and for a GPU tensor.
        """
    def jax(self) -> pyjax.Array:
        """Returns a `jax.Array` on the CPU over the same memory, and imports JAX if that is needed.

        The tensor may be read-only. JAX never writes to it, even if the array is donated, and
        expects that nobody else does while the array is in use.

        This never copies or converts. It raises `InvalidArgumentError` if the tensor does not start
        at a multiple of 64 bytes, if its strides skip, repeat or reverse elements, or if its dtype
        needs `jax_enable_x64` and that is not set. It raises `BufferError` where `numpy` does.
        """
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Returns a DLPack capsule: versioned if `max_version` allows, and otherwise legacy.

        For a GPU tensor, `stream` is made to wait for the work of the senders, and must outlive the
        tensor. `copy=True` exports a new copy in the same domain. Raises `BufferError` if
        `dl_device` is another device, or if a read-only tensor would need a legacy capsule.
        """
    def __dlpack_device__(self) -> tuple[int, int]:
        """Returns DLPack's device type and the number of the device."""
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...
        def __release_buffer__(self, buffer: memoryview, /) -> None: ...

    def _fetch_add(self, index: int, amount: int) -> int:
        """Atomically adds to an element of an int64 tensor, and returns the element's old value."""

@final
class Queue:
    """Carries each object to one receiver, in order, between any processes and threads.

    `Domain.queue` opens a queue. A queue pickles by name, so it can be an argument of a `Process`.
    Its stream of objects ends when it is closed, or when all its declared senders are gone.
    """

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Sends any picklable object. Once sent, the message does not depend on the sender.

        Arrays in the queue's domain are not copied, so the sender and the receiver see each other's
        writes. The elements of any other array are copied once.

        If the queue is full, this waits for up to `timeout` seconds, without a limit if `timeout`
        is None, and not at all if `block` is false. It then raises `queue.Full`. It raises
        `ClosedError` if the stream has ended, `OutOfMemoryError` if the copies do not fit, and
        whatever pickling the object raises. A call that raises has sent nothing.
        """
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Removes the next object and returns it. Its arrays arrive in shared memory.

        If the queue is empty, this waits for up to `timeout` seconds, without a limit if `timeout`
        is None, and not at all if `block` is false. It then raises `queue.Empty`. It raises
        `ClosedError` if the stream has ended and no object is left.

        Receiving unpickles, so the members of a domain must trust one another. A message that
        cannot be unpickled is consumed by the call that raises its error.
        """
    def take(self, timeout: float | None = None) -> Task:
        """Takes the next object as a task, for `with queue.take() as obj:`.

        The queue keeps the message until the block ends. If the block raises or this process dies
        first, the message goes to the next `take` or `get`, ahead of newer messages. After
        `max_attempts` such failures, that call raises `TaskError` instead.

        The next taker gets the same memory, so arrays arrive read-only, as from a topic. Waiting
        and the other errors are as for `get`. A message that cannot be unpickled counts as a failed
        attempt.
        """
    def put_nowait(self, obj: object) -> None:
        """Does the same as `put(obj, block=False)`."""
    def get_nowait(self) -> Any:
        """Does the same as `get(block=False)`."""
    def __iter__(self) -> Self:
        """Yields each object as `get` would return it, until the stream ends."""
    def __next__(self) -> Any: ...
    def get_many(self, limit: int, block: bool = True, timeout: float | None = None) -> list[Any]:
        """Waits for one object as `get` does, and returns it with those that are waiting behind it.

        The list has from 1 to `limit` objects, in order. It ends before a message that cannot be
        unpickled, and this process's next call raises that message's error.
        """
    async def get_async(self, timeout: float | None = None) -> Any:
        """Does the same as `get` in a coroutine of asyncio. A cancelled call has taken nothing.

        The coroutines of one event loop are served in the order in which they began to wait.
        """
    async def take_async(self, timeout: float | None = None) -> Task:
        """Does the same as `take` in a coroutine, for `with await queue.take_async() as obj:`."""
    async def put_async(self, obj: object, timeout: float | None = None) -> None:
        """Does the same as `put` in a coroutine of asyncio. A cancelled call has sent nothing.

        The object is copied before the wait for room. If it has over 8 MiB of private arrays, the
        loop's default executor copies them, so leave the object alone until the call returns.
        """
    def __aiter__(self) -> Self:
        """Yields each object to `async for` as `get_async` would, until the stream ends."""
    async def __anext__(self) -> Any: ...
    def qsize(self) -> int:
        """Returns how many objects are waiting. Other processes may change that at any time."""
    def empty(self) -> bool:
        """Returns whether no object is waiting."""
    def full(self) -> bool:
        """Returns whether as many objects are waiting as the capacity allows."""
    def close(self) -> None:
        """Ends the stream for every process, permanently.

        The objects that were sent can still be received. A later `put` raises `ClosedError`.
        """
    def ended(self) -> bool:
        """Returns whether the stream has ended and no object is left to receive.

        Another process's unfinished task may still come back, so it counts as left, unless this
        process has an unfinished task too.
        """
    def begin_sending(self) -> None:
        """Counts this process as one of the declared `senders` now, and not at its first `put`.

        Call this at start-up, so that the stream also ends if the process dies before it sends. If
        all the senders have begun already, this process takes the place of one that has died.
        """
    def finish_sending(self) -> None:
        """Counts this process as a declared sender that has finished.

        Without a `restart_timeout`, its exit does the same.
        """
    @property
    def name(self) -> str:
        """The queue's name in its domain."""
    @property
    def capacity(self) -> int | None:
        """How many objects may wait in the queue, or None if it is unbounded."""
    @property
    def domain(self) -> Domain:
        """The domain that the queue is in."""
    def _put(self, obj: object, block: bool, timeout: float | None) -> int:
        """Returns the size of the message's payload and tensors, in bytes."""

    def _get(self, block: bool, timeout: float | None) -> Any: ...
    def _get_many(self, limit: int, block: bool, timeout: float | None) -> list[Any]: ...
    def _put_and_ring(self, bell: Queue, obj: object, timeout: float | None, /) -> int:
        """Does `_put`, and then takes a message from `bell` if it has one."""

    def _in_place(self) -> Queue:
        """Returns a handle whose `put` moves torch's private storages into the domain."""

    def _by_snapshot(self) -> Queue:
        """Returns a handle whose `put` copies torch's private tensors with their strides."""

@final
class Task:
    """One attempt at a message, from `Queue.take`. Use it once, in a `with` statement.

    A task that is dropped without a `with` goes back to its queue, and the attempt does not count.
    It belongs to the process that took it: a forked child that leaves the block changes nothing.
    """

    def __enter__(self) -> Any:
        """Returns the object that was sent."""
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None:
        """Finishes the task, or returns it to its queue if the block has raised."""
    @property
    def attempt(self) -> int:
        """1 for the message's first taker, 2 for the next, and so on."""

def _take(queue: Queue, timeout: float | None, /) -> Task: ...
@final
class Topic:
    """Carries each object to every subscriber, in one order, from any processes and threads.

    `Domain.topic` opens a topic. A topic pickles by name, so it can be an argument of a `Process`.
    Its stream of objects ends when it is closed, or when all its declared senders are gone.
    """

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        """Sends any picklable object to all the subscribers at once, or to none if this raises.

        The arguments, the copying and the errors are those of `Queue.put`. A private array is
        copied once, however many subscribers there are.

        With the policy "wait", this waits until the slowest subscriber has room, and drops the
        object if there is no subscriber. With "latest", it replaces the object that the topic
        keeps, and never waits for a subscriber.
        """
    def put_nowait(self, obj: object) -> None:
        """Does the same as `put(obj, block=False)`."""
    async def put_async(self, obj: object, timeout: float | None = None) -> None:
        """Does the same as `put` in a coroutine of asyncio, as `Queue.put_async` describes."""
    def subscribe(self) -> Subscription:
        """Returns a new `Subscription` for this process.

        With the policy "wait", the subscription gets every object that is sent from now on. With
        "latest", it gets the newest object that it has not had, starting with the object that the
        topic keeps. Raises `LimitError` if the topic has too many subscribers.
        """
    def subscribers(self) -> int:
        """Returns how many subscriptions there are, in all processes."""
    def wait_for_subscribers(self, count: int, timeout: float | None = None) -> bool:
        """Waits until there are at least `count` subscriptions.

        Returns false if `timeout` seconds pass first, or if the stream ends.
        """
    async def wait_for_subscribers_async(self, count: int, timeout: float | None = None) -> bool:
        """Does the same as `wait_for_subscribers` in a coroutine of asyncio."""
    def close(self) -> None:
        """Ends the stream for every process, permanently.

        The objects that were sent can still be received. A later `put` raises `ClosedError`.
        """
    def begin_sending(self) -> None:
        """Counts this process as one of the declared `senders` now, and not at its first `put`.

        Call this at start-up, so that the stream also ends if the process dies before it sends.
        """
    def finish_sending(self) -> None:
        """Counts this process as a declared sender that has finished, as its exit would."""
    @property
    def name(self) -> str:
        """The topic's name in its domain."""
    @property
    def policy(self) -> Literal["wait", "latest"]:
        """Either "wait" or "latest". `Domain.topic` describes both."""
    @property
    def capacity(self) -> int:
        """How many unread objects a subscriber may have."""
    @property
    def domain(self) -> Domain:
        """The domain that the topic is in."""
    def _put(self, obj: object, block: bool, timeout: float | None) -> None: ...

@final
class Subscription:
    """One subscriber's position in a topic, which `Topic.subscribe` returns.

    A subscription ends with `close`, a `with` block, its last reference or its process. It cannot
    be pickled, and a forked child must subscribe for itself.
    """

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Returns the next object. The arguments and the errors are those of `Queue.get`.

        All subscribers get the same memory, so numpy arrays and `Tensor`s arrive read-only. Torch
        has no such flag: a write to a torch tensor succeeds, and every holder sees it.
        """
    def get_nowait(self) -> Any:
        """Does the same as `get(block=False)`."""
    def __iter__(self) -> Self:
        """Yields each object as `get` would return it, until the stream ends."""
    def __next__(self) -> Any: ...
    def get_many(self, limit: int, block: bool = True, timeout: float | None = None) -> list[Any]:
        """Returns a list of the next objects, as `Queue.get_many` describes."""
    async def get_async(self, timeout: float | None = None) -> Any:
        """Does the same as `get` in a coroutine of asyncio. A cancelled call has taken nothing."""
    def __aiter__(self) -> Self:
        """Yields each object to `async for` as `get_async` would, until the stream ends."""
    async def __anext__(self) -> Any: ...
    def qsize(self) -> int:
        """Returns how many objects this subscriber has not read."""
    def ended(self) -> bool:
        """Returns whether the subscription is closed, or has read all of a stream that ended."""
    def close(self) -> None:
        """Leaves the topic, and gives up the unread objects. Other subscribers are not affected."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *failure: object) -> None: ...
    def _get(self, block: bool, timeout: float | None) -> Any: ...
    def _get_many(self, limit: int, block: bool, timeout: float | None) -> list[Any]: ...
    @property
    def topic(self) -> Topic:
        """The topic that this subscription reads."""

@final
class Catalog:
    """The objects that a domain keeps under names. `Domain.catalog` returns the catalog.

    An entry outlives its publisher, but not its domain. The catalog can be pickled, and `name in
    catalog` tells whether an entry exists.
    """

    def publish(self, name: _Name, obj: object) -> int:
        """Adds or replaces an entry with any picklable object, and returns the entry's new version.

        The change is one step: a reader gets all of one version, even if the publisher is killed.
        Arrays in the catalog's domain are not copied, and other arrays are copied once. Raises
        `OutOfMemoryError` if the copies do not fit, and whatever pickling the object raises.
        """
    def get(self, name: _Name) -> CatalogEntry:
        """Returns the current version and value of an entry. Raises `KeyError` if there is none.

        The reader may keep the value for as long as it likes. Its numpy arrays and `Tensor`s are
        read-only. A write to one of its torch tensors succeeds, and every holder sees it.
        """
    def wait(self, name: _Name, newer_than: int = 0, timeout: float | None = None) -> CatalogEntry:
        """Returns an entry as `get` does, once it exists with a version above `newer_than`.

        Raises `DeadlineError`, which is a `TimeoutError`, after `timeout` seconds.
        """
    async def wait_async(
        self, name: _Name, newer_than: int = 0, timeout: float | None = None
    ) -> CatalogEntry:
        """Does the same as `wait` in a coroutine of asyncio."""
    def version(self, name: _Name) -> int:
        """Returns the current version of an entry, or 0 if there is no such entry."""
    def names(self) -> list[str]:
        """Returns the names of all the entries."""
    def remove(self, name: _Name) -> bool:
        """Removes an entry, and returns whether it existed. Readers keep what they have read."""
    def __contains__(self, name: _Name) -> bool: ...
    def _publish(self, name: _Name, obj: object) -> int: ...
    def _remove(self, name: _Name) -> bool: ...
    @property
    def domain(self) -> Domain:
        """The domain that the catalog belongs to."""

@final
class Cache:
    """Objects under keys, within a capacity in bytes. `Domain.cache` opens a cache.

    Any number of processes read and fill a cache at once, and a value outlives the process that put
    it. A key is an integer, or a string or bytes of up to 4,096 bytes. A value is any picklable
    object. A cache pickles by name. `len(cache)` is the number of values, and `key in cache` tells
    whether a key has one, without counting as a use.
    """

    def get(self, key: _Key, default: Any = None) -> Any:
        """Returns the value of a key, or `default` if the key has none. No array is copied.

        The reader may keep the value for as long as it likes, even if it is evicted. Its numpy
        arrays and `Tensor`s are read-only. Torch has no such flag, so clone a torch tensor before
        you write to it: every reader would see the write.
        """
    def put(self, key: _Key, value: object) -> bool:
        """Adds or replaces a value in one step, and returns whether the value is kept.

        It is not kept if it is larger than the capacity, or if the policy is "keep" and it does not
        fit. The key is then left without a value. Arrays in the cache's domain are not copied, and
        other arrays are copied once. Raises `OutOfMemoryError` if the domain has no room for the
        copies, and whatever pickling the value raises.
        """
    def get_or_compute(
        self, key: _Key, function: Callable[[], Any], timeout: float | None = None
    ) -> Any:
        """Returns the value of a key. If the key has none, calls `function()` and puts the result.

        Meanwhile other processes and threads that ask for this key wait. If the function raises,
        its process dies or its result is not kept, one of them calls its own function next.

        A result that is kept is returned as `get` would return it, and any other as it is. It is
        not kept if the cache or the domain has no room for it, or if the key is put, removed or
        cleared while the function runs. A value that is put meanwhile is returned in its place.

        The function may ask for keys of this cache. A call that would wait for itself, also by way
        of other callers, calls its function at once and keeps nothing.

        Raises `DeadlineError`, which names the process that computes, after waiting for `timeout`
        seconds. Also raises whatever the function, or pickling or unpickling its result, raises,
        and then keeps nothing.
        """
    def remove(self, key: _Key) -> bool:
        """Removes a key's value, and returns whether it had one. Readers keep what they have."""
    def clear(self) -> None:
        """Removes every value that was put before this call, one by one."""
    def stats(self) -> CacheStats:
        """Returns the cache's `CacheStats`, at a cost that does not depend on its size."""
    def __contains__(self, key: _Key) -> bool: ...
    def __len__(self) -> int: ...
    def _put(self, key: _Key, value: object) -> bool: ...
    def _remove(self, key: _Key) -> bool: ...
    def _get_or_keep_copy(
        self, key: _Key, compute: Callable[[], Any], timeout: float | None
    ) -> Any: ...
    @property
    def name(self) -> str:
        """The cache's name in its domain."""
    @property
    def capacity(self) -> int:
        """The most bytes that the values, their keys and their records may take."""
    @property
    def policy(self) -> Literal["lru", "keep"]:
        """What the cache does with a new value when it is full."""
    @property
    def domain(self) -> Domain:
        """The domain that the cache is in."""

@final
class Scope:
    """Bounds the life of tickets. `Domain.scope` opens a scope, and it pickles by name.

    The unredeemed tickets of a scope are revoked when no process has the scope any more.
    """

    @property
    def name(self) -> str:
        """The scope's name in its domain."""
    @property
    def domain(self) -> Domain:
        """The domain that the scope is in."""

@final
class Domain:
    """A group of one user's processes that share one heap, with its channels and caches.

    A domain lasts for as long as some process has it or anything in it, so open it in the parent
    before starting children. A domain pickles by name, so it can be an argument of a `Process`.

    The name of a queue, a topic, a cache, a catalog entry or a scope is a string, bytes or a path
    of up to 200 bytes.
    """

    def __init__(
        self,
        name: _Name | None = None,
        *,
        backing: Literal["shm", "memfd"] | None = None,
        capacity: int | None = None,
        timeout: float | None = 10.0,
    ) -> None:
        """Joins the domain of that name, or creates it.

        - `name` has up to 80 bytes. A name with a "/" is the path of a socket file. Without a name
          this opens the default domain, which takes its options from the environment, and in which
          the process then stays.
        - `backing` is "shm" or "memfd". The default comes from `TENSORLEASE_BACKING`, or else
          depends on the room in /dev/shm.
        - `capacity` is the most bytes that storages may take. No memory is committed until it is
          used. The default comes from `TENSORLEASE_CAPACITY`, or else is all that the backing
          offers.
        - `timeout` is the most seconds to wait for the members to answer, and later for a member
          that was stopped while it changed the heap.

        Raises `DeadlineError` if no member answers, and `DomainError` if the domain belongs to
        another user or an incompatible version, or if the system refuses a resource.
        """
    @staticmethod
    def join(name: _Name, timeout: float | None = 10.0) -> Domain:
        """Joins a domain, and never creates one. Raises `DomainError` if the domain does not exist.

        `name` and `timeout` mean what they do for `Domain`.
        """
    @property
    def name(self) -> str:
        """The name with which another process opens or joins this domain."""
    def close(self) -> None:
        """Gives up this object's use of the domain. The end of a `with` block does the same.

        Later calls on this object raise `DomainError`, but `name` and `close` still work. A call
        that is in progress in another thread finishes. Tensors, channels and other `Domain` objects
        stay usable, and the process leaves the domain with the last of them. It never leaves the
        default domain.
        """
    def __enter__(self) -> Domain: ...
    def __exit__(self, *args: object) -> None: ...
    def _duplicate(self) -> Domain:
        """Returns another object for this domain, which stays open if this one is closed."""
    @overload
    def empty(self, shape: _Shape, dtype: str, *, device: _Device = None) -> Tensor:
        """Returns an uninitialised array in shared memory, which can be sent without a copy.

        `shape` is an int or a sequence of ints. A torch `dtype` gives a `torch.Tensor`, a numpy
        dtype an `ndarray`, and a name such as "float32" a `Tensor`.

        `device` is "cpu", which is the default, "cuda", "cuda:N" or a `torch.device`. "cuda" is
        torch's current device for a torch dtype, and otherwise device 0. GPU memory comes from
        tensorlease's pool, whose tensors outlive their producer.

        This never waits for other holders to release memory, but raises `OutOfMemoryError`. It
        raises `DeviceError` if the GPU cannot be used.
        """
    @overload
    def empty(
        self, shape: _Shape, dtype: pytorch.dtype, *, device: _Device = None
    ) -> pytorch.Tensor: ...
    @overload
    def empty(
        self, shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]
    ) -> npt.NDArray[_Scalar]: ...
    @overload
    def zeros(self, shape: _Shape, dtype: str) -> Tensor:
        """Returns an array of zeros in shared host memory. It is otherwise like `empty`."""
    @overload
    def zeros(self, shape: _Shape, dtype: pytorch.dtype) -> pytorch.Tensor: ...
    @overload
    def zeros(
        self, shape: _Shape, dtype: type[_Scalar] | np.dtype[_Scalar]
    ) -> npt.NDArray[_Scalar]: ...
    def allocating(self) -> AbstractContextManager[None]:
        """Returns a context manager in which torch and numpy make their arrays in this domain.

        It covers the host arrays of 64 KiB or more that this thread makes, by any call. Such an
        array is private until it is first sent. It is then shared like an array from `empty`,
        with no copy, so do not refill it afterwards. Smaller arrays, and those for which the domain
        has no room, are made and copied as usual. Blocks may be nested, and the innermost applies.

        Import torch and numpy before this call. On a version of torch that is not supported,
        tensors are made and copied as usual, and `tensorlease.torch.status()` says so.
        """

    def copy(self, array: object, *, device: _Device = None) -> Any:
        """Returns a copy, in shared memory, of anything with DLPack or the buffer protocol.

        The copy of a `torch.Tensor` or a `numpy.ndarray` has the same type. The copy of anything
        else, their subclasses included, and that of a numpy array on a GPU, is a `Tensor`. A copy
        on the host is contiguous. DLPack elements of under 8 bits must be packed, not padded.

        `device` is as for `empty`, but its default is the array's own device. Raises `TypeError` if
        `array` offers neither protocol, `BufferError` if its elements cannot be read, and
        `OutOfMemoryError` if the copy does not fit.
        """
    def share(self, array: object) -> Tensor:
        """Returns a `Tensor` over the GPU memory of any DLPack producer's array, without a copy.

        The memory is kept until every holder has dropped it, but it ends with this process. Raises
        `NotExportableError` if the driver cannot share that kind of memory, and
        `InvalidArgumentError` for private host memory. Use `copy` in both cases.
        """
    def collect(self, timeout: float = 1.0) -> bool:
        """Frees the pool's empty blocks, closes idle imports and unpins idle host memory.

        This waits for other processes to close idle memory, and for this process's streams to pass
        its dropped tensors. It returns false if they have not done so after `timeout` seconds.
        """
    def queue(
        self,
        name: _Name,
        *,
        capacity: float | None = None,
        senders: int | None = None,
        temporary: bool | None = None,
        restart_timeout: float | None = None,
        max_attempts: int | None = None,
    ) -> Queue:
        """Opens the queue of that name, or creates it.

        - `capacity` is how many objects may wait. The default is 64, and `math.inf` is unbounded.
        - `senders` ends the stream when that many processes have begun sending and all are gone. A
          sender is gone when it finishes, drops its last handle to the queue, or dies. By default
          only `Queue.close` ends the stream.
        - `temporary` makes the queue and its messages end with the last handle to it. By default
          the queue lasts until `remove_queue`.
        - `restart_timeout` keeps the stream open for that many seconds if the declared senders are
          all gone and one of them did not call `finish_sending`, so that a restarted sender can
          take its place. The default is 0.
        - `max_attempts` is how many times `Queue.take` may hand out a message, from 1 to 65,535.
          The default is 3.

        The first process to name a queue fixes its options. Other processes give the same values or
        leave them out, or else this raises `InvalidArgumentError`.
        """
    def find_queue(self, name: _Name) -> Queue | None:
        """Opens the queue of that name, or returns None if there is none."""
    def remove_queue(self, name: _Name) -> bool:
        """Frees a queue's name for another queue, and returns whether the name was in use.

        The queue itself ends with the last handle to it.
        """
    def topic(
        self,
        name: _Name,
        *,
        policy: Literal["wait", "latest"] | None = None,
        capacity: int | None = None,
        senders: int | None = None,
        temporary: bool | None = None,
        restart_timeout: float | None = None,
    ) -> Topic:
        """Opens the topic of that name, or creates it.

        - `policy` is "wait", the default, or "latest". With "wait", each subscriber gets every
          object, and the slowest subscriber holds the senders back. With "latest", the topic keeps
          only its newest object, and no send waits for a subscriber.
        - `capacity` is how many objects a subscriber of a "wait" topic may leave unread. The
          default is 64.
        - `senders`, `temporary` and `restart_timeout` are as for `queue`.

        The first process to name a topic fixes its options. Other processes give the same values or
        leave them out, or else this raises `InvalidArgumentError`.
        """
    def find_topic(self, name: _Name) -> Topic | None:
        """Opens the topic of that name, or returns None if there is none."""
    def remove_topic(self, name: _Name) -> bool:
        """Frees a topic's name for another topic, and returns whether the name was in use.

        The topic itself ends with the last handle to it.
        """
    def cache(
        self,
        name: _Name,
        capacity: int | None = None,
        *,
        policy: Literal["lru", "keep"] | None = None,
        temporary: bool | None = None,
    ) -> Cache:
        """Opens the `Cache` of that name, or creates it.

        - `capacity` is the most bytes that the values, their keys and their records may take. The
          default is half of the domain's capacity. A cache with the default also stops growing
          when memory is short: it leaves free a quarter of the memory, or eight times its own size
          if that is less.
        - `policy` says what a full cache does with a new value. With "lru", the default, it evicts
          values that have not been used for long. With "keep", it keeps what it has, which is the
          right choice for shuffled epochs over a dataset that does not fit.
        - `temporary` makes the cache end with its last handle. By default it lasts until it is
          removed or the domain ends.

        The first process to name a cache fixes its options. Other processes give the same values or
        leave them out, or else this raises `InvalidArgumentError`.
        """
    def find_cache(self, name: _Name) -> Cache | None:
        """Opens the cache of that name, or returns None if there is none."""
    def remove_cache(self, name: _Name) -> bool:
        """Frees a cache's name for another cache, and returns whether the name was in use.

        The cache itself and its values end with the last handle to it.
        """
    def catalog(self) -> Catalog:
        """Returns the domain's `Catalog`."""
    def scope(self, name: _Name) -> Scope:
        """Opens the `Scope` of that name, or creates it."""
    def ticket(self, array: object, scope: Scope | None = None) -> bytes:
        """Returns a few bytes that hold a shared array until some process passes them to `redeem`.

        The bytes can travel through any transport. An unredeemed ticket is revoked when no process
        has its `scope`. Without a scope, it lasts as long as the domain. Raises
        `InvalidArgumentError` if the array is not in this domain.
        """
    def reserve(self, bytes: int) -> None:
        """Backs that many free bytes with memory now, so that the next arrays need no new pages.

        Arrays of any size and from any process use that memory. It stays with the domain, however
        long it is idle, until `trim` or a shortage of memory. It counts in `Stats.committed_bytes`,
        and is not held. Reserving again adds only what is not free already.

        Raises `OutOfMemoryError` if the capacity has no such room in one piece, or if /dev/shm, the
        cgroup or the machine is short of it.
        """
    def trim(self) -> int:
        """Gives unheld memory back to the machine now, and returns how many bytes that was.

        This also ends every reservation. Without this call, memory that is not reserved goes back
        after 4 idle seconds, or after up to 10 minutes once the domain has needed it again after a
        pause. The call first unpins the idle memory that this process has pinned.
        """
    def stats(self) -> Stats:
        """Returns a `Stats` of what each member, channel, cache and scope holds."""
    def check_no_leaks(self, timeout: float = 1.0) -> None:
        """Collects garbage, and then waits until nothing holds a storage. This is meant for tests.

        Raises `LeakError`, which names the holders, if a storage is still held after `timeout`
        seconds. A catalog entry or a checkpoint counts as a holder, and so do a cached value and
        the object that a "latest" topic keeps.
        """
    def _ticket(self, array: object, scope: Scope | None) -> bytes: ...
    def _may_have_queue(self, name: str) -> bool:
        """Returns false if the domain certainly has no queue of that name. It takes no lock."""
    def _is_default(self) -> bool: ...
    def _adopt_as_default(self) -> None:
        """Makes this the default domain, unless the process already has one."""
    def _empty_batch(self, samples: Any) -> Any:
        """Returns a tensor to stack plain host tensors of one dtype into, or else None."""

    def _stack_small(self, samples: Any) -> Any:
        """Returns the stack of small, plain and contiguous host tensors, or else None."""

    def _collate_small(
        self, collate: object, rules: object, known_rules: object, samples: Any
    ) -> Any:
        """Returns `collate(samples)`, but stacks flat dicts and tuples of such tensors itself."""

    def _copy_bytes(self, address: int, size: int) -> pytorch.Tensor:
        """Copies this process's bytes at `address` into the domain."""

@final
class _Allocating:
    """Makes the hooked allocators use a domain, in the thread that has entered it."""

    def __init__(self, domain: Domain, for_worker: bool) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...

@final
class _BlockOwner:
    """The base of a large numpy array that has arrived as a value. It offers a buffer."""

    def __len__(self) -> int: ...

@final
class _BatchSender:
    """Sends snapshots, and hands over the private blocks that the sender no longer has."""

    def __init__(self, queue: Queue) -> None: ...
    def put(self, obj: object) -> bool:
        """Returns whether the message waits for `flush`. The caller drops `obj` before that."""

    def flush(self) -> None: ...
    @property
    def has_missed(self) -> bool:
        """Whether the last message had a large array that was not made in a domain."""

    @property
    def has_claims(self) -> bool:
        """Whether the last message had an array that lay in a private block."""

def _stack_streaming(samples: Any, out: object) -> bool:
    """Stacks the samples into `out`, or returns False if torch would do so as fast."""

def _hook_torch_allocator() -> bool: ...
def _hook_numpy_allocator() -> bool: ...
def _hook_torch_cuda_allocator() -> bool: ...
def _capture_guard() -> object:
    """Returns an object that keeps this library from breaking a CUDA graph capture."""

def _give_back_device_memory() -> None:
    """Does `Domain.collect` in every domain, but leaves host memory pinned."""

def _has_pending_sends() -> bool: ...
def _reclaim_keep_alives() -> None:
    """Gives the memory that receivers have dropped back to its allocator."""

def _stand_in_for_leased(empty: object, tensor: object, /) -> bool:
    """Makes `empty` good for the `record_stream` of `tensor`, if that has been shared in place."""

def _stop_destroying_keep_alives() -> None: ...
def _keep_freed_pages() -> None: ...
def _private_block_bytes() -> int: ...
def _is_born_shared(address: int) -> bool:
    """Returns whether an address is in a private block that a send would not have to copy."""

def _share_block(address: int) -> None:
    """Shares the memory at an address, if torch allocated it under `Domain.allocating`."""
@final
class _CallBySubscript:
    def __getitem__(self, call: object, /) -> Any: ...

_call: _CallBySubscript
"""`_call[function, argument, ...]` calls the function, and no signal handler runs after it."""

class _RawMessage:
    """A message that is passed on without being decoded."""

    @staticmethod
    def get(source: Queue | Subscription, timeout: float, /) -> _RawMessage | None:
        """Returns the next message, or None at the end of the stream. Raises `queue.Empty`."""
    @staticmethod
    def wait(
        catalog: Catalog, name: str, newer_than: int, timeout: float, /
    ) -> tuple[int, _RawMessage] | None:
        """Returns a catalog entry's version and message, or None after `timeout`."""
    @staticmethod
    def assemble(description: bytes, segments: list[Tensor], domain: Domain, /) -> _RawMessage: ...
    def wait_for_gpu(self, timeout: float, /) -> bool:
        """Returns whether the senders' work on the GPU tensors was done within `timeout`."""
    def split(self, domain: Domain, /) -> tuple[bytes, list[Tensor]]:
        """Returns a description, with the payload in it, and the bytes that the tensors reach."""
    @property
    def flags(self) -> int: ...
    def put(self, sink: Queue | Topic, timeout: float, /) -> None: ...
    def publish(self, catalog: Catalog, name: str, /) -> None: ...

@final
class _RelayGpu:
    """GPU work on the calling thread's own non-blocking streams. A copy is done when it returns."""

    @staticmethod
    def empty(domain: Domain, size: int, device: int, /) -> Tensor: ...
    @staticmethod
    def download(domain: Domain, segment: Tensor, /) -> Tensor: ...
    @staticmethod
    def upload(domain: Domain, segments: list[Tensor], device: int, /) -> list[Tensor]: ...
    @staticmethod
    def address(segment: Tensor, /) -> int: ...
    @staticmethod
    def stream(device: int, /) -> int: ...
    @staticmethod
    def uuid(device: int, /) -> str: ...

def from_dlpack(array: object) -> Tensor:
    """Returns a `Tensor` over any library's array whose elements are already in shared memory.

    This never copies. It raises `InvalidArgumentError`, which is a `ValueError`, for private
    memory. `from_dlpack(array).jax()` brings a received array into JAX.
    """

def redeem(ticket: bytes, timeout: float | None = 10.0) -> Tensor: ...
@final
class _PickleSink:
    def configure(
        self, fetch_array: object, special_types: tuple[type, ...], reduce_special: object, /
    ) -> None: ...
    def name(self, array: object, key: str, /) -> None: ...
    def write(self, data: object, /) -> None: ...
    def reduce(self, obj: object, /) -> Any: ...

@final
class _LoaderRecord:
    """The counters of one data loader. A new record lies in this process's own memory."""

    def __init__(self, id: str, dataset: str, /) -> None: ...
    def publish(self, domain: Domain, /) -> _LoaderRecord:
        """Returns a record in `domain` that continues this one, and writes back when it ends."""
    @staticmethod
    def find(domain: Domain, id: str, /) -> _LoaderRecord | None: ...
    def read(self) -> dict[str, Any]: ...
    def set_workers(self, count: int, /) -> None: ...
    def count_copies(self) -> None:
        """Adds all the bytes that this process copies from now on to this record."""

@final
class _TrainerTimer:
    def __init__(self, record: _LoaderRecord, /) -> None: ...
    def begin_epoch(self) -> None: ...
    def begin_wait(self) -> None: ...
    def end_wait(self, has_batch: bool, /) -> None: ...
    def rest(self) -> None:
        """Counts no time until the next wait."""

@final
class _TimedIndices:
    """Stands for a batch's indices in torch's loop, and times each step."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...

@final
class _Watch:
    """Says whether one kind of call on a channel would end without waiting."""

    @staticmethod
    def to_receive(source: Queue | Subscription, /) -> _Watch: ...
    @staticmethod
    def to_send(sink: Queue | Topic, /) -> _Watch: ...
    @staticmethod
    def for_subscribers(topic: Topic, count: int, /) -> _Watch: ...
    @staticmethod
    def for_entry(catalog: Catalog, name: _Name, newer_than: int, /) -> _Watch: ...
    @staticmethod
    def select_ready(watches: Iterable[_Watch], /) -> list[int]:
        """Returns the keys of the watches that are ready."""
    def is_ready(self) -> bool: ...
    @property
    def key(self) -> int:
        """Two watches that exist at once have the same key only if they have the same condition."""
    @property
    def domain_key(self) -> int: ...

@final
class _Bell:
    """A socket that becomes readable when a watch that it was armed for may be ready."""

    CHECK_SECONDS: float
    def __init__(self, watch: _Watch, /) -> None: ...
    def fileno(self) -> int: ...
    def arm(self, watch: _Watch, /) -> bool:
        """Returns true if the watch is ready. Otherwise the channel's next change rings."""
    def arm_all(self, watches: Iterable[_Watch], /) -> list[int]: ...
    def drain(self) -> bool:
        """Discards the rings so far, or returns false if the descriptor is closed."""
    def close(self) -> None: ...

@final
class _Outgoing:
    """An object that is encoded, and not sent yet."""

    @staticmethod
    def encode(
        obj: object, domain: Domain, limit: int | None, timeout: float, /
    ) -> _Outgoing | None:
        """Returns None if more than `limit` bytes would have to be copied on the host."""
    def send(self, sink: Queue | Topic, /) -> None:
        """Raises `queue.Full` if there is no room now."""
    def has_gpu_tensor(self) -> bool: ...

@final
class _FetchTimer:
    """Times one worker or, if `worker_id` is None, a loader that has none."""

    def __init__(self, record: _LoaderRecord, worker_id: int | None) -> None: ...
    def begin_epoch(self, *, is_stream: bool, is_batched: bool, times_indices: bool) -> None: ...
    def fetch(self, function: object, fetcher: object, possibly_batched_index: object) -> Any: ...
    def collate(self, function: object, samples: object) -> Any: ...
    def call_timed(self, function: object, indices: object, /) -> Any:
        """Returns `function(indices)`, and times each step of its loop as one sample."""
    def rest(self) -> None:
        """Ends the time of a worker's collation, which includes sending the batch."""

def _count_copied_bytes(count: int, /) -> None: ...
def _register_callbacks(**objects: object) -> None: ...
def _docstring(name: str, /) -> str:
    """Returns the docstring that this file has for a name such as "Queue.get"."""

def _park_this_thread_at_exit() -> None:
    """Makes this thread sleep, instead of unwinding, if the interpreter exits while it runs."""

def _send_again() -> None:
    """Puts the messages that this process received and gave back at the end of their queues."""

def _ndarray_from_bytes(array: object, dtype: object, /) -> Any: ...
def _plan_storage_copy(
    views: list[tuple[int, int, tuple[int, ...], tuple[int, ...]]], /
) -> tuple[int, int, int, bool]: ...
def _memory_order(strides: tuple[int, ...], /) -> list[int]: ...
def _read_only(tensor: Tensor) -> Tensor: ...
def _default_domain() -> Domain: ...
def _has_default_domain() -> bool: ...
def _install_guard_handler() -> None:
    """Puts the guard's handler of SIGSEGV in front of any that has been installed since."""

def _keep_standard_error() -> None:
    """Makes the guard's report also go to the file that is standard error now."""

def _watch_sigint() -> None:
    """Starts noting who sends each SIGINT, until the next call of `signal.signal`."""

def _take_foreign_sigint() -> bool:
    """Returns whether another process or the terminal has sent a SIGINT since the last call."""

def _device_count() -> int: ...
def _ndarray_under(storage_address: int) -> Any:
    """Returns the array from which `torch.from_numpy` made a live storage, or else None."""

def _find_bytes(address: int, size: int) -> Tensor | None:
    """Returns a tensor of those bytes, or None unless they are all in one shared storage."""

def _find_canonical_storage(address: int, size: int, /) -> Any:
    """Returns the oldest live torch storage that has exactly those shared bytes, or else None."""

def _canonical_storage(storage: _Storage, address: int, size: int, /) -> _Storage:
    """Returns what `_find_canonical_storage` finds, or else makes `storage` the one it finds."""

def _is_lent(address: int) -> bool:
    """Returns whether an address is in a shared storage that some array of this process views."""

def _pin(array: object, device: int) -> Any:
    """Returns a DLPack capsule of a shared host array, page-locked by way of `device`."""
