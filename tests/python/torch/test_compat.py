# SPDX-License-Identifier: Apache-2.0
"""Checks `_torch/compat.py`, which declares the private names of torch and CPython that we use.

Run this file first on a new version of torch or Python.
"""

import ast
import functools
import importlib
import inspect
import re

import package_source as source
import pytest
import torch
from support import run_script

from tensorlease import Message
from tensorlease._torch import compat, fit, tensors

NEWEST = "2.16"
DECLARED = {name for names in compat.MEMBERS.values() for name in names.split()}
DECLARED |= set(compat.PILLOW_MEMBERS.split())
# These names start with an underscore but are documented, or they belong to numpy.
ALLOWED = {"_exit", "_thread", "_typeshed", "_asdict", "_fields", "_replace", "_ARRAY_API"}


def is_private(name):
    return bool(re.fullmatch(r"_\w+(?<!__)", name)) and name not in ALLOWED


def attributes(tree):
    """Yields the object and the name of each attribute access, also by `getattr` and the like."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value, name):
                yield value, name
            case ast.Call(ast.Name(function), [value, ast.Constant(str(name)), *_]):
                if function.endswith("attr"):
                    yield value, name


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def undeclared_names(tree, own_names):
    foreign = {name: path for name, path in source.imports(tree) if source.is_foreign(path)}
    for _, path in source.imports(tree):
        if source.is_foreign(path) and any(map(is_private, path.split("."))):
            yield path
    for value, name in attributes(tree):
        may_be_own = name in own_names and source.root_of(value) not in foreign
        if is_private(name) and name not in DECLARED and not may_be_own:
            yield name


def test_the_declared_names_fit():
    assert fit.misfits(lambda path: True) == []


@pytest.mark.parametrize("name", sorted(compat.OPTIONAL))
def test_the_newest_torch_has_an_optional_name(name):
    if torch.__version__ < NEWEST or (name.startswith("cuda") and torch.version.cuda is None):
        pytest.skip("this torch may lack it")
    if name in compat.ALIASES:
        compat.require(compat.ALIASES[name])
    else:
        paths = [path for path, names in compat.MEMBERS.items() if name in names.split()]
        assert paths and all(fit.has_member(compat.require(path), name) for path in paths)


@pytest.mark.parametrize(
    ("function", "declared", "fits"),
    [
        (lambda a, b=1: 0, "a b", True),
        (lambda a, b=1: 0, "a", False),
        (lambda a, b=1: 0, "a ...", True),
        (lambda a, b: 0, "a ...", False),
        (lambda a, *, b: 0, "a ...", False),
        (lambda a: 0, "a b ...", False),
        (lambda b, a: 0, "a b", False),
        (lambda b, a: 0, "a|b _", True),
        (lambda *args, **kwargs: 0, "a", True),
        (functools.wraps(lambda b: 0)(lambda *args: 0), "a", False),
        (functools.wraps(lambda a: 0)(lambda a, b: 0), "a", False),
        (None, "a", False),
    ],
)
def test_parameters_are_compared(function, declared, fits):
    assert fit.has_parameters(function, declared) == fits


def test_a_missing_member_is_found():
    assert fit.has_member(torch.nn.Module, "_buffers")
    assert not fit.has_member(torch.nn.Module, "_gone")

    class Reader:
        def read(self):
            return self._gone

    assert not fit.has_member(Reader, "_gone")

    # A method with more than 256 names refers to the later ones by two instructions.
    many = {}
    exec(f"def fill(self): {'; '.join(f'self._{n} = self._read{n}' for n in range(200))}", many)
    filler = type("Filler", (), {"fill": many["fill"]})
    assert all(fit.has_member(filler, f"_{n}") for n in range(200))
    assert not any(fit.has_member(filler, f"_read{n}") for n in range(200))


def test_a_missing_name_is_reported_with_the_version(monkeypatch):
    monkeypatch.setitem(compat.ALIASES, "gone", "torch._C:_gone")
    version = re.escape(f"torch {torch.__version__}")
    with pytest.raises(ImportError, match=rf"torch\._C\._gone, which {version} does not have"):
        compat.gone  # noqa: B018
    with pytest.raises(ImportError, match=r"threading\._gone, which Python 3\."):
        compat.require("threading:_gone")


def test_the_standard_librarys_names_need_no_torch():
    run_script("""
        import sys
        from tensorlease._torch import compat, patches
        for path in {*compat.ALIASES.values(), *compat.MEMBERS}:
            if not path.startswith("torch"):
                compat.require(path)
        assert "torch" not in sys.modules and "numpy" not in sys.modules
    """)


def test_no_module_uses_an_undeclared_private_name():
    trees = source.modules("_torch/compat.py")
    own_names = {name for tree in trees.values() for name in defined_names(tree)}
    found = {path: sorted(undeclared_names(tree, own_names)) for path, tree in trees.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    [
        "from torch._C import Generator",
        "from torch.utils.data import _utils",
        "import sys; sys._own()",
        "tensor._base",
        "getattr(tensor, '_base', None)",
    ],
)
def test_an_undeclared_name_is_found(text):
    assert list(undeclared_names(ast.parse(text), {"_own"}))


def test_subclasses_declare_the_private_members_that_they_share_with_a_foreign_base():
    undeclared = set()
    for path, tree in source.modules("_native.pyi").items():
        name = path.removesuffix(".py").removesuffix("__init__").strip("/").replace("/", ".")
        module = importlib.import_module(f"tensorlease.{name}".strip("."))
        for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            used = {name for value, name in attributes(node) if ast.unparse(value) == "self"}
            names = filter(is_private, (used | set(defined_names(node))) - DECLARED)
            bases = inspect.getmro(getattr(module, node.name))
            bases = [base for base in bases if source.is_foreign(base.__module__)]
            undeclared |= {
                f"{node.name}.{name}"
                for name in names
                if any(fit.has_member(base, name) for base in bases)
            }
    assert undeclared == set()


def test_the_native_module_reads_no_undeclared_private_name():
    files = source.NATIVE.rglob("*.?pp")
    names = {name for file in files for name in re.findall(r'attr\(.*?"(\w+)"', file.read_text())}
    own_names = {name for tree in source.modules().values() for name in defined_names(tree)}
    assert set(filter(is_private, names)) - DECLARED - own_names == set()


def test_every_declared_name_is_used():
    text = "\n".join(map(ast.unparse, source.modules("_torch/compat.py").values()))
    assert (DECLARED | set(compat.ALIASES)) - set(re.findall(r"\w+", text)) == set()


@pytest.mark.filterwarnings("ignore")
def test_the_dtypes_that_dlpack_cannot_carry_are_known():
    """If this fails, correct `_NOT_IN_DLPACK` in `_torch/tensors.py`."""

    def survives(tensor):
        try:
            return torch.from_dlpack(tensor).dtype == tensor.dtype
        except (BufferError, RuntimeError):
            return False

    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    samples = [torch.empty(2, dtype=dtype) for dtype in dtypes]
    assert [each.dtype for each in samples if tensors.is_plain(each) == each.is_quantized] == []
    lost = {each.dtype for each in samples if not (each.is_quantized or survives(each))}
    assert lost == tensors.OPAQUE_DTYPES


@pytest.mark.filterwarnings("ignore")
def test_which_tensors_are_plain(queue):
    ones, conjugate = torch.ones(2, 2), torch.ones(2, dtype=torch.cfloat).conj()
    assert all(map(tensors.is_plain, (ones, ones.t(), ones[:0], ones[0, 0])))
    for tensor in torch.nn.Parameter(ones, False), ones.clone().requires_grad_():
        assert tensors.is_plain(tensor, allow_autograd=True) and not tensors.is_plain(tensor)
    others = [
        *(ones.to_sparse(), ones.to_sparse_csr(), ones.to("meta"), conjugate, conjugate.imag),
        *(torch.nested.nested_tensor([ones]), torch._efficientzerotensor(2), ones.numpy()),
        ones.as_subclass(type("Subclass", (torch.Tensor,), {})),
    ]
    assert not any(tensors.is_plain(each, allow_autograd=True, allow_cuda=True) for each in others)

    # A `Message` has no pickle, so it takes only what the native module reads by itself.
    queue.put(Message({"plain": ones}))
    queue.get_nowait()
    for tensor in filter(torch.is_tensor, [*others, ones.clone().requires_grad_()]):
        with pytest.raises(TypeError, match="plain arrays"):
            queue.put(Message({"other": tensor}))
