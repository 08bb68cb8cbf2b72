# SPDX-License-Identifier: Apache-2.0
"""The standard library's contexts, changed to make this package's queues, pipes and pools."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context
from typing import Any

from tensorlease.multiprocessing import _joinable, _pipe, _pool, _queues


class Context(context.BaseContext):
    """A context whose queues, pipes and pools are those of `tensorlease.multiprocessing`."""

    def Queue(self, maxsize: int = 0) -> Any:  # noqa: N802
        """Returns a new `tensorlease.multiprocessing.Queue`."""
        return _queues.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> Any:  # noqa: N802
        """Returns a new `tensorlease.multiprocessing.JoinableQueue`."""
        return _joinable.JoinableQueue(maxsize)

    def SimpleQueue(self) -> Any:  # noqa: N802
        """Returns a new `tensorlease.multiprocessing.SimpleQueue`."""
        return _queues.SimpleQueue()

    def Pipe(self, duplex: bool = True) -> Any:  # noqa: N802
        """Returns the two ends of a new `tensorlease.multiprocessing.Pipe`."""
        return _pipe.Pipe(duplex)

    def Pool(  # noqa: N802
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> _pool.Pool:
        """Returns a new `tensorlease.multiprocessing.Pool` with this context's start method."""
        return _pool.Pool(processes, initializer, initargs, maxtasksperchild, self)

    def get_context(self, method: str | None = None) -> Any:
        """Returns the context of the start method `method`, or this context for None."""
        return self if method is None else get_context(method)


class ForkContext(Context, context.ForkContext):
    """The context that starts processes by forking."""


class SpawnContext(Context, context.SpawnContext):
    """The context that starts each process as a new interpreter."""


class ForkServerContext(Context, context.ForkServerContext):
    """The context that starts processes through a fork server."""


# The pickles of release 0.1.0 have these names.
_ForkContext, _SpawnContext, _ForkServerContext = ForkContext, SpawnContext, ForkServerContext

# Each of our contexts is filed under the class of the context that it extends.
_contexts: dict[type, Context] = {
    context.ForkContext: ForkContext(),
    context.SpawnContext: SpawnContext(),
    context.ForkServerContext: ForkServerContext(),
}


def _extend(other: context.BaseContext, method: str) -> Context:
    """Extends a context that another library has registered, as joblib does in its workers."""
    members = {"__reduce__": lambda _: (get_context, (method,))}
    extended: Context = object.__new__(type(type(other).__name__, (Context, type(other)), members))
    vars(extended).update(vars(other))
    return extended


def get_context(method: str | None = None) -> Any:
    """Returns a context whose queues, pipes and pools are those of this module.

    Args:
        method: "fork", "spawn", "forkserver", or a method that another library has registered.
            None selects the method that `set_start_method` chose, or else Python's default.

    Raises:
        ValueError: There is no such start method.
    """
    other = multiprocessing.get_context(method)
    if isinstance(other, Context):
        return other
    if type(other) not in _contexts:
        _contexts.setdefault(type(other), _extend(other, method or other.get_start_method()))
    return _contexts[type(other)]
