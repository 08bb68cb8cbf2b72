# SPDX-License-Identifier: Apache-2.0
"""Two worker processes collate batches straight into shared memory."""

import torch

import tensorlease
from tensorlease.torch import DataLoader  # This replaces torch.utils.data.DataLoader.


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        # A plain list also works, but each worker would end up with a copy of it.
        self.index = tensorlease.SharedList((f"{n}.jpg", n % 10) for n in range(256))

    def __len__(self):
        return len(self.index)

    def __getitem__(self, position):
        _path, label = self.index[position]  # A real dataset would decode this file.
        return torch.rand(3, 64, 64), label


if __name__ == "__main__":
    for images, labels in DataLoader(Photos(), batch_size=64, shuffle=True, num_workers=2):
        print(tuple(images.shape), len(labels), tensorlease.is_shared(images))
