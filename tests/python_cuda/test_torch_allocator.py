# SPDX-License-Identifier: Apache-2.0
"""Tests sharing beside torch's caching allocator: resizes, emptied caches and full devices."""

import time

import pytest
from driver import hold_up
from on_torch import (
    IN_PLACE,
    IS_SIMULATED,
    OURS,
    SIZE,
    Cue,
    alone,
    driver_calls,
    fill,
    filled,
    get,
    launch,
    live,
    needs_simulation,
    pinned,
    routes,
    set_switch,
    together,
    torch,
    values,
)
from support import WAIT_LIMIT, finish, kill, wait_until

import tensorlease
import tensorlease.torch
from tensorlease.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("default")

MIB = 1 << 20
RESIZES = {
    "to_nothing": lambda tensor: tensor.untyped_storage().resize_(0),
    "larger": lambda tensor: tensor.resize_(4 * SIZE),
    "by_an_operator": lambda tensor: torch.ops.aten.resize_(tensor, [4 * SIZE]),
}


def large(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def check_freed(free, count_bytes):
    """A GPU that other tests share may take milliseconds to pass a drop, so it gets more tries."""
    free()
    if IS_SIMULATED:
        assert count_bytes() == 0
    wait_until(lambda: count_bytes() == 0 or free())


def device_mapped():
    return tensorlease.Domain().stats().device_mapped.bytes


@pytest.mark.parametrize("resize", RESIZES)
@routes("drop_in", "drop_in-expandable", "stock")
def test_a_resize_leaves_the_receiver_its_memory(new_queue, resize):
    queue, received, resized, dropped = new_queue(), Cue(), Cue(), Cue()

    def produce():
        tensor = filled(1)
        queue.put(tensor)
        received.wait()
        RESIZES[resize](tensor)
        others = [filled(2) for _ in range(4)]
        torch.cuda.synchronize()
        resized.give()
        dropped.wait()
        del tensor, others
        wait_until(lambda: torch.cuda.ipc_collect() or torch.cuda.memory_allocated() == 0)

    def consume():
        tensor = get(queue)
        received.give()
        resized.wait()
        assert values(tensor) == {1}
        del tensor
        dropped.give()

    together(produce, consume)


@routes(*IN_PLACE)
def test_a_storage_can_be_freed_refilled_and_sent_at_every_step_as_by_fsdp(new_queue):
    queue, steps, dropped = new_queue(), 20, Cue()

    def produce():
        tensor = filled(0)
        storage, size = tensor.untyped_storage(), tensor.nbytes
        for step in range(steps):
            storage.resize_(size)
            queue.put(fill(tensor, step))
            storage.resize_(0)
        dropped.wait()
        check_freed(torch.cuda.ipc_collect, torch.cuda.memory_allocated)

    def consume():
        assert [values(t) for t in [get(queue) for _ in range(steps)]] == [
            {n} for n in range(steps)
        ]
        dropped.give()

    together(produce, consume)


def test_record_stream_still_protects_a_tensor_that_has_been_shared(default_domain):
    def use_on_a_side_stream():
        tensor, side, host = filled(1), torch.cuda.Stream(), pinned()
        default_domain.share(tensor)
        default_domain.collect()
        host.copy_(tensor)
        gate = hold_up(side.cuda_stream)
        with torch.cuda.stream(side):
            host.copy_(tensor, non_blocking=True)
        tensor.record_stream(side)
        address = tensor.data_ptr()
        del tensor
        assert torch.empty(SIZE, dtype=torch.int32, device="cuda").data_ptr() != address
        gate.set()
        side.synchronize()
        assert torch.empty(SIZE, dtype=torch.int32, device="cuda").data_ptr() == address

    alone(use_on_a_side_stream)


EMPTIERS = {"cuda": torch.cuda.empty_cache}
if hasattr(torch.accelerator, "empty_cache"):
    EMPTIERS["accelerator"] = torch.accelerator.empty_cache


@pytest.mark.parametrize("emptier", EMPTIERS)
@routes(*OURS)
def test_emptying_the_cache_frees_what_a_receiver_has_dropped(new_queue, emptier):
    queue, dropped = new_queue(), Cue()

    def produce():
        queue.put(filled(1))
        dropped.wait()
        assert device_mapped() > 0
        check_freed(EMPTIERS[emptier], torch.cuda.memory_reserved)
        wait_until(lambda: device_mapped() == 0)

    def consume():
        assert values(get(queue)) == {1}
        dropped.give()

    together(produce, consume)


@needs_simulation
@routes(*OURS, "stock")
def test_memory_that_a_receiver_has_dropped_serves_the_next_allocation(new_queue):
    """Each tensor is larger than the last, so torch must give a block back to make the next."""
    queue, dropped, sizes = new_queue(), Cue(), (60, 80, 100, 120)
    room = 260 if isinstance(queue, tensorlease.Queue) else 130  # The native queue makes a copy.

    def produce():
        set_switch("memory_mib", room)
        for size in sizes:
            queue.put(large(size))
            dropped.wait()
        large(room - 20)

    def consume():
        for size in sizes:
            tensor = get(queue)
            assert tensor.numel() == size * MIB
            torch.cuda._sleep(2_000_000_000 if size == sizes[0] else 100_000_000)
            del tensor
            dropped.give()

    together(produce, consume)


@needs_simulation
@routes("drop_in", "stock")
def test_a_producer_reuses_what_its_receiver_has_dropped(new_queue):
    queue, dropped, steps = new_queue(), Cue(), 30

    def produce():
        for _ in range(steps):
            queue.put(large(64))
            dropped.wait()
        assert torch.cuda.max_memory_reserved() <= 3 * 64 * MIB

    def consume():
        for _ in range(steps):
            get(queue)
            dropped.give()

    together(produce, consume)


@routes("drop_in")
def test_a_block_is_freed_only_after_a_busy_receiver_has_closed_it(new_queue):
    """The simulation aborts the producer if it frees a block that is open."""
    queue, busy, emptied = new_queue(), Cue(), Cue()

    def produce():
        queue.put(large(30))
        busy.wait()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        if IS_SIMULATED:
            assert live("bytes") == 30 * MIB
        emptied.give()
        wait_until(lambda: device_mapped() == 0 and not (IS_SIMULATED and live("bytes")))

    def consume():
        stream = torch.cuda.Stream()
        hold_up(stream.cuda_stream).set()
        get(queue)
        wait_until(lambda: tensorlease.Domain().stats().device_held.bytes == 0)
        gate = hold_up(stream.cuda_stream)
        busy.give()
        emptied.wait()
        gate.set()

    together(produce, consume)


@needs_simulation
@routes("drop_in")
def test_ipc_collect_at_every_step_closes_nothing(new_queue):
    queue, dropped, steps = new_queue(), Cue(), 10

    def produce():
        for step in range(steps):
            queue.put(filled(step))
            dropped.wait()
            torch.cuda.ipc_collect()
            assert torch.cuda.memory_allocated() == 0

    def consume():
        for step in range(steps):
            assert values(get(queue)) == {step}
            dropped.give()
        assert driver_calls()["cuIpcOpenMemHandle"] == 1

    together(produce, consume)


@routes("drop_in-expandable")
def test_a_small_tensor_does_not_keep_the_large_one_that_was_there_before(new_queue):
    queue, dropped, received, checked = new_queue(), Cue(), Cue(), Cue()

    def produce():
        queue.put(first := large(400))
        address = first.data_ptr()
        del first
        dropped.wait()
        wait_until(lambda: torch.cuda.ipc_collect() or torch.cuda.memory_allocated() == 0)
        queue.put(small := large(3))
        assert small.data_ptr() == address
        received.wait()
        torch.cuda.empty_cache()
        wait_until(lambda: device_mapped() < 100 * MIB)
        checked.give()

    def consume():
        get(queue)
        dropped.give()
        _small = get(queue)
        received.give()
        checked.wait()

    together(produce, consume)


@needs_simulation
@pytest.mark.parametrize("dtype", [torch.uint8, "uint8"], ids=repr)
def test_the_pool_and_torch_get_each_others_idle_memory(default_domain, dtype):
    def allocate():
        set_switch("memory_mib", 128)
        for _ in range(2):
            default_domain.empty(100 * MIB, dtype, device="cuda")
            large(100)
        assert live("bytes") == 100 * MIB

    alone(allocate)


@needs_simulation
@routes("drop_in")
def test_an_allocation_gets_what_a_receiver_held_when_it_was_killed(new_queue):
    queue, holding, killed = new_queue(), Cue(), Cue()

    def produce():
        set_switch("memory_mib", 128)
        queue.put(large(100))
        killed.wait()
        large(100)

    def consume():
        _tensor = get(queue)
        holding.give()
        time.sleep(WAIT_LIMIT)

    producer, consumer = launch(produce), launch(consume)
    holding.wait()
    kill(consumer)
    killed.give()
    finish(producer)


@needs_simulation
@routes("drop_in", "stock")
def test_memory_that_is_really_in_use_gives_torchs_error_once(new_queue):
    queue, received, refused = new_queue(), Cue(), Cue()

    def produce():
        set_switch("memory_mib", 128)
        queue.put(large(100))
        received.wait()
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
            large(100)
        assert torch.cuda.memory_stats()["num_ooms"] == 1
        refused.give()

    def consume():
        tensor = get(queue)
        received.give()
        refused.wait()
        del tensor

    together(produce, consume)


@needs_simulation
@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch makes no fabric handles")
@routes("drop_in-fabric")
def test_segments_with_only_fabric_handles_are_left_to_torch(new_queue):
    queue = new_queue()

    def produce():
        set_switch("fabric", 1)
        queue.put(filled(5))
        assert "cannot export" in str(tensorlease.torch.status())

    def consume():
        set_switch("fabric", 1)
        filled(0)  # Torch 2.11 learns that fabric handles work only when it allocates.
        assert values(get(queue)) == {5}

    together(produce, consume)


@needs_simulation
def test_batches_that_the_driver_will_not_register_are_pinned_by_torch(default_domain):
    def train():
        set_switch("register_shared", 0)
        batches = list(DataLoader(torch.arange(4), num_workers=1, pin_memory=True))
        assert [(batch.item(), batch.is_pinned()) for batch in batches] == [
            (n, True) for n in range(4)
        ]
        assert "cuMemHostRegister" in str(tensorlease.torch.status())

    alone(train)


@needs_simulation
def test_emptying_the_cache_at_every_step_unpins_no_batch(default_domain):
    def train():
        for _ in DataLoader(torch.zeros(8, SIZE), num_workers=1, pin_memory=True):
            default_domain.empty(1, torch.int32, device="cuda")
            torch.cuda.empty_cache()
        assert driver_calls()["cuMemHostUnregister"] == 0

    alone(train)
