# SPDX-License-Identifier: Apache-2.0
"""Tests the calls for asyncio: waking, timeouts, cancellation, fairness, loops and deaths."""

import asyncio
import contextlib
import gc
import itertools
import math
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, Full

import numpy as np
import pytest
from interrupting import Sweep
from support import WAIT_LIMIT, die, finish, kill, run, run_script, start, wait_until

import tensorlease
from tensorlease._native import _Bell

CHECK_SECONDS = _Bell.CHECK_SECONDS


@pytest.fixture(autouse=True)
def without_checks(monkeypatch):
    """Turns the periodic check off, so that it cannot hide a lost wake."""
    monkeypatch.setattr(_Bell, "CHECK_SECONDS", 10 * WAIT_LIMIT)


@pytest.fixture
def with_checks(monkeypatch, without_checks):
    monkeypatch.setattr(_Bell, "CHECK_SECONDS", CHECK_SECONDS)


def complete(coroutine):
    async def within_limit():
        failures = []
        asyncio.get_running_loop().set_exception_handler(lambda _, about: failures.append(about))
        async with asyncio.timeout(WAIT_LIMIT):
            result = await coroutine
        assert failures == []
        return result

    return asyncio.run(within_limit())


async def waiting(coroutine):
    """Returns a task that has begun to wait."""
    task = asyncio.ensure_future(coroutine)
    for _ in range(4):
        await asyncio.sleep(0)
    assert not task.done()
    return task


async def woken(coroutine, action, *args):
    """Returns the result of a call that waits until a child process has run `action`."""
    task = await waiting(coroutine)
    run(action, *args)
    return await task


async def collect(source):
    return [item async for item in source]


def descriptors():
    gc.collect()  # Earlier tests may have left domains to the collector.
    return len(os.listdir("/proc/self/fd"))


def test_each_call_is_woken_by_another_process(domain, catalog):
    queue, topic = domain.queue("queue", capacity=1), domain.topic("topic", capacity=1)

    async def main():
        threads = threading.active_count()
        assert (await woken(queue.get_async(), queue.put, np.arange(3))).tolist() == [0, 1, 2]
        await queue.put_async("first")
        await woken(queue.put_async(None), queue.get)
        assert await queue.get_async() is None

        subscribers = await waiting(topic.wait_for_subscribers_async(1))
        with topic.subscribe() as subscription:
            assert await subscribers
            assert not (await woken(subscription.get_async(), topic.put, np.ones(3))).flags["W"]
            await topic.put_async(1)
            second = await waiting(topic.put_async(2))
            assert [await subscription.get_async() for _ in range(2)] == [1, 2]
            await second

        version, value = await woken(catalog.wait_async("entry"), catalog.publish, "entry", "old")
        assert await catalog.wait_async("entry") == (version, value) == (version, "old")
        newer = await woken(catalog.wait_async("entry", version), catalog.publish, "entry", "new")
        assert newer == (version + 1, "new")
        assert threading.active_count() == threads

    complete(main())


def test_requests_and_replies_lose_no_wake(domain):
    requests, replies = domain.queue("requests", capacity=1), domain.queue("replies", capacity=1)

    async def echo():
        async for number in requests:
            await replies.put_async(number)
        replies.close()

    async def send():
        for number in range(2000):
            await requests.put_async(number)
        requests.close()

    async def main():
        return await asyncio.gather(collect(replies), send())

    server = start(lambda: complete(echo()))
    assert complete(main())[0] == list(range(2000))
    finish(server)


def test_timeouts_raise_as_the_blocking_calls_do(domain, catalog):
    queue, topic = domain.queue("queue", capacity=1), domain.topic("topic")

    async def main(timeout):
        began = time.monotonic()
        with pytest.raises(Empty):
            await queue.get_async(timeout)
        await queue.put_async("kept", timeout)
        with pytest.raises(Full):
            await queue.put_async("refused", timeout)
        assert await queue.get_async(timeout) == "kept"
        with pytest.raises(tensorlease.DeadlineError, match=f"'entry' .* within {timeout} s"):
            await catalog.wait_async("entry", timeout=timeout)
        assert await topic.wait_for_subscribers_async(1, timeout) is False
        assert time.monotonic() - began >= 4 * timeout

    for timeout in -1, 0, 0.01:
        complete(main(timeout))


def test_bad_arguments_are_refused(domain, queue, catalog):
    queue.put("kept")
    for call, error in [
        (queue.get_async(math.nan), ValueError),
        (queue.put_async(1, "soon"), TypeError),
        (queue.put_async(threading.Lock()), TypeError),
        (catalog.wait_async(""), tensorlease.InvalidArgumentError),
        (catalog.wait_async("entry", -1), tensorlease.InvalidArgumentError),
        (domain.topic("topic").wait_for_subscribers_async(10**6), tensorlease.InvalidArgumentError),
    ]:
        with pytest.raises(error):
            complete(call)
    assert queue.get_many(9) == ["kept"]


def test_closing_ends_every_wait(domain):
    empty, full = domain.queue("empty"), domain.queue("full", capacity=1)
    topic = domain.topic("topic")
    full.put(1)

    async def main():
        readers = [await waiting(collect(empty)) for _ in range(3)]
        with pytest.raises(tensorlease.ClosedError):
            await woken(empty.get_async(), empty.close)
        assert await asyncio.gather(*readers) == [[], [], []]
        with pytest.raises(tensorlease.ClosedError):
            await woken(full.put_async(2), full.close)
        assert await collect(full) == [1]

        subscription = topic.subscribe()
        reader = await waiting(collect(subscription))
        subscription.close()
        assert await reader == []
        assert await woken(topic.wait_for_subscribers_async(1), topic.close) is False

    complete(main())


class Raises:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        return fail, (self.error,)


def fail(error):
    raise error


@pytest.mark.parametrize("error", [ValueError, Empty, tensorlease.ClosedError])
def test_an_error_of_unpickling_reaches_the_receiver(queue, error):
    queue.put(Raises(error))
    queue.put("next")
    with pytest.raises(error):
        complete(collect(queue))
    assert complete(queue.get_async()) == "next"


def test_a_closed_error_of_the_last_message_is_not_taken_for_the_end(queue):
    queue.put(Raises(tensorlease.ClosedError))
    queue.close()
    with pytest.raises(tensorlease.ClosedError):
        complete(collect(queue))
    assert complete(collect(queue)) == []


async def by_wait_for(call, seconds):
    return await asyncio.wait_for(call, seconds)


async def by_timeout(call, seconds):
    async with asyncio.timeout(seconds):
        return await call


async def by_cancel(call, seconds):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(seconds)
    task.cancel()
    await asyncio.wait([task])
    if task.cancelled():
        raise TimeoutError
    return task.result()


@pytest.mark.parametrize("limited", [by_wait_for, by_timeout, by_cancel])
def test_cancellation_loses_and_repeats_nothing(domain, limited):
    queue, count = domain.queue("queue", capacity=1), 200

    async def insist(calls, seed):
        """Repeats each call until it is not cancelled."""
        chance, results, cancelled = random.Random(seed), [], 0
        for call in calls:
            if chance.random() < 0.1:
                await asyncio.sleep(0.003)
            for attempt in itertools.count():
                with contextlib.suppress(TimeoutError):
                    results.append(await limited(call(), chance.choice([0, 1e-5, 1e-3])))
                    cancelled += attempt
                    break
        assert cancelled > 0
        return results

    puts = [lambda number=number: queue.put_async(number) for number in range(count)]
    sender = start(lambda: complete(insist(puts, 1)))
    assert complete(insist([queue.get_async] * count, 2)) == list(range(count))
    finish(sender)
    assert queue.empty()


def test_a_cancelled_waiter_leaves_the_message_to_the_next(queue):
    async def main():
        first, second = [await waiting(queue.get_async()) for _ in range(2)]
        queue.put("only")
        first.cancel()
        assert await second == "only"
        assert first.cancelled()

    complete(main())


def test_a_signal_handler_that_raises_loses_and_repeats_nothing(queue):
    async def attempts():
        def step(coroutine):
            try:
                while True:
                    coroutine.send(None)
            except StopIteration as stop:
                return stop.value

        async def use(received, number):
            await queue.put_async(number)
            received += ["sent"]
            received += [await queue.get_async()]

        await queue.put_async(None)
        await queue.get_async()
        for number, sweep in enumerate(Sweep()):
            received = []
            with contextlib.closing(use(received, number)) as coroutine:
                sweep.attempt(lambda: step(coroutine))
            received += [queue.get() for _ in range(queue.qsize())]
            assert received in ([], ["sent", number])

    run(lambda: complete(attempts()))


class Counted:
    reductions = 0

    def __reduce__(self):
        Counted.reductions += 1
        return str, ("counted",)


def test_put_async_copies_once_and_before_it_waits(domain):
    queue, array = domain.queue("queue", capacity=1), np.zeros(4)

    async def main():
        queue.put("first")
        sending = await waiting(queue.put_async((Counted(), array)))
        array[:] = 1
        for _ in range(3):  # Another sender takes the room each time.
            queue.put(queue.get())
            await asyncio.sleep(0.001)
        assert queue.get() == "first"
        await sending

    complete(main())
    text, received = queue.get()
    assert (text, received.tolist(), Counted.reductions) == ("counted", [0] * 4, 1)


def test_a_large_copy_is_left_to_the_executor(domain, queue):
    class Executor(ThreadPoolExecutor):
        jobs = 0

        def submit(self, *job):
            self.jobs += 1
            return super().submit(*job)

    async def main():
        asyncio.get_running_loop().set_default_executor(executor := Executor(1))
        large = np.arange(9 << 17)
        for array, jobs in (large[:1000], 0), (domain.copy(large), 0), (large, 1):
            await queue.put_async({"array": array})
            assert np.array_equal(queue.get()["array"], array)
            assert executor.jobs == jobs

    complete(main())


def test_coroutines_are_served_in_order_with_one_descriptor(domain):
    queue = domain.queue("queue", capacity=8)

    async def main():
        before = descriptors()
        readers = [asyncio.create_task(queue.get_async()) for _ in range(500)]
        await waiting(readers[-1])
        assert descriptors() == before + 1
        await asyncio.gather(*map(queue.put_async, range(500)))
        assert await asyncio.gather(*readers) == list(range(500))

        workers = [await waiting(collect(queue)) for _ in range(4)]
        for number in range(8):
            queue.put(number)
        queue.close()
        assert await asyncio.gather(*workers) == [[0, 4], [1, 5], [2, 6], [3, 7]]

    complete(main())


def test_a_put_that_lets_the_loop_run_is_not_overtaken(domain, queue):
    cues = domain.queue("cues")
    cues.put(None)

    async def main():
        first = asyncio.create_task(queue.put_async("first"))
        time.sleep(0.002)  # The next call of each task lets the loop run.
        await cues.get_async()
        await queue.put_async("second")
        await first

    complete(main())
    assert queue.get_many(2) == ["first", "second"]


def test_a_receiver_that_never_waits_lets_the_loop_run(queue):
    async def main():
        other = asyncio.create_task(asyncio.sleep(0.01))
        queue.put(None)
        deadline = time.monotonic() + WAIT_LIMIT
        async for _ in queue:
            assert time.monotonic() < deadline
            if other.done():
                break
            queue.put(None)

    complete(main())


def test_a_sender_that_is_stopped_in_a_topic_does_not_hold_the_loop_up(domain):
    topic = domain.topic("topic", policy="latest")
    child = start(lambda: any(map(topic.put, itertools.count())))

    def is_caught():
        os.kill(child.pid, signal.SIGCONT)
        time.sleep(0.001)
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        return not tensorlease._native._Watch.to_send(topic).is_ready()

    wait_until(is_caught)
    complete(woken(topic.put_async(None), os.kill, child.pid, signal.SIGCONT))
    kill(child)


def test_only_the_bells_of_the_channel_ring(domain, queue):
    other = domain.queue("other")
    watch = tensorlease._native._Watch.to_receive(queue)
    # Bells whose numbers are 64 apart share a bit.
    bells = [_Bell(watch) for _ in range(70)]
    assert not any(bell.arm(watch) for bell in (bells[1], bells[69]))
    other.put(1)
    assert tensorlease.wait(bells, 0) == []
    queue.put(1)
    assert tensorlease.wait(bells, 0) == [bells[number] for number in (1, 5, 65, 69)]
    assert queue.get() == other.get()


def test_bells_that_nobody_reads_hold_up_no_sender_and_no_other_bell(queue):
    watch = tensorlease._native._Watch.to_receive(queue)
    *unread, bell = (_Bell(watch) for _ in range(60))
    for _ in range(30):
        for each in *unread, bell:
            each.arm(watch)
        queue.put(None)
        assert tensorlease.wait([bell], 0) == [bell]
        assert bell.drain()
        queue.get()


def test_loops_in_several_threads_share_a_queue(queue):
    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(lambda: complete(collect(queue))) for _ in range(3)]
        for number in range(1000):
            queue.put(number, timeout=WAIT_LIMIT)
        queue.close()
    assert sorted(number for reader in readers for number in reader.result()) == list(range(1000))


def test_a_closed_loop_keeps_no_descriptor_and_takes_no_message(queue):
    before = descriptors()
    for _ in range(3):
        abandoned = complete(waiting(queue.get_async()))
        assert abandoned.cancelled()
        del abandoned
        assert complete(woken(queue.get_async(), queue.put, 1)) == 1
    assert descriptors() == before


@pytest.mark.usefixtures("with_checks")
def test_a_loop_that_no_longer_waits_keeps_neither_the_channel_nor_its_socket(domain):
    async def main():
        before = descriptors()
        with pytest.raises(Empty):
            await domain.queue("brief", temporary=True).get_async(0.01)
        gc.collect()
        assert domain.find_queue("brief") is None
        while descriptors() != before:
            await asyncio.sleep(0.01)

    complete(main())


def test_a_resumed_task_can_drop_its_channel_at_once(domain):
    async def main():
        queue = domain.queue("brief", temporary=True)
        asyncio.get_running_loop().call_later(0.01, lambda: domain.queue("brief").put(1))
        assert await queue.get_async() == 1
        del queue
        assert domain.find_queue("brief") is None

    complete(main())


def test_a_child_that_is_forked_during_a_wait_has_a_loop_of_its_own(domain, queue):
    to_child = domain.queue("to child")

    async def child():
        task = await waiting(to_child.get_async())
        queue.put("ready")
        await queue.put_async(await task)

    async def main():
        task = await waiting(queue.get_async())
        process = start(lambda: complete(child()))
        assert await task == "ready"
        await to_child.put_async("echo")
        assert await queue.get_async() == "echo"
        finish(process)

    complete(main())


@pytest.mark.usefixtures("with_checks")
def test_waits_go_on_when_the_program_closes_their_sockets(domain, queue, tmp_path):
    async def main():
        task = await waiting(queue.get_async())
        bell = int(min(os.listdir("/proc/self/fd"), key=is_not_a_bell))
        with open(tmp_path / "own", "wb+", buffering=0) as own:
            own.write(b"mine")
            own.seek(0)
            os.dup2(own.fileno(), bell)
        await asyncio.sleep(1.5 * CHECK_SECONDS)
        queue.put("found")
        assert await task == "found"
        assert os.read(bell, 9) == b"mine"

    def is_not_a_bell(number):
        with contextlib.suppress(OSError), open("/proc/net/unix") as sockets:
            inode = str(os.fstat(int(number)).st_ino)
            return not any(inode in row.split() and "tensorlease-bell/" in row for row in sockets)
        return True

    def send_without_descriptors():
        os.closerange(3, 1024)
        queue.put("sent")
        os._exit(0)

    run(lambda: complete(main()))
    _Bell.CHECK_SECONDS = 10 * WAIT_LIMIT
    assert complete(woken(queue.get_async(), send_without_descriptors)) == "sent"


def test_a_domain_at_a_path_wakes_through_socket_files_and_reuses_them(tmp_path):
    queue = tensorlease.Domain(tmp_path / "d").queue("queue")

    async def wait_and_die():
        await waiting(queue.get_async())
        die()

    for _ in range(2):
        finish(start(lambda: complete(wait_and_die())), -signal.SIGKILL)
        assert sorted(os.listdir(tmp_path)) == ["d", "d@b0"]
    assert complete(woken(queue.get_async(), queue.put, "woken")) == "woken"
    gc.collect()
    assert os.listdir(tmp_path) == ["d"]


@pytest.mark.usefixtures("with_checks")
def test_deaths_end_a_stream_and_make_room(domain):
    queue, topic = domain.queue("queue", senders=1), domain.topic("topic", capacity=1)

    def hold_up():
        with topic.subscribe():
            queue.put("last")
            time.sleep(WAIT_LIMIT)

    async def main():
        child = start(hold_up)
        assert await queue.get_async() == "last"
        await topic.put_async(1)
        tasks = await waiting(collect(queue)), await waiting(topic.put_async(2))
        kill(child)
        assert await asyncio.gather(*tasks) == [[], None]

    complete(main())


@pytest.mark.usefixtures("with_checks")
def test_killed_senders_and_waiters_keep_no_message_from_a_subscriber(domain):
    topic, chance = domain.topic("topic", capacity=2), random.Random(1)
    sent = domain.zeros(1, np.int64)

    async def send():
        for number in itertools.count(1):
            await topic.put_async(number)
            sent[0] = number

    async def main(subscription):
        for _ in range(12):
            sent[0] = 0
            reader = start(lambda: complete(collect(topic.subscribe())))
            sender = start(lambda: complete(send()))
            count = chance.randrange(1, 200)
            received = [await subscription.get_async() for _ in range(count)]
            kill(reader)
            kill(sender)
            marking_the_end = asyncio.create_task(topic.put_async(None))
            while (number := await subscription.get_async()) is not None:
                received.append(number)
            await marking_the_end
            assert received == list(range(1, len(received) + 1))
            assert len(received) - sent[0] in (0, 1)

    with topic.subscribe() as subscription:
        complete(main(subscription))


def test_the_import_loads_no_asyncio_and_ctrl_c_ends_a_wait():
    output = run_script("""
        import os, signal, sys, threading, tensorlease
        print("asyncio" in sys.modules, threading.active_count())
        import asyncio
        queue = tensorlease.Domain().queue("queue")
        async def main():
            asyncio.get_running_loop().call_later(0.02, os.kill, os.getpid(), signal.SIGINT)
            await queue.get_async()
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            queue.put("usable")
        print(asyncio.run(queue.get_async()))
    """)
    assert output.split() == ["False", "1", "usable"]
