# SPDX-License-Identifier: Apache-2.0
"""Gives the tests interpreters, which they share because each takes seconds to start."""

import pytest

from differential.comparison import Interpreter


@pytest.fixture(scope="package")
def stock():
    with Interpreter("stock") as interpreter:
        yield interpreter


@pytest.fixture(scope="package")
def interpreters():
    """Has an interpreter for each setup of the drop-ins. Each starts when it is first used."""
    with (
        Interpreter("loader") as loader,
        Interpreter("multiprocessing") as multiprocessing,
        Interpreter("both") as both,
    ):
        yield {each.setup: each for each in (loader, multiprocessing, both)}
