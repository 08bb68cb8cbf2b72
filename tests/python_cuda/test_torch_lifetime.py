# SPDX-License-Identifier: Apache-2.0
"""Tests torch's CUDA tensors when their producer or their consumer goes first."""

import threading

import pytest
from driver import hold_up
from on_torch import (
    IN_PLACE,
    SETTLING_TIME,
    SIZE,
    Cue,
    alone,
    filled,
    get,
    launch,
    pinned,
    routes,
    stays_busy,
    together,
    torch,
    values,
)
from support import finish, kill, run_script, wait_until

import tensorlease

pytestmark = pytest.mark.filterwarnings("default")

endings = pytest.mark.parametrize("ending", ["exits", "is_killed"])


class Producer:
    """A child that runs `body`, and then lives until it is told to exit or is killed."""

    def __init__(self, body):
        self._has_sent, self._may_exit = Cue(), Cue()
        self._child = launch(lambda: (body(), self._has_sent.give(), self._may_exit.wait()))

    def end(self, ending):
        self._has_sent.wait()
        if ending == "is_killed":
            return kill(self._child)
        self._may_exit.give()
        return finish(self._child)


def all_memory_returns():
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() == 0


@routes("native", *IN_PLACE)
def test_what_the_producer_drops_is_kept_until_the_consumer_drops_it(new_queue):
    queue, count, sent = new_queue(), 20, Cue()

    def produce():
        for number in range(count):
            queue.put(filled(number, 1 << 16))
        torch.cuda.empty_cache()
        others = [filled(-1, 1 << 16) for _ in range(count)]
        sent.give()
        del others
        wait_until(all_memory_returns)

    def consume():
        sent.wait()
        kept = [get(queue) for _ in range(count)]
        assert [values(tensor) for tensor in kept] == [{number} for number in range(count)]

    together(produce, consume)


@endings
@routes("native")
def test_a_pool_tensor_outlives_its_producer(new_queue, ending):
    queue = new_queue()

    def produce():
        queue.put(filled(4))
        torch.cuda.synchronize()

    def consume():
        assert values(get(queue)) == {4}

    Producer(produce).end(ending)
    alone(consume)


@routes("native")
def test_a_producer_that_exits_first_finishes_its_queued_work(new_queue):
    queue = new_queue()

    def produce():
        tensor, twos = queue.domain.copy(filled(1)), filled(2)
        queue.put(tensor)
        gate = hold_up(torch.cuda.current_stream().cuda_stream)
        queue.put(tensor.copy_(twos))
        assert not torch.cuda.current_stream().query()
        opener = threading.Timer(3 * SETTLING_TIME, gate.set)
        opener.daemon = True
        opener.start()

    def consume():
        get(queue)
        assert values(get(queue)) == {2}

    alone(produce)
    alone(consume)


@endings
@routes("drop_in", "drop_in-expandable")
def test_a_tensor_in_a_dead_producers_own_memory_is_refused(new_queue, ending):
    queue = new_queue()

    def consume():
        with pytest.raises(tensorlease.ProducerGoneError):
            get(queue)

    Producer(lambda: queue.put(filled(4))).end(ending)
    alone(consume)


@endings
@routes("drop_in-expandable")
def test_an_expandable_segment_that_has_arrived_outlives_its_producer(new_queue, ending):
    queue, arrived, ended = new_queue(), Cue(), Cue()

    def consume():
        tensor = get(queue)
        assert values(tensor) == {4}
        arrived.give()
        ended.wait()
        assert values(tensor) == {4}

    producer, consumer = Producer(lambda: queue.put(filled(4))), launch(consume)
    arrived.wait()
    producer.end(ending)
    ended.give()
    finish(consumer)


@routes("native", "drop_in-expandable")
def test_a_stream_that_waits_for_a_killed_producer_goes_on(new_queue):
    queue, warmed, waiting = new_queue(), Cue(), Cue()

    def produce():
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        queue.put(tensor := filled(1))
        warmed.wait()
        hold_up(stream.cuda_stream)
        queue.put(tensor)

    def consume():
        host, stream = pinned(), torch.cuda.current_stream()
        host.copy_(first := get(queue))
        warmed.give()
        host.copy_(second := get(queue), non_blocking=True)
        assert stays_busy(stream)
        waiting.give()
        wait_until(stream.query)
        assert values(filled(5)) == {5}
        del first, second

    producer, consumer = Producer(produce), launch(consume)
    waiting.wait()
    producer.end("is_killed")
    finish(consumer)


@routes("drop_in", "drop_in-expandable")
def test_a_killed_consumer_gives_the_producer_its_memory_back(new_queue):
    queue, holding, checked = new_queue(), Cue(), Cue()

    def produce():
        queue.put(filled(4))
        holding.wait()
        assert torch.cuda.memory_allocated() == 4 * SIZE
        checked.give()
        wait_until(all_memory_returns)

    def consume():
        tensor = get(queue)
        assert values(tensor) == {4}
        holding.give()
        Cue().wait()

    producer, consumer = launch(produce), launch(consume)
    checked.wait()
    kill(consumer)
    finish(producer)


def test_an_interpreter_exits_cleanly_with_tensors_held_and_in_flight():
    script = """
        import torch, tensorlease, tensorlease.multiprocessing as mp

        native, drop_in = tensorlease.Domain().queue("exit", temporary=True), mp.Queue()
        held = []
        for queue in native, drop_in:
            for _ in range(3):
                queue.put(torch.arange(4).cuda())
            held.append(queue.get(timeout=60))
            print(queue.get(timeout=60).tolist())
    """
    assert run_script(script, PYTHONWARNINGS="ignore") == "[0, 1, 2, 3]\n" * 2
