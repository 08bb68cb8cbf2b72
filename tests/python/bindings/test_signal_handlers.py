# SPDX-License-Identifier: Apache-2.0
"""A call that a signal handler interrupts has taken and sent nothing."""

import contextlib
import functools
import random
import signal
import sys
import time

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, finish, run, run_script, start

import tensorlease
import tensorlease.multiprocessing as mp


class InterruptionError(Exception):
    pass


def interrupt(*_):
    raise InterruptionError


def interrupt_without_arguments(number, frame):
    del number, frame
    raise InterruptionError


def interrupt_once(number, _frame):
    signal.signal(number, signal.SIG_IGN)
    raise InterruptionError


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Interrupter:
    def __call__(self, number, frame):
        del number, frame
        raise InterruptionError


@contextlib.contextmanager
def handling(handler, number=signal.SIGUSR1):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


signals_to_raise = []


def rebuild(value):
    if signals_to_raise:
        signal.raise_signal(signals_to_raise.pop())
    return value


class Pickled:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return rebuild, (self.value,)


def interrupt_get(source, error=InterruptionError):
    signals_to_raise.append(signal.SIGUSR1)
    with pytest.raises(error):
        source.get(timeout=WAIT_LIMIT)


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        (interrupt, InterruptionError),
        (interrupt_without_arguments, InterruptionError),
        (interrupt_once, InterruptionError),
        (logged(interrupt_without_arguments), InterruptionError),
        (Interrupter(), InterruptionError),
        (functools.partial(interrupt, "first"), InterruptionError),
        (signal.default_int_handler, KeyboardInterrupt),
        (lambda *_: sys.exit(1), SystemExit),
    ],
)
@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_an_interrupted_unpickling_keeps_the_message_and_its_place(domain, kind, handler, error):
    sink = getattr(domain, kind)("stream")
    source = sink if kind == "queue" else sink.subscribe()
    for value in range(3):
        sink.put(Pickled(np.full(2, value)))
    sink.close()
    received = []
    for left in 3, 2, 1:
        with handling(handler):
            interrupt_get(source, error)
        assert (source.qsize(), source.ended()) == (left, False)
        received.append(source.get_nowait().tolist())
    assert (received, source.ended()) == ([[0, 0], [1, 1], [2, 2]], True)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_message_that_cannot_be_unpickled_does_not_block_the_queue(queue):
    queue.put(Unloadable())
    queue.put("next")
    try:
        with handling(interrupt):
            signal.raise_signal(signal.SIGUSR1)
    except InterruptionError:
        with pytest.raises(ValueError, match="not a number"):
            queue.get_nowait()
    assert queue.get_nowait() == "next"


@logged
def refuse():
    raise ValueError("refused")


def await_nothing(domain):
    domain.catalog().wait("nothing", timeout=0)


class Calls:
    def __init__(self, function, *args):
        self.reduction = function, args

    def __reduce__(self):
        return self.reduction


def test_an_error_that_only_resembles_an_interruption_consumes_its_message(domain, queue):
    for message in Calls(refuse), Calls(await_nothing, domain), "next":
        queue.put(message)
    with handling(logged(interrupt)):
        for error in ValueError, tensorlease.DeadlineError:
            with pytest.raises(error):
                queue.get_nowait()
    assert queue.get_nowait() == "next"


def test_a_pipes_end_survives_an_interrupted_unpickling():
    near, far = mp.Pipe()
    queue = mp.Queue()
    queue.put((far, Pickled(1)))
    with handling(interrupt):
        interrupt_get(queue)
    arrived, value = queue.get_nowait()
    arrived.send(value)
    assert (near.poll(WAIT_LIMIT), near.recv()) == (True, 1)


@pytest.mark.parametrize("library", [np, torch])
def test_the_import_that_a_first_array_needs_survives_interruptions(domain, queue, library):
    queue.put(library.ones(2))
    script = """
        import signal, sys, tensorlease
        queue, armed, attempts = tensorlease.Domain.join(sys.argv[1]).queue("queue"), False, 0
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.02)
        while True:
            try:
                attempts += 1
                armed = True
                array = queue.get(timeout=60)
                armed = False
                break
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(attempts > 1, array.tolist())
    """
    assert run_script(script, domain.name) == "True [1.0, 1.0]\n"


def test_a_kept_message_is_not_inherited(queue):
    queue.put(Pickled(1))
    with handling(interrupt):
        interrupt_get(queue)

    def find_nothing():
        assert queue.empty()
        queue.put(2)
        assert queue.get_nowait() == 2

    run(find_nothing)
    assert (queue.get_nowait(), queue.empty()) == (1, True)


def test_a_receiver_that_leaves_after_an_interruption_passes_the_message_on(domain, queue):
    def leave():
        with handling(interrupt):
            interrupt_get(queue)

    queue.put(Pickled(1))
    run(leave)
    assert queue.get_nowait() == 1

    domain.queue("dropped").put(Pickled(2))
    handle = [domain.queue("dropped")]
    signals_to_raise.append(signal.SIGUSR1)
    with handling(interrupt), contextlib.suppress(InterruptionError):
        handle.pop().get_nowait()
    assert domain.queue("dropped").get_nowait() == 2


def test_a_signal_during_a_long_copy_sends_nothing(queue):
    large = np.zeros(1 << 25)
    with handling(interrupt, signal.SIGPROF), pytest.raises(InterruptionError):
        # The copy outlasts this timer, and only native code runs between the copy and the send.
        signal.setitimer(signal.ITIMER_PROF, 0.002)
        queue.put(large)
    assert queue.empty()


class RapidSignals:
    """Sends signals every few microseconds, whose handler raises only while `is_armed` is set."""

    def __init__(self):
        self.is_armed = False
        self.raised = 0
        self._random = random.Random(1)
        signal.signal(signal.SIGALRM, self._handle)

    def _handle(self, *_):
        if self.is_armed:
            self.is_armed = False
            self.raised += 1
            raise InterruptionError

    def arm(self):
        self.is_armed = True
        # Short delays interrupt a fast step often, and long ones let a slow step finish.
        longest = self._random.choice([5e-6, 5e-6, 6e-5])
        signal.setitimer(signal.ITIMER_REAL, self._random.uniform(1e-6, longest))


def repeat_under_signals(step, count):
    """Calls `step(results)` until there are `count` results. A step adds a result or raises."""
    signals, results, deadline = RapidSignals(), [], time.monotonic() + WAIT_LIMIT

    # On Python 3.13, a `try` does not cover the jump back of a `while` loop directly inside it.
    def repeat():
        while len(results) < count:
            step(results)

    while len(results) < count:
        assert time.monotonic() < deadline
        try:
            signals.arm()
            repeat()
            signals.is_armed = False
        except InterruptionError:
            pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert signals.raised > count // 100
    return results


@pytest.mark.parametrize("wrap", [int, Pickled])
def test_no_message_is_lost_or_repeated_under_rapid_signals(domain, wrap):
    count = 20_000 if wrap is int else 1_000
    queue = domain.queue("queue", capacity=float("inf"))

    def send():
        repeat_under_signals(lambda sent: sent.append(queue.put(wrap(len(sent)))), count)
        queue.put("end")

    def receive():
        received = repeat_under_signals(lambda got: got.append(queue.get_nowait()), count)
        assert (received, queue.get_nowait()) == (list(range(count)), "end")

    finish(start(send))
    finish(start(receive))


def test_no_version_or_ticket_is_lost_under_rapid_signals(domain, catalog):
    def publish():
        versions = repeat_under_signals(lambda got: got.append(catalog.publish("entry", 0)), 5_000)
        assert versions == list(range(1, 5_001))

    def redeem():
        tensor = domain.zeros(1, "int8")
        tickets = repeat_under_signals(lambda got: got.append(domain.ticket(tensor)), 1_000)
        repeat_under_signals(lambda got: got.append(tensorlease.redeem(tickets[len(got)])), 1_000)
        assert domain.stats().scopes[0].tickets == 0

    run(publish)
    run(redeem)
