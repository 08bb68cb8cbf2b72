# SPDX-License-Identifier: Apache-2.0
"""Tells whether the driver is the simulated one, and reads that driver's counts of calls."""

import collections
import ctypes
import functools
import itertools

# These calls open or close a handle, create an event, allocate or free, or block.
SLOW_CALLS = {
    *("cuIpcOpenMemHandle", "cuIpcCloseMemHandle", "cuIpcOpenEventHandle", "cuEventCreate"),
    *("cuMemImportFromShareableHandle", "cuMemMap", "cuMemUnmap", "cuMemCreate", "cuMemAlloc"),
    *("cuMemFree", "cuMemHostRegister", "cuMemHostUnregister", "cuStreamSynchronize"),
    *("cuEventSynchronize", "cuCtxSynchronize"),
}


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def is_active():
    return hasattr(_driver(), "cuda_sim_calls")


def calls():
    """Returns how often this process has made each driver call."""
    name_of, count_of = _driver().cuda_sim_call_name, _driver().cuda_sim_calls
    name_of.restype, count_of.restype = ctypes.c_char_p, ctypes.c_int64
    names = itertools.takewhile(bool, map(name_of, itertools.count()))
    return collections.Counter({name.decode(): count_of(name) for name in names})
