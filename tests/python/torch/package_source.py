# SPDX-License-Identifier: Apache-2.0
"""Reads the package's source, for the tests that keep private names and patches in one place."""

import ast
from pathlib import Path

import tensorlease

# In a build tree, the files of the package are links to those of the checkout.
PACKAGE = Path(tensorlease.__file__).resolve().parent
NATIVE = Path(__file__).parents[3] / "python" / "src"


def modules(*excluded):
    """Returns the syntax tree of each module by its path in the package."""
    paths = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py*"))}
    return {
        name: ast.parse(path.read_text())
        for name, path in paths.items()
        if path.suffix in (".py", ".pyi") and name not in excluded
    }


def imports(tree):
    """Yields each name that a module imports, with the dotted path that the name stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def is_foreign(path):
    return path.partition(".")[0] != "tensorlease"


def root_of(node):
    """Returns the name with which an expression such as `a.b[c].d` starts, or else None."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
