# SPDX-License-Identifier: Apache-2.0
"""Tests what a loader passes to and from its workers by reference, and what by value."""

import os

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, run_script

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease.torch import DataLoader


def decode(number):
    return np.full((8, 8), 100.0 + number, np.float32)


class Augmented(list):
    def __getitem__(self, index):
        image = super().__getitem__(index)
        image -= 10
        return image

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_workers_augment_their_own_copy_of_arrays_from_a_pool():
    with mp.Pool(1) as pool:
        cache = pool.map_async(decode, range(4)).get(WAIT_LIMIT)
    loader = DataLoader(Augmented(cache), 2, num_workers=1, timeout=WAIT_LIMIT)
    for _ in range(2):
        assert torch.cat(list(loader))[:, 0, 0].tolist() == [90, 91, 92, 93]
    assert cache[0][0, 0] == 100


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_datasets_memory_is_shared_as_with_torch(method, tmp_path):
    """Only the loader is imported. The dataset has more tensors than there are descriptors."""
    program = tmp_path / "program.py"
    program.write_text("""
import resource, sys, numpy, torch, tensorlease
from tensorlease.torch import DataLoader

class Marks:
    def __init__(self):
        self.stamps = [torch.zeros(2) for _ in range(300)]
        self.table = torch.zeros(4).share_memory_()
        self.cache = tensorlease.Domain().zeros(4, numpy.int8)
        self.private = numpy.zeros(4)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        for target in self.stamps[-1], self.table, self.cache, self.private:
            target[index] = 1
        return self.table[2:]

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    data = Marks()
    for rest in DataLoader(data, None, num_workers=1, multiprocessing_context=sys.argv[1]):
        rest += 2
    print([int(each.sum()) for each in (data.stamps[-1], data.table, data.cache, data.private)])
    print(torch.zeros(1).share_memory_().is_shared(), tensorlease.is_shared(data.table))
""")
    script = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], timeout=100)"
    stamp = 0 if method == "fork" else 2
    assert run_script(script, str(program), method) == f"[{stamp}, 10, 2, 0]\nTrue False\n"


def stack_as_torch_does(samples):
    storage = samples[0]._typed_storage()._new_shared(len(samples) * 3, device="cpu")
    out = samples[0].new(storage).resize_(len(samples), 3)
    return torch.stack(samples, out=out), torch.cat(samples).share_memory_()


def test_shared_memory_that_a_worker_asks_torch_for_costs_no_descriptor():
    samples = list(torch.arange(300).view(100, 3))
    before = len(os.listdir("/proc/self/fd"))
    options = {"num_workers": 1, "timeout": WAIT_LIMIT, "collate_fn": stack_as_torch_does}
    kept = [part for batch in DataLoader(samples, 2, **options) for part in batch]
    assert all(map(tensorlease.is_shared, kept))
    assert len(os.listdir("/proc/self/fd")) < before + 20
    assert (
        torch.cat(kept[::2]).flatten().tolist() == torch.cat(kept[1::2]).tolist() == [*range(300)]
    )


def mark_one_byte(samples):
    batch = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(64))
    batch[samples[0]] = 1
    return batch


def test_shared_memory_that_a_worker_asks_torch_for_is_cleared():
    loader = DataLoader(range(64), num_workers=1, timeout=WAIT_LIMIT, collate_fn=mark_one_byte)
    assert [int(batch.sum()) for batch in loader] == [1] * 64
