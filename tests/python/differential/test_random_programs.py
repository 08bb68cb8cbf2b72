# SPDX-License-Identifier: Apache-2.0
"""Random programs observe the same on the drop-ins as on stock torch."""

import pytest

from differential import programs
from differential.comparison import compare, result_of, run_in_both

SEEDS = {"both": range(30), "loader": range(81, 96), "multiprocessing": range(101, 111)}


@pytest.mark.parametrize(
    ("setup", "seed"), [(setup, seed) for setup, seeds in SEEDS.items() for seed in seeds]
)
def test_a_random_program_agrees_with_stock(stock, interpreters, setup, seed):
    if report := compare(programs.program(seed), stock, interpreters[setup]):
        command = f"python -m differential --setup {setup} --seed {seed}"
        pytest.fail(f"Seed {seed} differs. To repeat it, run: {command}\n{report}", pytrace=False)


@pytest.mark.parametrize(
    ("setup", "in_domain"),
    [("loader", [True, False]), ("multiprocessing", [False, True]), ("both", [True, True])],
)
def test_a_setup_uses_its_drop_ins_and_the_control_cannot(stock, interpreters, setup, in_domain):
    program = (
        "main: batch, = DataLoader([torch.ones(1)], num_workers=1)\n"
        "main: sent = through(mp.SimpleQueue(), torch.ones(1))\n"
        "main: imported = outcome(lambda: __import__('tensorlease').__name__)\n"
        "main: result = f'{[facts.is_in_domain(batch), facts.is_in_domain(sent)]} {imported}'"
    )
    results = map(result_of, run_in_both(program, stock, interpreters[setup]))
    assert [*results] == ["[False, False] raises ModuleNotFoundError", f"{in_domain} tensorlease"]


@pytest.mark.parametrize(
    ("expression", "finding"),
    [
        ("array('f4', (2, 3), ours)", "x[0]: values"),
        ("array('f4', (2, 3)).copy('F' if ours else 'C')", "x[0]: strides"),
        ("(read_only if ours else np.asarray)(array('f4', (2, 3)))", "x[0]: writeable"),
        ("torch.nn.Parameter(torch.ones(1)) if ours else torch.ones(1)", "x[0]: type"),
        ("torch.ones(2 - ours)[:1]", "x[0]: storage size"),
        ("1 / (not ours)", "fails only on ours"),
    ],
)
def test_a_difference_that_is_not_listed_is_reported(stock, interpreters, expression, finding):
    program = f"main: ours = bool(sys.modules['tensorlease'])\nmain: x = [{expression}]"
    report = compare(program, stock, interpreters["multiprocessing"])
    assert f"{program}\n# ^" in report and finding in report
