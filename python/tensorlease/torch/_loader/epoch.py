# SPDX-License-Identifier: Apache-2.0
"""The iterator whose end tells a loader with persistent workers that a loop has been left."""

from typing import Any, Self, SupportsIndex


class Epoch:
    """The iterator that a loader with persistent workers returns in place of its `WorkerIterator`.

    The loader keeps the `WorkerIterator` alive, so only this object's finalizer reveals a `break`.
    In all else, this object passes for the `WorkerIterator`.
    """

    _iterator: Any
    _number = 0

    def __init__(self, iterator: object) -> None:
        vars(self)["_iterator"] = iterator

    def join(self, number: int) -> None:
        """Makes this object stand for the epoch of that number."""
        vars(self)["_number"] = number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._iterator)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # A signal handler could run after the builtin `next`, and the batch would be lost.
        return self._iterator.__next__()

    def __len__(self) -> int:
        return len(self._iterator)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._iterator.__reduce_ex__(protocol)

    def _reset(self, loader: object, first_iter: bool = False) -> None:
        self._iterator._reset(loader, first_iter)
        self._iterator.current_epoch()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_iterator"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._iterator, name, value)

    def __del__(self) -> None:
        if self._number:
            self._iterator.end_epoch(self._number)
