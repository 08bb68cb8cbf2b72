# SPDX-License-Identifier: Apache-2.0
"""Every public class and call has a docstring of its own at run time, so that `help()` works."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import tensorlease

MODULES = ["", ".torch", ".multiprocessing", ".multiprocessing", ".distributed"]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("tensorlease")


def own_text(value):
    """Returns a docstring that is not inherited, without the lines that Python or nanobind adds."""
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if hasattr(value, "__nb_signature__"):
        return "".join(text or "" for _, text, _ in value.__nb_signature__)
    if isinstance(value, property) and hasattr(value.fget, "__nb_signature__"):
        return own_text(value.fget) and value.__doc__
    text = value.__doc__ or ""
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def undocumented_members(cls):
    if dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(cls)]
    else:
        fields = getattr(cls, "_fields", ())
    yield from (name for name in fields if f"`{name}`" not in cls.__doc__)
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        if name.startswith("_") or not is_ours(owner):
            continue
        member = vars(owner)[name]
        is_call = callable(member) or isinstance(member, property | classmethod)
        if is_call and not own_text(member):
            yield name


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_name_and_member_has_a_docstring(suffix):
    module = importlib.import_module(f"tensorlease{suffix}")
    missing = [] if module.__doc__ else ["the module"]
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and is_ours(value):
            missing += [] if own_text(value) else [name]
            if inspect.isclass(value):
                missing += [f"{name}.{member}" for member in undocumented_members(value)]
    assert not missing


def test_the_native_module_has_the_docstrings_of_its_stub():
    stub = ast.parse(Path(tensorlease.__file__).with_name("_native.pyi").read_text())
    classes = [node for node in stub.body if isinstance(node, ast.ClassDef)]
    for node in (node for node in classes if not node.name.startswith("_")):
        cls = getattr(tensorlease, node.name)
        assert cls.__doc__ == ast.get_docstring(node)
        for member in node.body:
            is_function = isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
            if is_function and (text := ast.get_docstring(member)):
                assert text in getattr(cls, member.name).__doc__


def test_a_method_that_python_adds_has_its_own_name_and_signature():
    assert tensorlease.Topic.put.__qualname__ == "Topic.put"
    assert list(inspect.signature(tensorlease.Topic.put).parameters)[1:] == [
        "obj",
        "block",
        "timeout",
    ]
