# SPDX-License-Identifier: Apache-2.0
"""Decides, as each drop-in is imported, whether it takes effect or gives way to stock."""

import functools
import importlib.util
import inspect
import os
import platform
import sys
import traceback
import warnings

from tensorlease import _fallbacks
from tensorlease._errors import InvalidArgumentError
from tensorlease._torch import fit, patches

LOADER = "tensorlease.torch.DataLoader"
MULTIPROCESSING = "tensorlease.multiprocessing"

# The paths in `compat` that a drop-in does not need start with one of these prefixes.
_OTHER_FEATURES = (
    *("torch.nn", "torch.distributed", "torch._C._distributed", "torchdata"),
    *("torch.storage:", "torch._utils:_rebuild", "torch._utils:_validate"),
)
_NOT_NEEDED = {
    LOADER: (*_OTHER_FEATURES, "multiprocessing.pool", "multiprocessing.queues", "concurrent"),
    MULTIPROCESSING: (*_OTHER_FEATURES, "torch.utils.data"),
}
# This variable has the last warning's text, so that a program's other processes do not repeat it.
_WARNED = "_TENSORLEASE_WARNED"

active: set[str] = set()
"""The drop-ins that have been imported and have taken effect."""


@functools.cache
def import_torch() -> bool:
    """Imports torch's `multiprocessing`. Returns False if torch cannot be imported."""
    try:
        # Any folder named torch on the path can be imported, and would then pass for torch.
        if "torch" not in sys.modules:
            spec = importlib.util.find_spec("torch")
            if spec is None or spec.origin is None:
                return False
        importlib.import_module("torch.multiprocessing")
    except ImportError:
        return False
    return True


@functools.cache
def _is_disabled() -> bool:
    value = os.environ.get("TENSORLEASE_DISABLE", "")
    if value not in ("", "0", "1"):
        raise InvalidArgumentError(f"TENSORLEASE_DISABLE is {value!r}, but must be 0 or 1")
    return value == "1"


@functools.cache
def _misfits(drop_in: str) -> list[str]:
    unneeded = _NOT_NEEDED[drop_in] + (() if import_torch() else ("torch",))
    return fit.misfits(lambda path: not path.startswith(unneeded))


def _describe(misfits: list[str]) -> str:
    versions = f"Python {platform.python_version()}"
    if import_torch():
        versions = f"torch {sys.modules['torch'].__version__} on {versions}"
    return f"{versions} does not fit this version of tensorlease: {'; '.join(misfits)}"


@functools.cache
def describe_torchdata_misfits() -> str | None:
    """Says why the imported torchdata does not fit, or returns None if it does."""
    if not (misfits := fit.misfits(lambda path: path.startswith("torchdata"))):
        return None
    version = getattr(sys.modules["torchdata"], "__version__", "of an unknown version")
    return f"torchdata {version} does not fit this version of tensorlease: {'; '.join(misfits)}"


def _level_of_importer() -> int:
    """Returns the stack level of the program's import statement, as `warnings` counts levels."""
    frames = traceback.walk_stack(inspect.currentframe())
    names = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    counted = (name for name in names if not name.startswith("importlib._bootstrap"))
    return next((n for n, name in enumerate(counted) if not name.startswith("tensorlease.")), 1)


def _warn_once() -> None:
    """One warning covers both drop-ins, whichever of them is imported first."""
    unfit = [drop_in for drop_in in _NOT_NEEDED if _misfits(drop_in)]
    misfits = list(dict.fromkeys(misfit for drop_in in unfit for misfit in _misfits(drop_in)))
    text = f"falling back on stock for {' and '.join(unfit)}, because {_describe(misfits)}"
    if os.environ.get(_WARNED) != text:
        patches.set_environment_variable(_WARNED, text)
        warnings.warn(text, RuntimeWarning, stacklevel=_level_of_importer())


def activate(drop_in: str) -> bool:
    """Returns whether the drop-in is to take effect. If not, this records the reason."""
    if _is_disabled():
        for each in _NOT_NEEDED:
            _fallbacks.leave_to_torch(each, "TENSORLEASE_DISABLE is 1")
    elif misfits := _misfits(drop_in):
        _fallbacks.leave_to_torch(drop_in, _describe(misfits))
        _warn_once()
    else:
        active.add(drop_in)
    return drop_in in active
