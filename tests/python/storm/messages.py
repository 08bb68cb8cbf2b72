# SPDX-License-Identifier: Apache-2.0
"""Makes and checks messages whose every element follows from their label.

Some are encoded natively and some are pickled, so that both routes of the codec are used.
"""

import time

import numpy as np
import torch

_SIZES = 1, 100, 3000, 20_000, 70_000


class Pickled:
    """This message is pickled, and runs Python code that releases the GIL at both ends."""

    def __init__(self, fields):
        self.fields = fields

    def __getstate__(self):
        time.sleep(0)
        return self.fields

    def __setstate__(self, fields):
        time.sleep(0)
        self.fields = fields


def _contents(source, serial):
    return _SIZES[serial % len(_SIZES)], (serial * 31 + source) % (1 << 31)


def make(source, serial):
    size, value = _contents(source, serial)
    array = np.full(size, value, np.int32)
    fields = {"label": (source, serial), "array": array if serial % 3 else torch.tensor(array)}
    return Pickled(fields) if serial % 2 else fields


def check(message, faults):
    """Records a fault if the message is corrupt, and returns its source and serial number."""
    fields = message.fields if isinstance(message, Pickled) else message
    size, value = _contents(*fields["label"])
    array = np.from_dlpack(fields["array"])
    if array.shape != (size,) or (array != value).any():
        faults.add("corrupt", f"message {fields['label']} holds {array}, not {size} of {value}")
    return fields["label"]
