# SPDX-License-Identifier: Apache-2.0
"""Supports the tests that use torch's CUDA tensors, on a real or simulated driver.

CUDA does not survive a fork, so the tests use it only in children. Kernels compute nothing on the
simulation, so the tests move data by contiguous copies, unless they are marked `needs_arithmetic`.
"""

import ctypes
import faulthandler
import functools
import multiprocessing
import os
import queue
import signal
import sys
import time

import pytest
from support import WAIT_LIMIT, start

try:
    _driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    pytest.skip("there is no CUDA driver", allow_module_level=True)

torch = pytest.importorskip("torch")
if torch.version.cuda is None:
    pytest.skip("this build of torch has no CUDA", allow_module_level=True)

IS_SIMULATED = hasattr(_driver, "cuda_sim_set")
if IS_SIMULATED:
    assert "cudart_sim.so" in os.environ.get("LD_PRELOAD", ""), "build the target cudart_sim"
    _driver.cuda_sim_calls.restype = _driver.cuda_sim_live.restype = ctypes.c_int64
    _driver.cuda_sim_call_name.restype = ctypes.c_char_p

# With this setting, `torch.cuda.is_available()` leaves CUDA uninitialised.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# If torch had used its thread pool before a fork, the child would hang in that pool.
torch.set_num_threads(1)

needs_arithmetic = pytest.mark.skipif(IS_SIMULATED, reason="simulated kernels compute nothing")
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="it controls the simulated driver")

SIZE = 4096
SETTLING_TIME = 0.1
"""Work that nothing holds up has run after this many seconds."""

expandable_segments = False
"""The children that `launch` starts configure torch's allocator with this."""

OURS = ("native", "drop_in", "drop_in-expandable")
IN_PLACE = ("drop_in", "drop_in-expandable", "stock", "stock-expandable")


def routes(*names):
    """Runs a test with each kind of `new_queue`. A name may end in `-expandable`."""
    return pytest.mark.parametrize("new_queue", names, indirect=True)


class StockQueue:
    """A pipe of torch.multiprocessing. Unlike its queue, it pickles on the thread that sends."""

    def __init__(self):
        self._reader, self._writer = torch.multiprocessing.Pipe(duplex=False)

    def put(self, obj):
        self._writer.send(obj)

    def get(self, timeout):
        if not self._reader.poll(timeout):
            raise queue.Empty
        return self._reader.recv()


@functools.cache
def stock_can_share_expandable_segments():
    """Returns whether a process may take a descriptor from another one that is not its child."""
    syscall, pidfd_open, pidfd_getfd, parent = ctypes.CDLL(None).syscall, 434, 438, os.getpid()

    def take():
        os._exit(syscall(pidfd_getfd, syscall(pidfd_open, parent, 0), 2, 0) < 0)

    child = start(take)
    child.join(WAIT_LIMIT)
    return child.exitcode == 0


class Cue:
    """Lets one process tell another to go on, by a means that involves no GPU and no domain."""

    def __init__(self):
        self._count = multiprocessing.get_context("fork").Semaphore(0)

    def give(self):
        self._count.release()

    def wait(self):
        assert self._count.acquire(timeout=WAIT_LIMIT), "the cue never came"


def launch(body):
    """Runs `body` in a forked child, which has the chosen allocator."""

    def configure_and_run():
        faulthandler.register(signal.SIGUSR1, file=sys.__stderr__)
        configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        configure = configure or torch.cuda.memory._set_allocator_settings
        configure(f"expandable_segments:{expandable_segments}")
        body()

    return start(configure_and_run)


def together(*bodies):
    """Runs the functions at once, each in a child that lives until all of them have returned."""
    returned = multiprocessing.get_context("fork").Barrier(len(bodies))
    children = [launch(lambda body=body: (body(), returned.wait(WAIT_LIMIT))) for body in bodies]
    deadline = time.monotonic() + WAIT_LIMIT
    while None in (codes := [child.exitcode for child in children]) and not any(codes):
        if time.monotonic() > deadline:
            _print_stacks(children)
            break
        time.sleep(0.005)
    assert codes == [0] * len(bodies), f"the children's exit codes are {codes}"


def _print_stacks(children):
    for child in filter(multiprocessing.Process.is_alive, children):
        os.kill(child.pid, signal.SIGUSR1)
        time.sleep(SETTLING_TIME)


def alone(body):
    """Runs `body` in a child, and waits for it to succeed."""
    together(body)


def get(source):
    return source.get(timeout=WAIT_LIMIT)


def upload(host):
    """Returns a CUDA copy, and checks that torch's allocator is the one that the test chose."""
    tensor = host.cuda()
    kinds = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
    assert kinds == {expandable_segments}
    return tensor


def filled(value, size=SIZE, dtype=torch.int32):
    return upload(torch.full((size,), value, dtype=dtype))


def fill(tensor, value):
    return tensor.copy_(torch.full(tensor.shape, value, dtype=tensor.dtype))


def values(tensor):
    """Waits for the current stream, and returns the set of a contiguous tensor's elements."""
    return set(tensor.detach().cpu().unique().tolist())


def pinned(size=SIZE):
    return torch.zeros(size, dtype=torch.int32).pin_memory()


def stays_busy(stream):
    time.sleep(SETTLING_TIME)
    return not stream.query()


def set_switch(name, value):
    _driver.cuda_sim_set(name.encode(), ctypes.c_int64(value))


def live(kind):
    """Counts the simulated driver's objects of a kind in this process."""
    return _driver.cuda_sim_live(kind.encode())


def driver_calls():
    """Returns how often this process has made each call of the simulated driver."""
    counts = {}
    while name := _driver.cuda_sim_call_name(len(counts)):
        counts[name.decode()] = _driver.cuda_sim_calls(name)
    return counts
