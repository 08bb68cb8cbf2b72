# SPDX-License-Identifier: Apache-2.0
"""Keeps the report of `TENSORLEASE_GUARD` in the workers of torch's data loaders.

Each worker installs a handler of SIGSEGV that passes nothing on, and may then write to a guarded
tensor that its dataset already has.
"""

import functools
import os
import sys
from collections.abc import Callable

from tensorlease import _native
from tensorlease._torch import patches


def _then_installing_guard(set_handlers: Callable[[], None]) -> Callable[[], None]:
    def set_all_handlers() -> None:
        set_handlers()
        _native._install_guard_handler()

    return set_all_handlers


def _patch_if_imported() -> None:
    patch = patches.WORKER_SIGNAL_HANDLERS
    if hasattr(sys.modules.get(patch.owner.replace(":", ".")), patch.name):
        patch.wrap(_then_installing_guard)


@functools.cache
def _patch_in_children() -> None:
    """The program may import torch after it has received the tensor."""
    os.register_at_fork(after_in_child=_patch_if_imported)


def keep_in_workers() -> None:
    """The native module calls this for each message that a guarded channel delivers."""
    _patch_in_children()
    _patch_if_imported()
