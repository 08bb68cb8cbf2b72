# SPDX-License-Identifier: Apache-2.0
"""Tests the table through which the native module calls the package."""

import re
from pathlib import Path

import pytest

from tensorlease import _callbacks, _native

SOURCES = Path(__file__).parents[3] / "python" / "src"


def test_missing_and_unknown_callbacks_are_refused():
    with pytest.raises(ImportError, match="missing or unknown") as raised:
        _native._register_callbacks(no_such_callback=None, queue_full=None)
    assert "'no_such_callback'" in str(raised.value)
    assert "'queue_empty'" in str(raised.value)
    assert "'queue_full'" not in str(raised.value)


@pytest.mark.parametrize("loader", ["load_numpy", "load_torch"])
def test_each_loader_returns_the_callbacks_of_the_table(loader):
    declared = re.findall(rf'"(\w+)",\s+&{loader}}}', (SOURCES / "callbacks.hpp").read_text())
    assert set(getattr(_callbacks, f"_{loader}")()) == set(declared)


def test_no_native_source_names_a_module_of_the_package():
    sources = [*SOURCES.rglob("*.[ch]pp")]
    assert sources
    assert not [path for path in sources if re.search(r'"tensorlease\.[_a-z]', path.read_text())]
