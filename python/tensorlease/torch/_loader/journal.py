# SPDX-License-Identifier: Apache-2.0
"""Lets a call that a signal handler interrupted run again from its start.

Torch's iterator keeps its books in several steps, and a handler may raise between any two. So the
iterator saves its books before each `next`, and the journal records the call's effects on anything
else: the indices drawn, the tasks sent and the results received. After an interruption the books
are put back, and the call takes the same steps, with the journal in place of those effects.
"""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

_T = TypeVar("_T")


class Journal:
    def __init__(self) -> None:
        self.results: list[Any] | None = None
        """None outside a `next`, when nothing is recorded."""
        self.position = 0

    def once(self, effect: Callable[[Any], _T], argument: object) -> _T:
        """Calls `effect`, unless an interrupted attempt already has.

        `effect` is a Python function that either raises and changes nothing, or returns.
        """
        results = self.results
        if results is None:
            return effect(argument)
        if self.position == len(results):
            results.append(effect(argument))
        self.position += 1
        result: _T = results[self.position - 1]
        return result


def _take(iterator: Any) -> Any:
    # Python runs handlers after the builtin `next`, but not after a step of a `for` loop.
    for item in iterator:
        return item
    raise StopIteration


class Journaled(Generic[_T]):
    """An endless iterator that is written in C, whose steps are recorded."""

    def __init__(self, journal: Journal, iterator: object) -> None:
        self._journal, self._iterator = journal, iterator

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        item: _T = self._journal.once(_take, self._iterator)
        return item
