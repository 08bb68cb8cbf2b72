# SPDX-License-Identifier: Apache-2.0
"""Stands for a training script that imports only torch. Workers that are not forked import it."""

import torch


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 8 * 16

    def __getitem__(self, index):
        return torch.full((3, 32, 32), float(index)), index
