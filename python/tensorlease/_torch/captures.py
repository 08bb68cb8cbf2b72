# SPDX-License-Identifier: Apache-2.0
"""Guards each of torch's CUDA graph captures, which dropping a shared tensor would invalidate.

Importing this module patches torch's graph class. `torch.cuda.graph`, `make_graphed_callables`
and `torch.compile` all capture through it.
"""

from collections.abc import Callable
from typing import Any

import torch

from tensorlease import _native
from tensorlease._torch import patches

# A graph keeps its guard in this attribute, so that an abandoned capture's guard ends with it.
_GUARD = "_tensorlease_guard"
_guards_of_earlier_captures: list[object] = []


def _guarding(begin: Callable[..., Any]) -> Callable[..., Any]:
    def guard_and_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        # No local variable has the guard, since a traceback would keep it.
        guards = vars(self).setdefault(_GUARD, [])
        count = len(guards)
        try:
            guards.append(_native._capture_guard())
            return begin(self, *args, **kwargs)
        except BaseException:
            del guards[count:]
            raise

    return guard_and_begin


def _unguarding(end: Callable[..., Any]) -> Callable[..., Any]:
    def end_and_unguard(self: Any, *args: Any, **kwargs: Any) -> Any:
        guards = vars(self).get(_GUARD, _guards_of_earlier_captures)
        try:
            return end(self, *args, **kwargs)
        finally:
            del guards[:]  # Unlike a call, this gives no signal handler a turn first.

    return end_and_unguard


for _patch in filter(patches.Patch.has_target, patches.CAPTURE_ENDS):
    _patch.wrap(_unguarding)
patches.CAPTURE_BEGIN.wrap(_guarding)
if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
    _guards_of_earlier_captures.append(_native._capture_guard())
