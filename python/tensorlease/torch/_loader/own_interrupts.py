# SPDX-License-Identifier: Apache-2.0
"""Tells a SIGINT that a worker sends to itself from Ctrl-C.

Some datasets put a time limit on a sample by interrupting themselves. Python does not say who sent
a signal, so the functions with which a process signals itself leave a note.
"""

import os
import signal
from collections.abc import Callable
from typing import Any

from tensorlease._torch import patches

_is_pending = False


def _noting(is_own_interrupt: Callable[..., bool]) -> Callable[[Any], Callable[..., None]]:
    def decorate(send: Callable[..., None]) -> Callable[..., None]:
        def note_and_send(*args: Any) -> None:
            global _is_pending
            if is_own_interrupt(*args):
                _is_pending = True
            send(*args)

        return note_and_send

    return decorate


def watch() -> None:
    """Starts to note this process's own interrupts."""
    patches.INTERRUPT_MAIN.wrap(_noting(lambda *args: args in ((), (signal.SIGINT,))))
    patches.RAISE_SIGNAL.wrap(_noting(lambda *args: args == (signal.SIGINT,)))
    patches.OS_KILL.wrap(_noting(lambda *args: args == (os.getpid(), signal.SIGINT)))


def take() -> bool:
    """Returns whether this process has interrupted itself since the last call."""
    global _is_pending
    was_pending, _is_pending = _is_pending, False
    return was_pending
