# SPDX-License-Identifier: Apache-2.0
"""Finds where the program's own modules change a worker's environment before an import.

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
from collections.abc import Iterable, Iterator

from tensorlease.torch._loader import preloads

_TESTS_PROCESS = re.compile(r"__(?:mp_)?main__|current_process|parent_process")
_USES_ENVIRONMENT = re.compile(r"\b(?:environ|putenv|unsetenv)\b")


@dataclasses.dataclass(frozen=True)
class Change:
    """A statement at the top level of a module that writes to the environment."""

    module: str
    line: int
    follows_torch: bool
    variable: str | None
    """This is None for a statement that this process may not have run."""
    value: str | None
    """This is None for a value that is no constant."""

    def is_in_effect(self) -> bool:
        """Returns whether this process's environment is what the statement would make it."""
        current = None if self.variable is None else os.getenv(self.variable)
        return current is not None and self.value in (None, current)

    def describe(self) -> str:
        return f"line {self.line} of {self.module} changes the environment before an import"


def find_changes(modules: Iterable[str]) -> list[Change]:
    return [change for name in modules for change in _changes(name, preloads.file_of(name))]


@functools.cache
def _changes(module: str, file: str) -> list[Change]:
    source = preloads.source_of(file)
    if not _USES_ENVIRONMENT.search(source.decode(errors="replace")):
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return []
    changes: list[Change] = []
    count, follows_torch = 0, False
    for statement in statements:
        for line, variable, value in _writes(statement):
            changes.append(Change(module, line, follows_torch, variable, value))
        if packages := _imported_packages(statement) - sys.stdlib_module_names:
            count, follows_torch = len(changes), follows_torch or "torch" in packages
    # Whoever imports another module may import a library next.
    return changes[:count] if module == "__main__" else changes


def _imported_packages(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Import(aliases):
            return {alias.name.partition(".")[0] for alias in aliases}
        case ast.ImportFrom(module):
            return {(module or "").partition(".")[0]}
    return set()


def _writes(statement: ast.stmt) -> Iterator[tuple[int, str | None, str | None]]:
    match statement:
        case ast.Assign([ast.Subscript(table, ast.Constant(str(name)))], value):
            if _USES_ENVIRONMENT.search(ast.unparse(table)):
                constant = str(value.value) if isinstance(value, ast.Constant) else None
                yield statement.lineno, name, constant
        case ast.Expr(ast.Call(ast.Attribute(table, "setdefault"), [ast.Constant(str(name)), _])):
            if _USES_ENVIRONMENT.search(ast.unparse(table)):
                yield statement.lineno, name, None
        case ast.If(test, body, orelse) if _TESTS_PROCESS.search(text := ast.unparse(test)):
            for each in orelse if text == "__name__ == '__main__'" else body + orelse:
                if _USES_ENVIRONMENT.search(ast.unparse(each)):
                    yield each.lineno, None, None
