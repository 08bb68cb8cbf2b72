# SPDX-License-Identifier: Apache-2.0
"""`install` and `uninstall` reach the processes that a program starts."""

import pytest
from programs import run_program

# The main module imports neither torch nor the package, so a child can learn of `install` only from
# its parent.
HELPERS = """
    import multiprocessing, sys

    def has_our_workers():
        import torch
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        iterator = iter(torch.utils.data.DataLoader(range(2), **options))
        assert list(map(int, iterator)) == [0, 1]
        return type(iterator).__module__.startswith("tensorlease")

    def expect(wanted, *methods):
        assert has_our_workers() == wanted
        if methods:
            run(make(methods[0], expect, wanted, *methods[1:]))

    def make(method, target, *args):
        return multiprocessing.get_context(method).Process(target=target, args=args)

    def run(child):
        child.start()
        child.join(100)
        assert child.exitcode == 0
"""


def check(folder, *parts):
    assert run_program(folder, HELPERS, *parts) == ("", "")


@pytest.mark.parametrize("methods", [("spawn", "forkserver"), ("forkserver", "fork", "spawn")])
def test_install_reaches_children_and_their_descendants(tmp_path, methods):
    check(
        tmp_path,
        f"""
        if __name__ == "__main__":
            method, *later = {methods}
            child = make(method, expect, True, *later)
            import tensorlease.torch
            tensorlease.torch.install()
            run(child)
        """,
    )


def test_uninstall_holds_in_a_child_whose_main_module_installs(tmp_path):
    check(
        tmp_path,
        """
        import tensorlease.torch
        tensorlease.torch.install()

        if __name__ == "__main__":
            child = make("spawn", expect, False)
            tensorlease.torch.uninstall()
            run(child)
        """,
    )


def test_a_child_imports_torch_only_when_it_wants_to(tmp_path):
    check(
        tmp_path,
        """
        def needs_no_torch():
            assert "torch" not in sys.modules

        def imports_torch_through_the_package():
            needs_no_torch()
            hooks = list(sys.meta_path)
            import tensorlease.multiprocessing, torch
            assert "tensorlease" not in repr(torch.__loader__) + repr(torch.__spec__.loader)
            assert hooks[0] not in sys.meta_path
            expect(True)
            import tensorlease.torch
            assert tensorlease.torch.status().installed
            tensorlease.torch.uninstall()
            expect(False, "fork")

        if __name__ == "__main__":
            import tensorlease.torch
            tensorlease.torch.install()
            run(make("forkserver", imports_torch_through_the_package))
            tensorlease.torch.uninstall()
            run(make("forkserver", needs_no_torch))
        """,
    )
