# SPDX-License-Identifier: Apache-2.0
"""Today's package and command accept everything that a pinned release did."""

import ast
import pickle
import threading

import command_surface
import pytest
import python_surface
import signatures
import stored_handles
import stored_pickles
from releases import COMMAND, RELEASES, pinned_lines

each_release = pytest.mark.parametrize("release", RELEASES)


def test_a_release_is_pinned():
    assert RELEASES


@each_release
def test_python_names_and_signatures_remain(release):
    problems = list(
        filter(None, map(python_surface.problem_with, pinned_lines(release, "python.txt")))
    )
    assert not problems, "\n".join(problems)


@each_release
def test_the_commands_flags_and_json_fields_remain(release):
    today = set(command_surface.extract(COMMAND))
    missing = [line for line in pinned_lines(release, "command.txt") if line not in today]
    assert not missing, "\n".join(["these no longer hold:", *missing])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        pytest.param(*line.split(" ", 1), id=f"{release}-{line.split()[0]}")
        for release in RELEASES
        for line in pinned_lines(release, "pickles.txt")
    ],
)
def test_a_stored_pickle_loads(name, data):
    """A pickle names its class's module. If the class moves, that module must still offer it."""
    loaded, expected = pickle.loads(ast.literal_eval(data)), stored_pickles.values()[name]
    assert (type(loaded), repr(loaded)) == (type(expected), repr(expected))


@each_release
def test_stored_handles_load_while_their_domain_is_alive(release):
    live = stored_handles.values()
    lines = (line.split(" ", 1) for line in pinned_lines(release, "handles.txt"))
    loaded = {name: pickle.loads(ast.literal_eval(data)) for name, data in lines}
    for name, handle in loaded.items():
        # A handle's pickle has its class, its domain and its name.
        if name != "ServedLoader":
            assert pickle.dumps(handle) == pickle.dumps(live[name]), name
    arguments = loaded["Domain"], "batches", iter([1, 2])
    server = threading.Thread(target=loaded["serve"], args=arguments, daemon=True)
    server.start()
    with loaded["ServedLoader"] as loader:
        assert [batch for batch in loader] == [1, 2]  # noqa: C416  (`list` would ask for a length)
    server.join()


@pytest.mark.parametrize(
    ("old", "new", "is_accepted"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, /, *, b)", "(renamed, b=1)", True),
        ("(*args, **kwargs)", "(*rest, a=1, **options)", True),
        ("(a)", "(a, b)", False),
        ("(a)", "(a, *, b)", False),
        ("(a)", "(renamed)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(*, a)", False),
        ("(a, b)", "(b, a)", False),
        ("(a=1)", "(a=2)", False),
        ("(a=1)", "(a)", False),
        ("(*, a=1)", "()", False),
        ("(*args)", "(a=1, *args)", False),
        ("(**kwargs)", "()", False),
    ],
)
def test_a_signature_may_only_grow(old, new, is_accepted):
    assert signatures.accepts(signatures.parse(new), signatures.parse(old)) == is_accepted
