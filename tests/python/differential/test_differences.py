# SPDX-License-Identifier: Apache-2.0
"""The manual's differences from stock torch are the test's, and each of them really occurs."""

import re
import sys
from pathlib import Path

import pytest
import torch

from differential.comparison import result_of, run_in_both
from differential.differences import DIFFERENCES

PAGE = Path(__file__).parents[3] / "docs/reference/differences.md"


def test_the_manual_and_the_test_list_the_same_differences():
    first_cells = re.findall(r"(?m)^\| (.*?) \|", PAGE.read_text())
    cases = [cell for cell in first_cells if cell not in ("case", "---")]
    assert cases == [difference.case for difference in DIFFERENCES]


@pytest.mark.parametrize("difference", DIFFERENCES, ids=lambda difference: difference.case)
def test_a_listed_difference_occurs(stock, interpreters, difference):
    if difference.needs_movable_storages and not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this torch cannot move a storage that has several views")
    results = map(result_of, run_in_both(difference.program, stock, interpreters["both"]))
    has_ended = difference.ends_with_python and sys.version_info >= difference.ends_with_python
    assert [*results] == [difference.ours if has_ended else difference.stock, difference.ours]
    assert difference.stock != difference.ours
