# SPDX-License-Identifier: Apache-2.0
"""Lists the public surface of the running package, and checks the package against such a list.

Each line of a list is `NAME KIND [DETAIL]`. No line names a private module.
"""

import dataclasses
import importlib
import inspect
import uuid
from pkgutil import iter_modules, resolve_name

import signatures

import tensorlease

# The special methods that programs use. Those for pickling and printing are left out.
SPECIAL_METHODS = {
    f"__{name}__"
    for name in (
        *("bool", "call", "contains", "copy", "deepcopy", "dlpack", "dlpack_device", "enter", "eq"),
        *("exit", "getitem", "hash", "iter", "len", "next", "reversed", "setitem"),
    )
}


# Programs get these from a function. Their constructors take private types.
PRIVATE_CONSTRUCTORS = {"tensorlease.distributed.Relay"}


# Instances that show the fields which a constructor sets. A name that ends in `()` stands for a
# class that has no public name, and that programs get from that call.
INSTANCES = {
    "tensorlease.Message": lambda: tensorlease.Message(),
    "tensorlease.ServedLoader": lambda: tensorlease.ServedLoader(
        tensorlease.Domain(f"compatibility-{uuid.uuid4().hex}"), "batches"
    ),
    "tensorlease.torch.DataLoader": lambda: resolve_name("tensorlease.torch:DataLoader")([]),
    "tensorlease.multiprocessing.get_context()": lambda: resolve_name(
        "tensorlease.multiprocessing:get_context"
    )("fork"),
    "tensorlease.multiprocessing.Pipe()": lambda: resolve_name(
        "tensorlease.multiprocessing:Pipe"
    )()[0],
}


def _is_ours(value):
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return (module or "").partition(".")[0] == "tensorlease"


def _public_modules():
    found = iter_modules(tensorlease.__path__)
    names = [f"tensorlease.{module.name}" for module in found if not module.name.startswith("_")]
    return [tensorlease, *map(importlib.import_module, sorted(names))]


def _constructors(cls):
    """The signatures of `cls(...)`. There are none if a foreign base class decides them."""
    for base in filter(_is_ours, cls.__mro__):
        for name in "__init__", "__new__":
            function = getattr(base, name) if name in vars(base) else None
            if inspect.isfunction(function) or hasattr(function, "__nb_signature__"):
                return [signatures.without_self(each) for each in signatures.overloads_of(function)]
    return []


def _fields(name, cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if name not in INSTANCES:
        return getattr(cls, "_fields", [])
    # The fields of a foreign base class change with that library's version, so they are left out.
    constructors = [vars(base).get("__init__") for base in filter(_is_ours, cls.__mro__)]
    mentioned = {word for each in filter(None, constructors) for word in each.__code__.co_names}
    return sorted(field for field in mentioned & set(vars(INSTANCES[name]())) if field[0] != "_")


def _describe_member(cls, name):
    """Returns the kind of a class's member, and its signatures as a caller sees them."""
    raw, value = inspect.getattr_static(cls, name), getattr(cls, name)
    if isinstance(raw, property):
        return "property" if raw.fset is None else "writable-property", []
    if not callable(value):
        return "attribute", []
    overloads = signatures.overloads_of(value)
    if isinstance(raw, staticmethod | classmethod) or type(raw).__name__ == "nb_func":
        return "static-method", overloads
    return "method", [signatures.without_self(each) for each in overloads]


def _describe_class(name, cls, public_names):
    yield f"{name} class"
    for base in cls.__mro__[1:-1]:
        if base in public_names:
            yield f"{name} base {public_names[base]}"
        elif not _is_ours(base) and "._" not in f".{base.__module__}.{base.__name__}":
            yield f"{name} base {base.__module__}.{base.__name__}"
    if not name.endswith("()") and name not in PRIVATE_CONSTRUCTORS:
        yield from (f"{name} constructor {each}" for each in _constructors(cls))
    fields = _fields(name, cls)
    yield from (f"{name}.{field} field" for field in fields)
    members = {member for base in filter(_is_ours, cls.__mro__) for member in vars(base)}
    for member in sorted(members - set(fields)):
        if member in SPECIAL_METHODS and getattr(cls, member) is not None:
            yield f"{name}.{member} special-method"
        # Python passes the arguments of the other special methods by position.
        if member[0] != "_" or member == "__dlpack__":
            kind, overloads = _describe_member(cls, member)
            yield from (f"{name}.{member} {kind} {each}".strip() for each in overloads or [""])


def extract():
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in _public_modules()
        for name in sorted(module.__all__)
    }
    classes = {name: type(make()) for name, make in INSTANCES.items() if name.endswith("()")}
    public_names = {
        value: name
        for name, value in exported.items()
        if inspect.isclass(value) and _is_ours(value)
    }
    for name, value in (exported | classes).items():
        if inspect.isclass(value) and _is_ours(value):
            yield from _describe_class(name, value, public_names)
        elif callable(value) and _is_ours(value):
            yield from (f"{name} function {each}" for each in signatures.overloads_of(value))
        else:
            # The signature of what is taken from torch or Python changes with their versions.
            yield f"{name} {'callable' if callable(value) else 'value'}"


def _find(name):
    if name.endswith("()"):
        return type(INSTANCES[name]())
    module_name, _, last = name.rpartition(".")
    module = importlib.import_module(module_name)
    value = getattr(module, last)
    assert last in module.__all__, "it is missing from __all__"
    return value


def _check_signature(overloads, pinned):
    old = signatures.parse(pinned)
    today = " or ".join(map(str, overloads)) or "missing"
    assert any(signatures.accepts(new, old) for new in overloads), f"the signature is {today}"


def _check(name, kind, detail=""):
    owner, _, member = name.rpartition(".")
    match kind:
        case "value":
            _find(name)
        case "callable":
            assert callable(_find(name)), "it cannot be called"
        case "class":
            assert inspect.isclass(_find(name)), "it is not a class"
        case "base":
            assert issubclass(_find(name), resolve_name(detail)), (
                "it does not derive from that class"
            )
        case "function":
            _check_signature(signatures.overloads_of(_find(name)), detail)
        case "constructor":
            _check_signature(_constructors(_find(name)), detail)
        case "field" if owner in INSTANCES:
            getattr(INSTANCES[owner](), member)
        case "field":
            cls = _find(owner)
            assert member in _fields(owner, cls) or hasattr(cls, member), "it is missing"
        case "special-method":
            found = getattr(_find(owner), member)
            assert found not in (None, vars(object).get(member)), "it is missing"
        case _:
            today, overloads = _describe_member(_find(owner), member)
            assert today in (kind, f"writable-{kind}"), f"its kind is {today}"
            if detail:
                _check_signature(overloads, detail)


def problem_with(line):
    """Says why the running package breaks a line of a list. Returns None if it does not."""
    try:
        _check(*line.split(" ", 2))
    except (AssertionError, AttributeError, ImportError) as error:
        return f"{line}: {error}"
    return None
