# SPDX-License-Identifier: Apache-2.0
"""Signatures without annotations, read from Python functions, nanobind functions or text."""

import ast
import inspect
import re
from inspect import Parameter, Signature

POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
NAMED = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


class Source(str):
    """A default value's source text, which a signature prints without quotes."""

    __repr__ = str.__str__


def from_arguments(arguments: ast.arguments) -> Signature:
    def make(argument, kind, default=None):
        value = Parameter.empty if default is None else Source(ast.unparse(default))
        return Parameter(argument.arg, kind, default=value)

    positional = [(argument, Parameter.POSITIONAL_ONLY) for argument in arguments.posonlyargs]
    positional += [(argument, Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [make(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    if arguments.vararg:
        parameters.append(make(arguments.vararg, Parameter.VAR_POSITIONAL))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(make(argument, Parameter.KEYWORD_ONLY, default))
    if arguments.kwarg:
        parameters.append(make(arguments.kwarg, Parameter.VAR_KEYWORD))
    return Signature(parameters)


def parse(text: str) -> Signature:
    """Reads text such as `(self, name, *, timeout=None)`."""
    return from_arguments(ast.parse(f"def function{text}: ...").body[0].args)


def _default_source(value) -> Source:
    """A default that is not a literal becomes `...`, since its repr may hold an address."""
    try:
        return Source(ast.unparse(ast.parse(repr(value), mode="eval")))
    except SyntaxError:
        return Source("...")


def _from_nanobind(text: str, defaults) -> Signature:
    # nanobind's annotations are not always valid Python, and it writes default number N as `\N`.
    text = text[text.index("(") : text.rindex(") ->") + 1]
    while "[" in text:
        text = re.sub(r"\[[^][]*\]", "", text)
    text = re.sub(r":[^,=)]*", "", text)
    return parse(re.sub(r"\\=?(\d+)", lambda at: _default_source(defaults[int(at[1])]), text))


def overloads_of(function) -> list[Signature]:
    """A Python function has one signature. A nanobind function has one for each overload."""
    if hasattr(function, "__nb_signature__"):
        return [_from_nanobind(text, defaults) for text, _, defaults in function.__nb_signature__]
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        default = default if default is Parameter.empty else _default_source(default)
        parameters.append(Parameter(parameter.name, parameter.kind, default=default))
    return [Signature(parameters)]


def without_self(signature: Signature) -> Signature:
    parameters = list(signature.parameters.values())
    return Signature(parameters[1:] if parameters[0].kind in POSITIONAL else parameters)


def accepts(new: Signature, old: Signature) -> bool:
    """Whether every call that fits `old` fits `new`, and gets the same defaults."""
    positional = [each for each in new.parameters.values() if each.kind in POSITIONAL]
    kinds = {each.kind for each in new.parameters.values()}
    matched = set()
    for index, before in enumerate(old.parameters.values()):
        if before.kind in VARIADIC:
            # A new positional parameter would take the first of the old `*args`.
            is_shifted = before.kind is Parameter.VAR_POSITIONAL and len(positional) != index
            if before.kind not in kinds or is_shifted:
                return False
            continue
        if before.kind in POSITIONAL:
            after = positional[index] if index < len(positional) else None
        else:
            after = new.parameters.get(before.name)
        if after is None or before.default not in (Parameter.empty, after.default):
            return False
        if before.kind in NAMED and (after.name != before.name or after.kind not in NAMED):
            return False
        matched.add(after.name)
    added = [each for each in new.parameters.values() if each.name not in matched]
    return all(each.kind in VARIADIC or each.default is not Parameter.empty for each in added)
