# SPDX-License-Identifier: Apache-2.0
"""The channels' calls for asyncio.

Importing this module adds the methods to the native classes, and does not import asyncio.
_native.pyi has their docstrings.
"""

import functools
import math
import time
from collections.abc import Awaitable
from queue import Full
from types import ModuleType
from typing import Any, cast

from tensorlease._errors import ClosedError, DeadlineError
from tensorlease._native import (
    Catalog,
    Domain,
    Queue,
    Subscription,
    Topic,
    _Outgoing,
    _take,
    _Watch,
)
from tensorlease._timeouts import deadline_after
from tensorlease._transfers import _method_of

# Copying this many bytes holds a loop up for about a millisecond.
_MOST_BYTES_COPIED_IN_LOOP = 8 << 20


@functools.cache
def _load_dispatcher() -> ModuleType:
    from tensorlease._waiting import dispatcher

    return dispatcher


def _when_ready(watch: _Watch, deadline: float, *call: Any) -> Awaitable[Any]:
    """Awaiting the result makes `call`, a function and its arguments, once it need not wait."""
    return _load_dispatcher().call_when_ready(watch, deadline, call)  # type: ignore[no-any-return]


async def _encode(obj: object, domain: Domain, deadline: float) -> _Outgoing:
    """Encodes in the loop's thread, unless a large copy or a stopped member would hold it up."""
    try:
        if outgoing := _Outgoing.encode(obj, domain, _MOST_BYTES_COPIED_IN_LOOP, 0):
            return outgoing
    except Full:
        if time.monotonic() >= deadline:
            raise

    def encode_whole() -> _Outgoing:
        return cast("_Outgoing", _Outgoing.encode(obj, domain, None, deadline - time.monotonic()))

    import asyncio

    outgoing = await asyncio.to_thread(encode_whole)
    if not outgoing.has_gpu_tensor():
        return outgoing
    # Only the loop's thread knows the stream whose work a GPU tensor must follow.
    del outgoing
    return encode_whole()


for _sink in Queue, Topic:

    @_method_of(_sink)
    async def put_async(self: Any, obj: object, timeout: float | None = None) -> None:
        deadline = deadline_after(timeout)
        outgoing, watch = await _encode(obj, self.domain, deadline), _Watch.to_send(self)
        if not watch.is_ready():
            self.begin_sending()  # A `put` that waits counts as a declared sender too.
        await _when_ready(watch, deadline, outgoing.send, self)


for _source in Queue, Subscription:

    @_method_of(_source)
    async def get_async(self: Any, timeout: float | None = None) -> Any:
        watch = _Watch.to_receive(self)
        return await _when_ready(watch, deadline_after(timeout), self._get, False, None)

    @_method_of(_source, "__aiter__")
    def _iterate(self: Any) -> Any:
        return self

    @_method_of(_source, "__anext__")
    async def _next(self: Any) -> Any:
        try:
            return await _when_ready(_Watch.to_receive(self), math.inf, self._get, False, None)
        except ClosedError as error:
            if not _load_dispatcher().is_from_the_call(error):
                raise
        raise StopAsyncIteration


@_method_of(Queue)
async def take_async(self: Queue, timeout: float | None = None) -> Any:
    return await _when_ready(_Watch.to_receive(self), deadline_after(timeout), _take, self, 0)


@_method_of(Topic)
async def wait_for_subscribers_async(self: Topic, count: int, timeout: float | None = None) -> Any:
    watch, deadline = _Watch.for_subscribers(self, count), deadline_after(timeout)
    while True:
        await _when_ready(watch, deadline, bool)
        if self.wait_for_subscribers(count, 0):
            return True
        # A subscriber may have left again, while the end of the stream lasts.
        if watch.is_ready() or time.monotonic() >= deadline:
            return self.wait_for_subscribers(count, 0)


@_method_of(Catalog)
async def wait_async(
    self: Catalog, name: Any, newer_than: int = 0, timeout: float | None = None
) -> Any:
    deadline = deadline_after(timeout)
    while True:
        try:
            watch = _Watch.for_entry(self, name, newer_than)
            break
        except DeadlineError as error:
            if not error._is_from_member or time.monotonic() >= deadline:
                raise
        await _load_dispatcher().back_off(deadline)
    try:
        return await _when_ready(watch, deadline, self.wait, name, newer_than, 0)
    except DeadlineError:
        if time.monotonic() < deadline:
            raise
    raise DeadlineError(
        f"catalog entry {name!r} got no version above {newer_than} within {timeout} s"
    )
