# SPDX-License-Identifier: Apache-2.0
"""Tests the table through which the native module calls the package."""

import re
from pathlib import Path

import pytest
from support import run_script

from tensorlease import _callbacks, _native

SOURCES = Path(__file__).parents[3] / "python" / "src"


def test_missing_and_unknown_callbacks_are_refused():
    with pytest.raises(ImportError, match="missing or unknown") as raised:
        _native._register_callbacks(no_such_callback=None, queue_full=None)
    assert "'no_such_callback'" in str(raised.value)
    assert "'queue_empty'" in str(raised.value)
    assert "'queue_full'" not in str(raised.value)


@pytest.mark.parametrize("loader", ["load_numpy", "load_numpy_scalars", "load_torch"])
def test_each_loader_returns_the_callbacks_of_the_table(loader):
    declared = re.findall(rf'"(\w+)",\s+&{loader}}}', (SOURCES / "callbacks.hpp").read_text())
    assert set(getattr(_callbacks, f"_{loader}")()) == set(declared)


def test_no_native_source_names_a_module_of_the_package():
    sources = [*SOURCES.rglob("*.[ch]pp")]
    assert sources
    assert not [path for path in sources if re.search(r'"tensorlease\.[_a-z]', path.read_text())]


@pytest.mark.parametrize("value", ["torch.ones(2)", "torch.ones(2).untyped_storage()"])
def test_the_support_for_torch_is_imported_where_no_signal_handler_runs(value):
    run_script(f"""
        import sys, threading, torch, tensorlease
        threads = {{}}

        class Finder:
            def find_spec(name, path, target=None):
                threads[name] = threading.get_ident()

        sys.meta_path.insert(0, Finder)
        tensorlease.Domain().queue("queue").put({value})
        for name in "tensors", "cuda", "reducers":
            assert threads["tensorlease._torch." + name] != threading.get_ident(), name
    """)
