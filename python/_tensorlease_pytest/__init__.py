# SPDX-License-Identifier: Apache-2.0
"""The pytest plugin, which has the fixture `tensorlease_domain`. PYTEST_DONT_REWRITE

Pytest loads this module in every project of the environment. So it lies outside the package, and
imports the package only for a test that uses the fixture, or under `TENSORLEASE_GUARD`.
"""

import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tensorlease import Domain

_returned: "weakref.WeakSet[pytest.Item]" = weakref.WeakSet()


def pytest_configure() -> None:
    """The guard ends the process, and what pytest has captured by then is never shown."""
    if os.environ.get("TENSORLEASE_GUARD") == "1":
        from tensorlease import _native

        _native._keep_standard_error()


def pytest_runtest_makereport(item: "pytest.Item", call: "pytest.CallInfo[None]") -> None:
    """Notes the tests that have run, and have neither failed nor been skipped."""
    if call.when == "call" and call.excinfo is None:
        _returned.add(item)
    else:
        _returned.discard(item)


@pytest.fixture
def tensorlease_domain(request: "pytest.FixtureRequest") -> "Iterator[Domain]":
    """A new `tensorlease.Domain`, in which the test must leave no memory held."""
    import tensorlease

    name = f"pytest-{os.getpid()}-{os.urandom(6).hex()}"
    failures = request.session.testsfailed
    arguments = request.node.funcargs
    earlier = {*arguments, "request"}
    # The test may close the object that it gets, so the check has another.
    with tensorlease.Domain(name) as checked, tensorlease.Domain(name) as given:
        yield given
        # Pytest keeps the traceback of a failure or a skip, and so the tensors of its frames.
        if request.session.testsfailed != failures or request.node not in _returned:
            return
        # It also keeps the values of the later fixtures, although those have ended by now.
        arguments.update(dict.fromkeys(arguments.keys() - earlier))
        try:
            checked.check_no_leaks()
        except tensorlease.LeakError as error:
            raise pytest.fail.Exception(f"LeakError: {error}", pytrace=False) from None
