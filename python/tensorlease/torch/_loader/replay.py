# SPDX-License-Identifier: Apache-2.0
"""Lets a `next` that a signal handler interrupted run again from its start.

Torch's iterator updates its state in several steps, and a handler may raise between any two of
them. So our iterator saves that state before each `next`, and a recorder keeps the results of the
call's other effects: the indices drawn, the tasks sent and the batches received. After an
interruption the state is restored, and the call repeats its steps with the recorded results.
"""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, TypeVar

_T = TypeVar("_T")


class EffectRecorder:
    """Records the results of the side effects of one `next`, in order."""

    def __init__(self) -> None:
        self.results: list[Any] | None = None
        """The results so far. It is None outside a `next`, when nothing is recorded."""
        self.position = 0

    def once(self, effect: Callable[[Any], _T], argument: object) -> _T:
        """Returns `effect(argument)`, or the result that an interrupted attempt recorded for it.

        `effect` must be a Python function that either returns, or raises and changes nothing.
        """
        results = self.results
        if results is None:
            return effect(argument)
        if self.position == len(results):
            results.append(effect(argument))
        self.position += 1
        result: _T = results[self.position - 1]
        return result

    def recording(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Wraps an endless iterator that is written in C, so that each step is recorded."""
        # An exception would end a generator, but does not end a `map`.
        return map(self.once, repeat(_step), repeat(iterator))


def _step(iterator: Any) -> Any:
    # Python runs signal handlers after the builtin `next`, but not after a step of a `for` loop.
    for item in iterator:
        return item
    raise StopIteration
