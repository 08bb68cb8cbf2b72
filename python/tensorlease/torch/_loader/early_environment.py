# SPDX-License-Identifier: Apache-2.0
"""Finds where a worker's main module changes the environment before it imports a library.

A library may read a variable as it is imported, so the worker server must then leave the import to
the worker. Most such statements do no harm: this process has run them too, and workers inherit
the result.
"""

import ast
import dataclasses
import functools
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

_TESTS_PROCESS = re.compile(r"__name__|current_process|parent_process")
_USES_ENVIRONMENT = re.compile(r"\b(?:environ|putenv|unsetenv)\b")


@dataclasses.dataclass(frozen=True)
class Change:
    """A statement of the main module that writes to the environment."""

    line: int
    follows_torch: bool
    assignment: tuple[str, str] | None
    """The variable and its value, or None for a statement that this process may not have run."""

    def describe(self) -> str:
        return f"line {self.line} of the main module changes the environment before an import"


def find_change() -> Change | None:
    """Returns the first statement after which a worker's environment would differ from ours."""
    for change in _changes(str(getattr(sys.modules["__main__"], "__file__", ""))):
        if change.assignment is None or os.getenv(change.assignment[0]) != change.assignment[1]:
            return change
    return None


@functools.cache
def _changes(path: str) -> list[Change]:
    try:
        source = Path(path).read_bytes() if Path(path).is_file() else b""
        if not _USES_ENVIRONMENT.search(source.decode(errors="replace")):
            return []
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
    except (OSError, SyntaxError, ValueError):
        return []
    changes: list[Change] = []
    count, follows_torch = 0, False
    for statement in statements:
        changes += [Change(line, follows_torch, each) for line, each in _writes(statement)]
        if packages := _imported_packages(statement) - sys.stdlib_module_names:
            count, follows_torch = len(changes), follows_torch or "torch" in packages
    return changes[:count]


def _imported_packages(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Import(aliases):
            return {alias.name.partition(".")[0] for alias in aliases}
        case ast.ImportFrom(module):
            return {(module or "").partition(".")[0]}
    return set()


def _writes(statement: ast.stmt) -> Iterator[tuple[int, tuple[str, str] | None]]:
    match statement:
        case ast.Assign([ast.Subscript(table, ast.Constant(str(name)))], ast.Constant(str(value))):
            if _USES_ENVIRONMENT.search(ast.unparse(table)):
                yield statement.lineno, (name, value)
        case ast.If(test, body, orelse) if _TESTS_PROCESS.search(text := ast.unparse(test)):
            for each in orelse if text == "__name__ == '__main__'" else body + orelse:
                if _USES_ENVIRONMENT.search(ast.unparse(each)):
                    yield each.lineno, None
