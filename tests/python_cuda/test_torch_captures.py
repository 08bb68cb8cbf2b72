# SPDX-License-Identifier: Apache-2.0
"""Tests that torch's CUDA graph captures survive what tensorlease does meanwhile."""

import gc
import threading
import time

import pytest
from on_torch import (
    IS_SIMULATED,
    OURS,
    SETTLING_TIME,
    Cue,
    alone,
    filled,
    get,
    routes,
    together,
    torch,
    values,
)
from support import WAIT_LIMIT, wait_until

import tensorlease
from tensorlease.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("default")

Graph = torch.cuda.CUDAGraph


def capture_a_copy(meanwhile, graph=None):
    """Captures a copy in torch's strictest mode while `meanwhile` runs, and checks its replay."""
    source, target, graph = filled(1), filled(0), graph or Graph()
    graph.tensors = source, target
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            target.copy_(source)
            meanwhile()
            time.sleep(SETTLING_TIME)
        finally:
            graph.capture_end()
    assert values(target) == {0}
    graph.replay()
    assert values(target) == {1}
    return graph


def on_a_thread(function):
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(function()))
    thread.start()
    thread.join(WAIT_LIMIT)
    return outcome.pop()


def holds_nothing():
    return tensorlease.Domain().stats().device_held == tensorlease.Usage(0, 0)


@routes(*OURS)
def test_tensors_may_be_dropped_before_and_during_a_capture_on_any_thread(new_queue):
    queue = new_queue()

    def consume():
        before, during, elsewhere = ([get(queue)] for _ in range(3))
        before.clear()
        graph = capture_a_copy(lambda: (during.clear(), on_a_thread(elsewhere.clear)))
        wait_until(holds_nothing)
        del graph

    together(lambda: [queue.put(filled(value)) for value in range(3)], consume)


@routes(*OURS)
def test_another_thread_may_receive_its_first_tensor_during_a_capture(new_queue):
    queue, received = new_queue(), []

    def consume():
        capture_a_copy(lambda: received.append(on_a_thread(lambda: get(queue))))
        assert values(received[0]) == {7}

    together(lambda: queue.put(filled(7)), consume)


def test_a_training_loop_captures_between_and_among_pinned_batches(default_domain):
    def train():
        rows = torch.arange(8, dtype=torch.int32).repeat_interleave(4096).view(8, -1)
        batches = iter(DataLoader(rows, num_workers=1, pin_memory=True))
        for index in range(4):
            held = [next(batches), next(batches)]
            assert values(held.pop().cuda(non_blocking=True)) == {2 * index + 1}
            capture_a_copy(held.clear)

    alone(train)


def test_torch_compile_captures_while_pinned_batches_are_dropped(default_domain):
    """This backend has the graphs of `mode="reduce-overhead"`, and needs no kernel compiler."""

    def train():
        rows = torch.arange(4, dtype=torch.int32).repeat_interleave(4096).view(4, -1)
        batches = list(DataLoader(rows, num_workers=1, pin_memory=True))
        spares, begin = list(DataLoader(rows, num_workers=1, pin_memory=True)), Graph.capture_begin

        def begin_and_drop(graph, *args, **kwargs):
            begin(graph, *args, **kwargs)
            spares.pop()
            time.sleep(SETTLING_TIME)

        Graph.capture_begin = begin_and_drop
        step = torch.compile(lambda x: x.clone(), backend="cudagraphs")
        for index, batch in enumerate(batches):
            result = step(upload := batch.cuda(non_blocking=True))
            # A kernel copies the graph's inputs, and so does nothing on the simulation.
            assert values(upload if IS_SIMULATED else result) == {index}
        assert len(spares) < len(rows)

    alone(train)


@routes("native", "drop_in")
def test_a_send_from_a_capturing_stream_is_refused_and_loses_nothing(new_queue, default_domain):
    queue, replayed = new_queue(), Cue()

    def produce():
        tensor = filled(7)
        queue.put(tensor)

        def send():
            with pytest.raises(tensorlease.InvalidArgumentError, match="capturing a CUDA graph"):
                queue.put(tensor)

        graph = capture_a_copy(send)
        default_domain.collect()
        queue.put(filled(8))
        graph.replay()
        torch.cuda.synchronize()
        replayed.give()

    def consume():
        replayed.wait()
        assert [values(get(queue)) for _ in range(2)] == [{7}, {8}]

    together(produce, consume)


@routes("drop_in")
def test_a_capture_that_fails_or_never_begins_holds_up_no_release(new_queue):
    queue, failed = new_queue(), Cue()

    def consume():
        tensor, graph = get(queue), Graph()
        with pytest.raises(RuntimeError, match="non-default stream") as never_begun:
            graph.capture_begin()
        with pytest.raises(RuntimeError, match="captur") as broken:
            capture_a_copy(torch.cuda.synchronize, graph)
        del tensor
        gc.collect()
        wait_until(holds_nothing)
        failed.give()
        del never_begun, broken

    together(lambda: (queue.put(filled(1)), failed.wait()), consume)
