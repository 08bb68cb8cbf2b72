# SPDX-License-Identifier: Apache-2.0
"""Lets a consumer read every page of what it has received.

The reads go through ctypes, because indexing a torch tensor takes as long as a whole hand-off.
"""

import ctypes
import mmap

import numpy as np

# Item `n` of this pointer is the float at the address `4 * (n + 1)`.
_FLOATS = ctypes.cast(4, ctypes.POINTER(ctypes.c_float))
_FLOATS_PER_PAGE = mmap.PAGESIZE // 4


def check(message, number):
    """Checks a value on each page of a contiguous float32 tensor or array, or of a list of them."""
    if type(message) is list:
        for part in message:
            check(part, number)
        return
    address = message.ctypes.data if type(message) is np.ndarray else message.data_ptr()
    first = address // 4 - 1
    last = first + message.nbytes // 4 - 1
    values = _FLOATS[first:last:_FLOATS_PER_PAGE]
    assert _FLOATS[last] == number and values.count(number) == len(values)
