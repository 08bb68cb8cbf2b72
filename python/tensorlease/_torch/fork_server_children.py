# SPDX-License-Identifier: Apache-2.0
"""Passes the default domain on to the children that forkserver starts, as a fork does.

Forkserver is the default from Python 3.14, so it starts the children of programs that were written
for fork. As in `child_processes`, an entry of the process's settings acts as it is unpickled.
"""

import contextlib
import types
from multiprocessing import context, util
from typing import Any

from tensorlease import _native
from tensorlease._errors import DomainError
from tensorlease._torch import patches


class _Entry:
    """It unpickles as None, and makes a child import this package only to join a domain."""

    def __reduce__(self) -> tuple[Any, ...]:
        method = getattr(context.get_spawning_popen(), "method", None)
        if method != "forkserver" or not _native._has_default_domain():
            return types.NoneType, ()
        # A forked child admits newcomers only after it has opened the domain.
        return _join, (_native.Domain().name,)


def _join(name: str) -> None:
    # The fork server has a default domain of its own if a preloaded module has opened one.
    if not _native._has_default_domain():
        with contextlib.suppress(DomainError):  # The domain has ended with the parent.
            _native.Domain.join(name)._adopt_as_default()


def _add(entry: _Entry) -> None:
    patches.add_process_setting("tensorlease_default_domain", entry)


def pass_default_domain_on() -> None:
    """Makes each child of forkserver join the default domain that its parent has at the start."""
    _add(_entry)
    # A child may import this package before it has its own settings.
    util.register_after_fork(_entry, _add)


_entry = _Entry()
