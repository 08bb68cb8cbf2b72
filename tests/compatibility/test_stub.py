# SPDX-License-Identifier: Apache-2.0
"""`_native.pyi` has the names and the signatures of the running module, and no others.

mypy's stubtest cannot do this, because `inspect.signature` does not read nanobind's functions.
"""

import ast
import inspect
import sys
from inspect import Parameter, Signature
from pathlib import Path

import signatures

from tensorlease import _native

# Python or nanobind gives these to a class, or they only change what `object` already does.
IMPLICIT = {
    f"__{name}__"
    for name in (
        *("builtins", "cached", "dict", "doc", "eq", "file", "hash", "loader", "module", "name"),
        *("new", "package", "reduce", "repr", "spec", "weakref"),
    )
}


def normal(signature, is_method):
    """The text of a signature, without the names that a caller cannot use."""
    parameters = (signatures.without_self(signature) if is_method else signature).parameters
    unnamed = Parameter.POSITIONAL_ONLY, *signatures.VARIADIC
    return str(
        Signature(
            each.replace(name=f"_{index}") if each.kind in unnamed else each
            for index, each in enumerate(parameters.values())
        )
    )


def declared(statements, prefix=""):
    """Yields the stub's names, each with its kind or with one of its signatures."""
    for node in statements:
        match node:
            case ast.If():
                holds = eval(ast.unparse(node.test), {"sys": sys})
                yield from declared(node.body if holds else node.orelse, prefix)
            case ast.ClassDef():
                yield prefix + node.name, "class"
                yield from declared(node.body, f"{prefix}{node.name}.")
            case ast.AnnAssign() if ast.unparse(node.annotation) != "TypeAlias":
                yield prefix + node.target.id, "value"
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                decorators = {ast.unparse(each).split(".")[-1] for each in node.decorator_list}
                if decorators & {"property", "setter"}:
                    yield prefix + node.name, "setter" if "setter" in decorators else "property"
                    continue
                is_method = bool(prefix) and "staticmethod" not in decorators
                signature = normal(signatures.from_arguments(node.args), is_method)
                yield prefix + node.name, ("method" if is_method else "function") + signature


def defined(owner, prefix=""):
    """Yields the running module's names, as `declared` does."""
    for name, value in vars(owner).items():
        if name == "__init__" and inspect.ismethoddescriptor(value) and not is_native(value):
            continue  # nanobind's own constructor only raises.
        if inspect.isclass(value):
            yield prefix + name, "class"
            yield from defined(value, f"{prefix}{name}.")
        elif isinstance(value, property):
            yield prefix + name, "property"
            if value.fset is not None:
                yield prefix + name, "setter"
        elif is_native(value) or inspect.isroutine(value):
            is_static = isinstance(value, staticmethod) or type(value).__name__ == "nb_func"
            is_method = bool(prefix) and not is_static
            if name in IMPLICIT:
                continue
            for signature in signatures.overloads_of(value):
                kind = "method" if is_method else "function"
                yield prefix + name, kind + normal(signature, is_method)
        else:
            yield prefix + name, "value"


def is_native(value):
    return hasattr(value, "__nb_signature__")


def by_name(entries):
    found = {}
    for name, description in entries:
        if name.rpartition(".")[2] not in IMPLICIT:
            found.setdefault(name, set()).add(description)
    return found


def agree(in_stub, in_module):
    """A stub's overloads may leave out parameters, as long as one of them has them all."""
    if not in_module <= in_stub:
        return False
    whole = [signatures.parse(each[each.index("(") :]) for each in in_module if "(" in each]
    return all(
        "(" in each
        and any(signatures.accepts(one, signatures.parse(each[each.index("(") :])) for one in whole)
        for each in in_stub - in_module
    )


def test_the_stub_matches_the_module():
    source = Path(_native.__file__).with_name("_native.pyi").read_text()
    stub, module = by_name(declared(ast.parse(source).body)), by_name(defined(_native))
    problems = [
        f"{name}: the stub has {stub.get(name)}, and the module has {module.get(name)}"
        for name in sorted(stub.keys() | module.keys())
        if not agree(stub.get(name, set()), module.get(name, set()))
    ]
    assert not problems, "\n".join(problems)
