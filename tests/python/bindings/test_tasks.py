# SPDX-License-Identifier: Apache-2.0
"""Tests `Queue.take`, and senders that take a dead sender's place."""

import asyncio
import itertools
import math
import os
import random
import signal
import threading
import time
from queue import Empty

import numpy as np
import pytest
import torch
from interrupting import interrupt
from support import WAIT_LIMIT, die, finish, kill, run, start, wait_until

import tensorlease


def die_in_a_task(queue):
    with queue.take(WAIT_LIMIT):
        die()


def test_a_block_that_ends_finishes_its_task(domain, queue):
    sent = domain.zeros(4, torch.float32)
    queue.put({"x": sent, "y": np.arange(3)})
    with queue.take() as task:
        assert task["x"].data_ptr() == sent.data_ptr()
        assert (queue.qsize(), domain.stats().queues[0].taken) == (0, 1)
        with pytest.raises(ValueError, match="read-only"):
            task["y"] += 1
    with pytest.raises(Empty):
        queue.take(0)
    assert task["y"].tolist() == [0, 1, 2]


def test_a_dead_takers_task_comes_again(queue):
    queue.put(torch.arange(5))
    finish(start(die_in_a_task, queue), -signal.SIGKILL)
    again = queue.take(WAIT_LIMIT)
    with again as task:
        assert (again.attempt, task.tolist()) == (2, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("receive", [tensorlease.Queue.take, tensorlease.Queue.get, next])
def test_a_task_that_always_fails_is_reported(domain, queue, receive, capfd):
    queue.put({"x": torch.ones(2)})
    queue.put("next")
    for _ in range(3):
        with pytest.raises(KeyError), queue.take(0) as task:
            task["missing"]
    with pytest.raises(tensorlease.TaskError, match='queue "queue" was taken 3 times') as raised:
        receive(queue)
    assert raised.value.task["x"].tolist() == [1, 1]
    assert "gives up a task" in capfd.readouterr().err
    assert (queue.get_nowait(), domain.stats().queues[0].failed) == ("next", 1)
    del raised, task


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_task_that_cannot_be_unpickled_is_reported(domain):
    queue = domain.queue("q", max_attempts=1)
    queue.put(Unreadable())
    with pytest.raises(ValueError, match="not a number"):
        queue.take(0)
    with pytest.raises(tensorlease.TaskError) as raised:
        queue.take(0)
    assert raised.value.task is None
    assert "not a number" in str(raised.value.__cause__)


def test_a_task_that_is_never_entered_keeps_its_attempts(queue):
    queue.put(None)
    assert [queue.take(0).attempt for _ in range(5)] == [1] * 5
    task = queue.take(0)
    with task as nothing:
        assert nothing is None
    with pytest.raises(tensorlease.InvalidArgumentError, match="entered before"), task:
        pass
    assert queue.empty()


def test_the_stream_ends_after_the_last_task(queue):
    queue.put(1)
    queue.close()
    with queue.take(), pytest.raises(tensorlease.ClosedError):
        queue.take(WAIT_LIMIT)
    assert queue.ended()


def test_a_coroutine_takes_a_dead_takers_task_and_returns_it_when_cancelled(domain, queue):
    def linger():
        with queue.take(WAIT_LIMIT):
            time.sleep(WAIT_LIMIT)

    async def work(begun):
        with await queue.take_async(WAIT_LIMIT) as task:
            begun.set_result(task)
            await asyncio.sleep(WAIT_LIMIT)

    async def main():
        begun = asyncio.get_running_loop().create_future()
        worker = asyncio.create_task(work(begun))
        await asyncio.sleep(0.01)
        kill(taker)
        assert await asyncio.wait_for(begun, WAIT_LIMIT) == "task"
        worker.cancel()

    queue.put("task")
    taker = start(linger)
    wait_until(lambda: domain.stats().queues[0].taken)
    asyncio.run(main())
    assert tensorlease.wait([queue], 0) == [queue]
    assert queue.take(0).attempt == 3


def test_a_reported_task_costs_a_batch_nothing(domain):
    queue = domain.queue("q", max_attempts=1)
    for word in "good", "bad", "later":
        queue.put(word)
    good = queue.take(0)
    with pytest.raises(KeyError), queue.take(0):
        raise KeyError
    del good
    received = []
    while not queue.empty():
        try:
            received += queue.get_many(10)
        except tensorlease.TaskError as error:
            received.append(error.task.upper())
    assert sorted(received) == ["BAD", "good", "later"]


def test_an_interrupted_take_loses_nothing(domain):
    def interrupt_at_each_moment():
        queue = domain.queue("q", max_attempts=2)
        done = []

        def work():
            with queue.take(0) as task:
                done.append(task[0].item())

        for moment in itertools.count(1):
            queue.put((torch.tensor(moment), random.Random(0)))
            _, came = interrupt(moment, work)
            if not queue.empty():
                work()
            assert done[-1:] == [moment]
            assert (queue.qsize(), domain.stats().queues[0].taken) == (0, 0)
            if not came:
                break
        assert moment > 2

    run(interrupt_at_each_moment)


class InterruptsOnce:
    pending = True

    def __reduce__(self):
        return self.rebuild, ()

    @classmethod
    def rebuild(cls):
        if cls.pending:
            cls.pending = False
            raise KeyboardInterrupt
        return "rebuilt"


def test_take_gets_what_an_interrupted_get_gave_back(domain, queue):
    def interrupted_then_killed():
        with pytest.raises(KeyboardInterrupt):
            queue.get(timeout=WAIT_LIMIT)
        die_in_a_task(queue)

    queue.put((InterruptsOnce(), torch.ones(3)))
    finish(start(interrupted_then_killed), -signal.SIGKILL)
    with pytest.raises(KeyboardInterrupt):
        queue.take(WAIT_LIMIT)
    again = queue.take(0)
    with again as (word, ones):
        assert (again.attempt, word, ones.tolist()) == (2, "rebuilt", [1, 1, 1])


def test_threaded_takers_that_are_killed_lose_no_task(domain):
    count = 400
    queue = domain.queue("q", capacity=math.inf, max_attempts=1000)
    done = domain.zeros(count, np.int64)

    def take_all():
        while True:
            try:
                with queue.take(WAIT_LIMIT) as task:
                    time.sleep(0.002)
                    done[task[0]] = task[1]
            except tensorlease.ClosedError:
                return

    def work():
        other = threading.Thread(target=take_all)
        other.start()
        take_all()
        other.join(WAIT_LIMIT)

    for number in range(count):
        queue.put(np.array([number, number + 1]))
    queue.close()
    rng, survivor = random.Random(0), start(work)
    for _ in range(10):
        victim = start(work)
        time.sleep(rng.uniform(0, 0.02))
        victim.kill()
        victim.join(WAIT_LIMIT)
    finish(survivor)
    assert done.tolist() == list(range(1, count + 1))


@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_restarted_sender_goes_on_with_the_stream(domain, kind):
    sink = getattr(domain, kind)("s", senders=1, restart_timeout=math.inf)
    source = sink if kind == "queue" else sink.subscribe()

    def send_and_linger():
        sink.put("killed")
        time.sleep(WAIT_LIMIT)

    def send_and_finish():
        sink.put("finished")
        sink.finish_sending()

    first = start(send_and_linger)
    assert source.get(timeout=WAIT_LIMIT) == "killed"
    with pytest.raises(tensorlease.LimitError):
        sink.begin_sending()
    kill(first)
    with pytest.raises(Empty):
        source.get(timeout=0.05)
    run(send_and_finish)
    assert source.get(timeout=WAIT_LIMIT) == "finished"
    with pytest.raises(tensorlease.ClosedError):
        source.get(timeout=WAIT_LIMIT)


def test_a_sender_that_drops_its_queue_may_be_restarted(domain):
    domain.queue("s", senders=1, restart_timeout=math.inf).put(1)
    queue = domain.queue("s")
    assert (queue.get(), queue.ended()) == (1, False)
    run(queue.finish_sending)
    assert queue.ended()


def test_a_sender_that_comes_too_late_is_told_why(domain):
    queue = domain.queue("s", senders=1)
    run(lambda: (queue.begin_sending(), os._exit(0)))
    assert queue.ended()
    with pytest.raises(tensorlease.ClosedError, match="restart timeout"):
        queue.put(1)


@pytest.mark.parametrize(
    "options",
    [{"max_attempts": 0}, {"max_attempts": -1}, {"restart_timeout": -1}, {"max_attempts": 1 << 16}],
)
def test_bad_options_are_refused(domain, options):
    with pytest.raises(tensorlease.InvalidArgumentError, match=r"max_attempts|restart timeout"):
        domain.queue("q", **options)
