# SPDX-License-Identifier: Apache-2.0
"""Measures an asyncio receiver's wake and idle cost, and requests with replies."""

import asyncio
import contextlib
import os
import statistics
import time
from functools import partial

import sides
import torch
from processes import Worker, in_new_process
from rows import MICROSECONDS, row
from turns import take_turns

import tensorlease

WAKES = 200
PAUSE = 0.001
"""A receiver is asleep this long after a message, since it spins for 100 µs at most."""
IDLE_SECONDS = 3
CLIENTS = 4
NUMEL = 1024

OURS, BLOCKING, IN_THREAD, PIPE = "get_async", "our get", "get in to_thread", "asyncio on a pipe"


def _queue(name):
    return tensorlease.Domain().queue(f"bench-{os.getpid()}-{name}", temporary=True)


async def _delays(receive):
    return [-await receive() + time.perf_counter() for _ in range(WAKES)]


async def _delays_on_a_pipe(pipe):
    reader = asyncio.StreamReader()
    with open(os.dup(pipe), "rb", buffering=0) as file:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), file
        )
        with contextlib.closing(transport):
            return [-float(await reader.read(32)) + time.perf_counter() for _ in range(WAKES)]


def _median_delay(ends, name):
    queue, pipe = ends
    if name == BLOCKING:
        delays = [-queue.get() + time.perf_counter() for _ in range(WAKES)]
    elif name == PIPE:
        delays = asyncio.run(_delays_on_a_pipe(pipe))
    else:
        receive = queue.get_async if name == OURS else partial(asyncio.to_thread, queue.get)
        delays = asyncio.run(_delays(receive))
    return statistics.median(delays) * 1e6


def _wake_times():
    queue, (readable, writable) = _queue("wake"), os.pipe()

    def trial(name):
        receiver.begin(_median_delay, name)
        for _ in range(WAKES):
            time.sleep(PAUSE)
            if name == PIPE:
                os.write(writable, b"%32.9f" % time.perf_counter())
            else:
                queue.put(time.perf_counter())
        return [receiver.result()]

    with Worker(lambda: (queue, readable)) as receiver:
        return take_turns([OURS, BLOCKING, IN_THREAD, PIPE], 7, trial)[0]


def wake():
    times = in_new_process(_wake_times)
    references = [(name, times[name]) for name in (PIPE, IN_THREAD)]
    return row(times[OURS], times[BLOCKING], BLOCKING, MICROSECONDS, 2, references=references)


async def _idle_percent(coroutines, queue_count):
    queues = [_queue(number) for number in range(queue_count)]
    tasks = [asyncio.create_task(queues[n % queue_count].get_async()) for n in range(coroutines)]
    await asyncio.sleep(0.3)
    before = time.process_time()
    await asyncio.sleep(IDLE_SECONDS)
    used = time.process_time() - before
    if any(task.done() for task in tasks):
        raise AssertionError("a receiver has stopped waiting")
    return used / IDLE_SECONDS * 100


def idle():
    loads = {OURS: (1, 1), "1,000 coroutines on 100 queues": (1000, 100)}
    (used,) = take_turns(
        loads, 3, lambda name: [in_new_process(lambda: asyncio.run(_idle_percent(*loads[name])))]
    )
    ours = used.pop(OURS)
    return row(ours, 100, "one core", "% of a core", 0.002, references=used.items())


class Service:
    """End 0 is the server's. All clients share a queue of requests, and each has one of replies."""

    def __init__(self, make_queue):
        self.requests, *self.replies = (make_queue(number) for number in range(1 + CLIENTS))

    def open(self, index):
        self.client = index - 1
        return self


def _torch_service(make_queue, strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    return Service(lambda _: make_queue())


TORCH = {
    f"torch {kind}, {strategy}": partial(
        _torch_service, getattr(torch.multiprocessing, kind), strategy
    )
    for kind in ("Queue", "SimpleQueue")
    for strategy in ("file_descriptor", "file_system")
}


def serve(end, count):
    for _ in range(CLIENTS * count):
        client, tensor = end.requests.get()
        end.replies[client].put(tensor + 1)


def _check(reply, number):
    if reply[-1].item() != number + 1:
        raise AssertionError(f"reply {number} is wrong")


def ask(end, count):
    for number in range(count):
        end.requests.put((end.client, torch.full((NUMEL,), float(number))))
        _check(end.replies[end.client].get(), number)


def ask_from_asyncio(end, count):
    async def client():
        for number in range(count):
            await end.requests.put_async((end.client, torch.full((NUMEL,), float(number))))
            _check(await end.replies[end.client].get_async(), number)

    asyncio.run(client())


def requests():
    ours, from_asyncio = "ours", "ours, with asyncio clients"
    links = {ours: partial(Service, _queue), **TORCH}
    compared = {name: (link, serve, *[ask] * CLIENTS) for name, link in links.items()}
    compared[from_asyncio] = (links[ours], serve, *[ask_from_asyncio] * CLIENTS)
    rates = {name: CLIENTS / seconds for name, seconds in sides.compare(compared, 16).items()}
    peer = max(TORCH, key=rates.get)
    references = [(from_asyncio, rates[from_asyncio])]
    return row(rates[ours], rates[peer], peer, "/s", 10, "higher", references)


CASES = {"asyncio-wake": wake, "asyncio-idle": idle, "requests": requests}
