# SPDX-License-Identifier: Apache-2.0
"""Tests the stand-in for libcudart through torch alone. On hardware, the same tests check that the
stand-in behaves as NVIDIA's runtime does.
"""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from driver import call, hold_up
from on_torch import (
    SETTLING_TIME,
    alone,
    fill,
    filled,
    get,
    live,
    needs_simulation,
    pinned,
    routes,
    set_switch,
    stays_busy,
    together,
    torch,
    values,
)
from support import WAIT_LIMIT, run

pytestmark = pytest.mark.filterwarnings("default")


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(WAIT_LIMIT)


def test_sleep_keeps_its_stream_busy_for_a_time_that_events_measure():
    def sleep():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(1)
        start.record()
        torch.cuda._sleep(600_000_000)
        end.record()
        end.synchronize()
        assert start.elapsed_time(end) > 150

    alone(sleep)


def test_a_copy_to_pinned_memory_is_queued_on_its_stream():
    def copy():
        stream, host, tensor = torch.cuda.Stream(), pinned(), filled(1)
        assert host.is_pinned() and not torch.zeros(4).is_pinned()
        gate = hold_up(stream.cuda_stream)
        with torch.cuda.stream(stream):
            host.copy_(tensor, non_blocking=True)
        assert stays_busy(stream) and values(host) == {0}
        gate.set()
        stream.synchronize()
        assert values(host) == {1}

    alone(copy)


def test_counting_devices_through_nvml_leaves_cuda_to_a_forked_child():
    def count():
        assert torch.cuda.is_available() and torch.cuda.device_count() > 0
        run(filled, 1)

    alone(count)


def test_a_forked_child_loses_the_runtime():
    def fork():
        runtime = ctypes.CDLL(None)
        filled(1)
        assert runtime.cudaDeviceSynchronize() == 0

        def synchronize():
            initialization_error = 3
            assert runtime.cudaDeviceSynchronize() == initialization_error

        run(synchronize)

    alone(fork)


def test_a_graph_replays_the_copies_of_streams_that_fork_and_join():
    def replay():
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        source, middle = filled(1), filled(0)
        with torch.cuda.graph(graph):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                middle.copy_(source)
            torch.cuda.current_stream().wait_stream(side)
            result = middle.clone()
        assert values(middle) == {0}
        for value in 2, 3:
            fill(source, value)
            graph.replay()
            assert values(result) == {value}

    alone(replay)


@pytest.mark.parametrize(
    ("mode", "disturbance", "survives"),
    [
        ("global", "query on another thread", False),
        ("thread_local", "query on another thread", True),
        ("thread_local", "query", False),
        ("relaxed", "query", True),
        ("relaxed", "synchronize", False),
        ("relaxed", "leave a stream unjoined", False),
    ],
)
def test_other_calls_invalidate_a_capture_as_its_mode_says(mode, disturbance, survives):
    def capture():
        source, target = filled(1), filled(0)
        event, side = torch.cuda.current_stream().record_event(), torch.cuda.Stream()

        def fork():
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                target.copy_(source)

        disturb = {
            "query": event.query,
            "query on another thread": lambda: on_another_thread(event.query),
            "synchronize": torch.cuda.synchronize,
            "leave a stream unjoined": fork,
        }[disturbance]
        graph = torch.cuda.CUDAGraph()
        outcome = (
            contextlib.nullcontext() if survives else pytest.raises(RuntimeError, match="aptur")
        )
        with outcome, torch.cuda.graph(graph, capture_error_mode=mode):
            target.copy_(source)
            with contextlib.suppress(RuntimeError):
                disturb()
        if survives:
            graph.replay()
            assert values(target) == {1}

    alone(capture)


@needs_simulation
def test_the_legacy_stream_invalidates_the_capture_of_a_blocking_stream():
    def capture():
        source, target, handle = filled(1), filled(0), ctypes.c_void_p()
        assert ctypes.CDLL(None).cudaStreamCreate(ctypes.byref(handle)) == 0
        stream = torch.cuda.ExternalStream(handle.value)
        with (
            pytest.raises(RuntimeError, match="previous error during capture"),
            torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="relaxed"),
            pytest.raises(RuntimeError, match="legacy stream"),
        ):
            on_another_thread(lambda: target.copy_(source))

    alone(capture)


@needs_simulation
def test_only_the_first_launch_of_each_kernel_waits_for_the_device():
    def launch():
        stream, tensor = torch.cuda.Stream(), filled(1)
        tensor.add_(1)
        gate = hold_up(stream.cuda_stream)
        tensor.add_(1)
        assert not gate.is_set()
        threading.Timer(SETTLING_TIME, gate.set).start()
        tensor.mul_(2)
        assert gate.is_set()

    alone(launch)


@needs_simulation
@routes("native", "native-expandable")
@pytest.mark.usefixtures("new_queue")
def test_the_allocator_frees_its_cache_before_it_runs_out_of_memory():
    def allocate():
        set_switch("memory_mib", 128)
        kept = filled(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.empty(80 << 20, dtype=torch.uint8, device="cuda")
        large = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
        assert live("bytes") == torch.cuda.memory_reserved()
        with pytest.raises(torch.OutOfMemoryError, match=r"total capacity of 128\.00 MiB"):
            torch.empty_like(large)
        assert values(kept) == {1}

    alone(allocate)


@needs_simulation
@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has no fabric handles")
@routes("stock-fabric")
def test_stock_torch_shares_segments_by_fabric_handles(new_queue):
    queue = new_queue()

    def produce():
        set_switch("fabric", 1)
        tensor = filled(1)
        allowed_handle_types, fabric, found = 14, 8, ctypes.c_uint64()
        call("cuPointerGetAttribute", ctypes.byref(found), allowed_handle_types, tensor.data_ptr())
        assert found.value == fabric
        queue.put(tensor)

    def consume():
        set_switch("fabric", 1)
        filled(0)  # Torch 2.11 learns that fabric handles work only when it allocates.
        assert values(get(queue)) == {1}

    together(produce, consume)


@needs_simulation
def test_a_function_that_is_not_implemented_fails_and_says_so(capfd):
    def profile():
        with pytest.raises(torch.cuda.CudaError, match="not supported"):
            torch.cuda.profiler.start()

    alone(profile)
    assert "does not implement cudaProfilerStart" in capfd.readouterr().err
