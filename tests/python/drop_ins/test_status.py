# SPDX-License-Identifier: Apache-2.0
"""`tensorlease.torch.status` follows what the process imports, installs and leaves to torch."""

from support import run_script


def test_the_status_follows_the_process():
    run_script("""
        import torch
        from tensorlease.torch import install, status, uninstall

        first = status()
        assert (first.loader, first.installed, first.multiprocessing) == (True, False, False)
        assert first.torch_version == torch.__version__ and first.left_to_torch == {}
        assert "torch.UntypedStorage.is_shared" in first.patches

        install()
        assert status().installed and "install(): in effect" in str(status())
        assert "torch.utils.data.DataLoader._get_iterator" in {*status().patches} - {*first.patches}
        uninstall()
        assert status() == first and "install(): not in effect" in str(first)

        # Torch has shared this tensor, so other processes may be using it where it is.
        tensor = torch.ones(4).share_memory_()
        import tensorlease.multiprocessing
        queue = tensorlease.multiprocessing.SimpleQueue()
        queue.put(tensor)
        queue.get()
        assert status().multiprocessing and first.left_to_torch == {}
        ((what, why),) = status().left_to_torch.items()
        assert "torch's own shared memory" in what and f"{what}, since {why}" in str(status())
    """)
