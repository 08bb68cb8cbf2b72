# SPDX-License-Identifier: Apache-2.0
"""The classes that the package exports when it gives way to stock. They make stock objects.

Stock's `Queue` and the like are functions, but a program may use ours as classes: in `isinstance`,
as a base, with a subscript or with the argument `ctx`.
"""

import multiprocessing
import types
from multiprocessing import pool, queues
from typing import Any

Pool = pool.Pool


class _StandIn(type):
    """A class of this module stands in for its base. A program's subclass is an ordinary class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__call__(*args, **kwargs)
        if cls.__module__ == __name__:
            made.__class__ = cls.__bases__[0]
        return made

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(
            cls.__bases__[0] if cls.__module__ == __name__ else cls, subclass
        )

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __getitem__(cls, item: Any) -> types.GenericAlias:
        return types.GenericAlias(cls, item)


class Queue(queues.Queue, metaclass=_StandIn):  # type: ignore[type-arg]
    """Makes a `multiprocessing.Queue`."""

    def __init__(self, maxsize: int = 0, *, ctx: Any = None) -> None:
        super().__init__(maxsize, ctx=ctx or multiprocessing.get_context())


class JoinableQueue(queues.JoinableQueue, metaclass=_StandIn):  # type: ignore[type-arg]
    """Makes a `multiprocessing.JoinableQueue`."""

    def __init__(self, maxsize: int = 0, *, ctx: Any = None) -> None:
        super().__init__(maxsize, ctx=ctx or multiprocessing.get_context())


class SimpleQueue(queues.SimpleQueue, metaclass=_StandIn):  # type: ignore[type-arg]
    """Makes a `multiprocessing.SimpleQueue`."""

    def __init__(self, *, ctx: Any = None) -> None:
        super().__init__(ctx=ctx or multiprocessing.get_context())
