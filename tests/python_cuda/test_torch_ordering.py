# SPDX-License-Identifier: Apache-2.0
"""Tests that reads follow writes, and reuse follows reads, across torch's streams.

Allocating, registering and a kernel's first launch may wait for a stream that is held up. So each
test first sends a message in the same way, and checks that the stream is still busy afterwards.
"""

import pytest
from driver import Array, hold_up
from on_torch import (
    IN_PLACE,
    OURS,
    SETTLING_TIME,
    SIZE,
    Cue,
    StockQueue,
    alone,
    fill,
    filled,
    get,
    needs_arithmetic,
    pinned,
    routes,
    stays_busy,
    together,
    torch,
    values,
)

import tensorlease

pytestmark = pytest.mark.filterwarnings("default")


def use_new_stream():
    torch.cuda.set_stream(stream := torch.cuda.Stream())
    return stream


def write_late(queue, tensor, write, cues):
    """Sends `tensor`, and then sends it again behind a `write` that is held up."""
    stream, (warmed, queued) = torch.cuda.current_stream(), cues
    queue.put(tensor)
    warmed.wait()
    gate = hold_up(stream.cuda_stream)
    write()
    queue.put(tensor)
    queued.wait()
    assert not stream.query()
    gate.set()


def read_early(queue, cues):
    """Receives from `write_late`, and returns the values that a read queued at once has seen."""
    stream, host, (warmed, queued) = torch.cuda.current_stream(), pinned(), cues
    first = get(queue)
    host.copy_(first)
    if isinstance(queue, StockQueue):
        del first  # Stock torch does not wait for a storage that the receiver has already.
    warmed.give()
    second = get(queue)
    host.copy_(second, non_blocking=True)
    assert stays_busy(stream)
    queued.give()
    stream.synchronize()
    return values(host)


@routes("native", "native-expandable", *IN_PLACE)
def test_a_read_waits_for_the_senders_stream_and_neither_host_does(new_queue):
    queue, cues = new_queue(), (Cue(), Cue())

    def produce():
        use_new_stream()
        tensor, twos = filled(1), filled(2)
        write_late(queue, tensor, lambda: tensor.copy_(twos), cues)

    def consume():
        use_new_stream()
        assert read_early(queue, cues) == {2}

    together(produce, consume)


@routes("native", "drop_in")
def test_the_default_streams_are_ordered_too(new_queue):
    queue, cues = new_queue(), (Cue(), Cue())

    def produce():
        tensor, twos = tensorlease.Domain().copy(filled(1)), filled(2)
        write_late(queue, tensor, lambda: tensor.copy_(twos), cues)

    def consume():
        assert read_early(queue, cues) == {2}

    together(produce, consume)


@needs_arithmetic
@routes("native", "drop_in")
def test_a_read_waits_for_the_senders_kernel(new_queue):
    queue, cues = new_queue(), (Cue(), Cue())

    def produce():
        use_new_stream()
        tensor = filled(1).mul_(3)
        write_late(queue, tensor, lambda: tensor.mul_(3), cues)

    def consume():
        use_new_stream()
        assert read_early(queue, cues) == {9}

    together(produce, consume)


@routes("native", "drop_in")
def test_a_forwarded_tensor_still_waits_for_its_first_sender(new_queue):
    first, second, cues, read = new_queue(), new_queue(), (Cue(), Cue()), Cue()

    def produce():
        use_new_stream()
        tensor, twos = filled(1), filled(2)
        write_late(first, tensor, lambda: tensor.copy_(twos), cues)

    def forward():
        use_new_stream()
        second.put(warm := get(first))
        second.put(late := get(first))
        read.wait()
        del warm, late

    def consume():
        use_new_stream()
        assert read_early(second, cues) == {2}
        read.give()

    together(produce, forward, consume)


@routes(*OURS)
def test_memory_is_not_reused_before_a_read_on_any_stream_of_the_receiver(new_queue):
    queue, warmed, dropped, overwritten = new_queue(), Cue(), Cue(), Cue()

    def produce():
        queue.put(filled(0))
        warmed.wait()
        queue.put(filled(1))
        dropped.wait()
        domain = tensorlease.Domain()
        domain.collect(SETTLING_TIME)
        others = [domain.copy(filled(9)) for _ in range(4)] + [filled(9) for _ in range(4)]
        assert values(others[-1]) == {9}
        overwritten.give()

    def consume():
        side, host = torch.cuda.Stream(), pinned()
        hold_up(side.cuda_stream).set()
        host.copy_(get(queue))
        warmed.give()
        tensor = get(queue)
        side.wait_stream(torch.cuda.current_stream())
        gate = hold_up(side.cuda_stream)
        with torch.cuda.stream(side):
            host.copy_(tensor, non_blocking=True)
        del tensor
        assert stays_busy(side)
        dropped.give()
        overwritten.wait()
        assert not side.query()
        gate.set()
        side.synchronize()
        assert values(host) == {1}

    together(produce, consume)


@routes("native", "drop_in", "stock")
def test_an_interprocess_event_crosses(new_queue):
    queue, warmed, queued, done = new_queue(), Cue(), Cue(), Cue()

    def produce():
        stream, event = use_new_stream(), torch.cuda.Event(interprocess=True)
        tensor, twos = filled(1), filled(2)
        if isinstance(queue, tensorlease.Queue):
            tensor = queue.domain.copy(tensor)
        event.record()
        queue.put(tensor)
        warmed.wait()
        gate = hold_up(stream.cuda_stream)
        tensor.copy_(twos)
        event.record()
        queue.put(event)
        queued.wait()
        gate.set()
        done.wait()

    def consume():
        tensor = get(queue)
        assert values(tensor) == {1}
        warmed.give()
        event = get(queue)
        assert stays_busy(event)
        queued.give()
        event.synchronize()
        assert values(tensor) == {2}
        done.give()

    together(produce, consume)


@routes("native")
def test_another_librarys_stream_waits_for_torchs_through_dlpack(new_queue):
    queue, warmed, queued = new_queue(), Cue(), Cue()

    def produce():
        use_new_stream()
        tensor, twos = filled(1, dtype=torch.uint8), filled(2, dtype=torch.uint8)
        queue.put(queue.domain.share(tensor))
        warmed.wait()
        gate = hold_up(torch.cuda.current_stream().cuda_stream)
        queue.put(queue.domain.share(tensor.copy_(twos)))
        queued.wait()
        gate.set()

    def consume():
        first = Array.from_dlpack(get(queue))
        assert first.values() == {1}
        warmed.give()
        second = Array.from_dlpack(get(queue))
        assert stays_busy(torch.cuda.ExternalStream(second.stream))
        queued.give()
        assert second.values() == {2}

    together(produce, consume)


@routes("native")
def test_torchs_stream_waits_for_another_librarys_through_dlpack(new_queue):
    queue, warmed, queued = new_queue(), Cue(), Cue()

    def produce():
        tensor = queue.domain.empty(SIZE, "uint8", device="cuda")
        array = Array.from_dlpack(tensor).fill(1)
        queue.put(tensor)
        warmed.wait()
        gate = hold_up(array.stream)
        array.fill(2)
        queue.put(tensor)
        queued.wait()
        gate.set()

    def consume():
        stream = use_new_stream()
        first = torch.from_dlpack(get(queue))
        assert first.is_cuda and values(first) == {1}
        warmed.give()
        second = torch.from_dlpack(get(queue))
        assert stays_busy(stream)
        queued.give()
        assert values(second) == {2}

    together(produce, consume)


@pytest.mark.usefixtures("default_domain")
def test_dlpack_shares_memory_with_torch_in_both_directions():
    def convert():
        domain, own = tensorlease.Domain(), filled(1)
        shared = domain.share(own)
        assert shared.device == "cuda:0" and shared.data_ptr() == own.data_ptr()
        fill(torch.from_dlpack(shared), 2)
        assert values(own) == {2}

        pooled = domain.empty((2, 3), "float16", device="cuda")
        view = torch.from_dlpack(pooled)
        assert (view.shape, view.dtype, view.is_cuda) == ((2, 3), torch.float16, True)
        assert view.data_ptr() == pooled.data_ptr() == domain.share(view).data_ptr()

    alone(convert)
