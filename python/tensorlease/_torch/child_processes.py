# SPDX-License-Identifier: Apache-2.0
"""Repeats `install` or `uninstall` in the children that spawn and forkserver start.

Each process object has a dict of settings, which it copies from the current process and which is
pickled for the child. An entry of that dict makes the call as it is unpickled, which is after the
child has imported the main module. A child that has not imported torch makes the call when it does,
so that it pays nothing otherwise, and can still set torch's environment variables.
"""

import contextlib
import importlib.util
import pkgutil
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tensorlease._torch import patches

# The path of the function that children are to call, and whether they import its module to do so.
_call: tuple[str, bool] | None = None


class _Entry:
    """The entry in the settings. Its pickle has the call that is current when the child starts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (_Entry, ()) if _call is None else (_receive, _call)


def has_call() -> bool:
    return _call is not None


def pass_on(path: str, *, imports_it: bool) -> None:
    """Makes the children that start from now on call the function at `path`, and no earlier one.

    Without `imports_it`, a child calls the function only if it has imported the function's module.
    """
    global _call
    _call = path, imports_it
    patches.set_import_hook(_watcher, is_wanted=False)
    patches.add_process_setting("tensorlease", _Entry())


def _receive(path: str, imports_it: bool) -> _Entry:
    pass_on(path, imports_it=imports_it)
    if path.partition(":")[0] in sys.modules or (imports_it and "torch" in sys.modules):
        pkgutil.resolve_name(path)()
    elif imports_it:
        patches.set_import_hook(_watcher, is_wanted=True)
    return _Entry()


class _ImportWatcher:
    """An import hook that makes the call once torch has been imported.

    If a module of this package imports torch, the call waits until that module is complete too.
    """

    def __init__(self) -> None:
        self._thread = threading.local()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_watched = name == "torch" or name.startswith("tensorlease.")
        if not is_watched or getattr(self._thread, "is_finding", False):
            return None
        self._thread.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._thread.is_finding = False
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader)  # type: ignore[assignment]
        return spec

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        depth = getattr(self._thread, "depth", 0)
        self._thread.depth = depth + 1
        try:
            yield
        finally:
            self._thread.depth = depth
        if depth == 0 and _call and self in sys.meta_path and "torch" in sys.modules:
            patches.set_import_hook(self, is_wanted=False)
            pkgutil.resolve_name(_call[0])()


class _WatchedLoader:
    """Forwards to a module's real loader, which the module then keeps."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        with _watcher.importing():
            self._loader.exec_module(module)


_watcher = _ImportWatcher()
