# SPDX-License-Identifier: Apache-2.0
"""Finds the libraries that a worker is going to import, so that the worker server can do it first.

A worker imports the main module and the modules of its arguments. This module follows the
unconditional import statements of those modules, until it reaches an installed library that it
knows.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorlease._torch.worker_server.requests import Import

TORCH: list[Import] = [("torch", ()), ("tensorlease.torch._loader.endpoint", ())]
"""Every worker imports these."""

# These libraries are slow to import, and are commonly used across a fork. Any other module may draw
# a seed or open a connection as it is imported, so each worker imports it for itself.
_LIBRARIES = """accelerate cv2 lightning matplotlib numpy pandas PIL pyarrow pytorch_lightning scipy
    skimage sklearn timm tokenizers torch torchaudio torchdata torchmetrics torchvision
    transformers""".split()  # noqa: SIM905
# An import statement that is not indented. Parsing whole files would take seconds.
_STATEMENT = re.compile(rb"^(?:from [\w. ]+ import *\([^)]*\)|(?:from|import) (?:\\\n|.)+)", re.M)
# The search for the modules of an argument goes this deep, and this far into each container.
_DEPTH, _BREADTH = 5, 32


@dataclasses.dataclass
class Preloads:
    """The imports of libraries, and the program's own modules that lead to them."""

    imports: list[Import]
    importers: list[str]


def find(arguments: object, *, imports_main: bool) -> Preloads:
    """Returns the imports that follow from a worker's main module and arguments."""
    names = ["__main__"] if imports_main else []
    names += [name for name in _modules_of(arguments) if name != "__main__"]
    # Torch's worker loop imports numpy's generator, to seed it.
    found = Preloads([*TORCH, *([("numpy.random", ())] if _is_installed("numpy") else [])], [])
    for each in map(_find_from, dict.fromkeys(names)):
        found.imports += each.imports
        found.importers += each.importers
    return Preloads([*dict.fromkeys(found.imports)], [*dict.fromkeys(found.importers)])


def own_packages() -> list[str]:
    """Returns the imported packages that are the program's own, whatever their names are."""
    # Python and torch generate some private modules outside the folders of packages.
    names = [name for name in sys.modules.copy() if "." not in name and not name.startswith("_")]
    with_files = [name for name in names if not _is_standard(name) and file_of(name)]
    return [name for name in with_files if not _is_installed(name)]


def file_of(name: str) -> str:
    """Returns the file of an imported module, or an empty string."""
    file = _attributes_of(name).get("__file__")
    return file if type(file) is str else ""


def _attributes_of(name: str) -> dict[str, Any]:
    try:
        # A lazy module would import itself if it were asked for an attribute.
        return object.__getattribute__(sys.modules[name], "__dict__")  # type: ignore[no-any-return]
    except (AttributeError, KeyError):
        return {}


def _is_installed(package: str) -> bool:
    """A package is installed if it lies where pip installs packages, or beside torch."""
    if not (file := file_of(package)):
        return False
    if not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep)):
        return True
    folder = _folder_of(file)
    return folder == _folder_of(file_of("torch")) or (folder in sys.path and _has_wheels(folder))


def _folder_of(file: str) -> str:
    """Returns the folder in which the import system has found a top-level module."""
    return file.removesuffix("/__init__.py").rpartition("/")[0]


@functools.cache
def _has_wheels(folder: str) -> bool:
    return any(Path(folder).glob("*.dist-info"))


def _modules_of(root: object) -> Iterator[str]:
    """Yields the modules of the objects near `root`, and runs no code of those objects."""
    level = [root]
    seen: set[int] = set()
    for _ in range(_DEPTH):
        level = [each for each in level if type(each) not in (str, int, float, bytes)]
        objects = {id(each): each for each in level[: _BREADTH**2] if id(each) not in seen}
        seen.update(objects)
        level = []
        for each in objects.values():
            yield str((each if type(each) is types.FunctionType else type(each)).__module__)
            level += itertools.islice(_members(each), _BREADTH)


def _members(value: object) -> Iterable[object]:
    if type(value) is list or type(value) is tuple:
        return value
    if type(value) is functools.partial:
        return value.func, *value.args
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()


@functools.cache
def _find_from(module: str) -> Preloads:
    found = Preloads([], [])
    pending: list[Import] = [(module, ())]
    seen: set[str] = set()
    while pending:
        name, members = statement = pending.pop()
        package = name.partition(".")[0]
        # A module that this process has not imported was named in a string, or by dead code.
        if name not in sys.modules or package == "tensorlease" or _is_standard(name):
            continue
        if package in _LIBRARIES and _is_installed(package):
            found.imports.append(statement)
            continue
        parents = itertools.accumulate(name.split("."), lambda left, right: f"{left}.{right}")
        for each in *parents, *(f"{name}.{member}" for member in members):
            if each not in seen and each in sys.modules:
                seen.add(each)
                if each == "__main__" or not _is_installed(package):
                    found.importers.append(each)
                pending += reversed([*_statements(each)])
    return found


def _is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def source_of(file: str) -> bytes:
    """Returns the source in a module's file, or no bytes if there is none that can be read."""
    path = Path(file)
    try:
        return b"" if path.suffix in (".so", ".pyc") or not path.is_file() else path.read_bytes()
    except OSError:
        return b""


def _statements(module: str) -> Iterator[Import]:
    package = _attributes_of(module).get("__package__")
    for text in _STATEMENT.findall(source_of(file_of(module))):
        with contextlib.suppress(SyntaxError, ValueError, ImportError):
            for node in ast.parse(text).body:
                if isinstance(node, ast.Import):
                    yield from ((alias.name, ()) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    relative = "." * node.level + (node.module or "")
                    name = importlib.util.resolve_name(relative, package)
                    yield name, tuple(alias.name for alias in node.names)
