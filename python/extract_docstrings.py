# SPDX-License-Identifier: Apache-2.0
"""Usage: extract_docstrings.py STUB OUTPUT

Writes the docstrings of a stub as the rows of the C++ table in src/bindings/module.cpp.
"""

import ast
import sys
from pathlib import Path


def rows(parent, prefix=""):
    for node in parent.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            if text := ast.get_docstring(node):
                yield f'{{"{prefix}{node.name}", R"doc({text})doc"}},\n'
            yield from rows(node, f"{node.name}.")


stub, output = map(Path, sys.argv[1:])
output.write_text("".join(rows(ast.parse(stub.read_bytes()))), encoding="utf-8")
