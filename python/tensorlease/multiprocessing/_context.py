# SPDX-License-Identifier: Apache-2.0
"""The standard contexts, with our queues, pipes and pools."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context
from typing import Any

from tensorlease.multiprocessing import _joinable, _pipe, _pool, _queues


class Context(context.BaseContext):
    def Queue(self, maxsize: int = 0) -> Any:  # noqa: N802
        return _queues.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> Any:  # noqa: N802
        return _joinable.JoinableQueue(maxsize)

    def SimpleQueue(self) -> Any:  # noqa: N802
        return _queues.SimpleQueue()

    def Pipe(self, duplex: bool = True) -> Any:  # noqa: N802
        return _pipe.Pipe(duplex)

    def Pool(  # noqa: N802
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> _pool.Pool:
        return _pool.Pool(processes, initializer, initargs, maxtasksperchild, self)

    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)


class _ForkContext(Context, context.ForkContext):
    pass


class _SpawnContext(Context, context.SpawnContext):
    pass


class _ForkServerContext(Context, context.ForkServerContext):
    pass


_contexts = {"fork": _ForkContext(), "spawn": _SpawnContext(), "forkserver": _ForkServerContext()}


def get_context(method: str | None = None) -> Any:
    """The context of a start method, by default the one that `set_start_method` chose."""
    return _contexts[multiprocessing.get_context(method).get_start_method()]
