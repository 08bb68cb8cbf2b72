# SPDX-License-Identifier: Apache-2.0
"""Defines what the two ends of a transport send, and measures it.

Data is written and checked by contiguous copies alone, since the simulation runs no torch kernel.
"""

import collections
import contextlib
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pairs
import simulation
import torch
from turns import interleave

SMALL = (1024,)
WIDTH = 256
# These are a weight and a bias for each of the six parts of a transformer's layer.
LAYER = [
    shape
    for weight in [(1,), (3, 1), (1, 1), (1,), (4, 1), (1, 4)]
    for shape in (tuple(WIDTH * n for n in weight), (WIDTH * weight[0],))
]
STATE_DICT = {
    f"layers.{layer}.part{index // 2}.{'bias' if index % 2 else 'weight'}": shape
    for layer in range(25)
    for index, shape in enumerate(LAYER)
}


def _write(tensor, value):
    tensor.copy_(torch.full(tensor.shape, value, dtype=torch.int32))


def _check(tensor, shape, value):
    if not (tensor.is_cuda and tensor.shape == shape and bool((tensor.cpu() == value).all())):
        raise AssertionError(f"a tensor did not arrive on the GPU with the value {value}")


class Exchange:
    """An end keeps each message until the next arrives, which lets torch keep its memory open."""

    HOPS = 2
    """A repetition is this many messages of tensors."""

    def __init__(self, end):
        self.end, self.received = end, None
        self.mine = self.allocate()
        self._round = 0

    def prepare(self):
        """Gives this end's tensors values that no other round or end has."""
        self._round += 1
        self.write(self._value(self.end.goes_first))
        torch.cuda.synchronize()

    def _value(self, goes_first):
        return 1000 * (2 * self._round + goes_first)

    def run(self, count):
        """Returns when the repetitions began, and when their work on the GPU ended."""
        began = time.monotonic()
        send, receive, message = self.end.send, self.end.receive, self.message
        if self.end.goes_first:
            for _ in range(count):
                send(message())
                self.received = receive()
        else:
            for _ in range(count):
                self.received = receive()
                send(message())
        torch.cuda.synchronize()
        return began, time.monotonic()

    def verify(self):
        self.check(self._value(not self.end.goes_first))

    def drop_received(self):
        self.received = None
        torch.cuda.synchronize()

    def drop_mine(self):
        """Torch removes its files in /dev/shm only once its sent tensors have been collected."""

        def drop():
            self.mine = None
            gc.collect()
            torch.cuda.ipc_collect()

        # Torch frees a tensor by a recursion as deep as the number of times that it was sent.
        threading.stack_size(256 << 20)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(drop).result()


class SameTensor(Exchange):
    """Each end sends its own tensor, since torch cannot forward a CUDA tensor that it received."""

    def allocate(self):
        return self.end.empty(SMALL)

    def write(self, value):
        _write(self.mine, value)

    def message(self):
        return self.mine

    def check(self, value):
        _check(self.received, SMALL, value)


class NewTensors(SameTensor):
    def message(self):
        return self.end.empty(SMALL).copy_(self.mine)


class StateDict(Exchange):
    """The first end sends the dict, and the second answers with None."""

    HOPS = 1

    def allocate(self):
        if not self.end.goes_first:
            return None
        return collections.OrderedDict((k, self.end.empty(v)) for k, v in STATE_DICT.items())

    def write(self, value):
        for index, tensor in enumerate((self.mine or {}).values()):
            _write(tensor, value + index)

    def message(self):
        return self.mine

    def check(self, value):
        if not self.end.goes_first:
            for index, (name, shape) in enumerate(STATE_DICT.items()):
                _check(self.received[name], shape, value + index)


@contextlib.contextmanager
def _started(transports, exchange):
    """Starts all the pairs before it uses any, so that they start CUDA at the same time."""
    with contextlib.ExitStack() as stack:
        both = {k: stack.enter_context(pairs.pair(v, exchange)) for k, v in transports.items()}
        yield both
        for call in both.values():
            call(Exchange.drop_received)
            call(Exchange.drop_mine)


def _time(call, count):
    call(Exchange.prepare)
    (began, first_ended), (_, second_ended) = call(Exchange.run, count)
    call(Exchange.verify)
    return (max(first_ended, second_ended) - began) / count


def times(transports, exchange, least, rounds):
    """Returns each transport's median seconds for a message."""
    with _started(transports, exchange) as both:
        timers = {name: partial(_time, call) for name, call in both.items()}
        return {k: v / exchange.HOPS for k, v in interleave(timers, least, rounds).items()}


def _count_calls(exchange, count):
    before = simulation.calls()
    exchange.run(count)
    # The background threads finish their work, whose calls count too.
    time.sleep(0.05)
    return simulation.calls() - before - collections.Counter(cuCtxSynchronize=1)


def driver_calls(transports, exchange, count):
    """Returns how often each transport makes each driver call for a message, at both ends."""
    counted = {}
    with _started(transports, exchange) as both:
        for name, call in both.items():
            _time(call, count)
            first, second = call(_count_calls, count)
            call(Exchange.verify)
            counted[name] = {k: v / count / exchange.HOPS for k, v in (first + second).items()}
    return counted
