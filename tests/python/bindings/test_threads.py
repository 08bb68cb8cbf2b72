# SPDX-License-Identifier: Apache-2.0
"""Uses the package from 8 threads at once, which run in parallel on a free-threaded Python."""

import collections
import contextlib
import dataclasses
import gc
import os
import queue as standard_queue
import sys
import sysconfig
import threading
import time

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, finish, run, run_script, start, through, wait_until

import tensorlease.multiprocessing as mp
from tensorlease.torch import DataLoader

THREADS = 8

needs_free_threading = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="Python has a GIL"
)

Pair = collections.namedtuple("Pair", "sender step")


@dataclasses.dataclass
class Sample:
    key: Pair
    tensor: torch.Tensor
    array: np.ndarray
    extras: dict


@pytest.fixture(autouse=True)
def frequent_switches():
    """Where there is a GIL, it changes hands as often as it can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(body, count=THREADS):
    """Returns `body(index)` of each of `count` threads, which all begin at the same moment."""
    barrier, outcomes = threading.Barrier(count), {}

    def call(index):
        barrier.wait(WAIT_LIMIT)
        try:
            outcomes[index] = body(index), None
        except BaseException as error:
            outcomes[index] = None, error

    threads = [threading.Thread(target=call, args=(index,), daemon=True) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(2 * WAIT_LIMIT)
        assert not thread.is_alive(), "timed out"
    for _, error in outcomes.values():
        if error is not None:
            raise error
    return [outcomes.pop(index)[0] for index in range(count)]


def make_sample(sender, step):
    # The names of the attributes differ, so that they push one another out of the cache of names.
    extras = {"scalar": np.float32(step), "set": {step}} if step % 3 == 0 else {"text": str(step)}
    sample = Sample(Pair(sender, step), torch.full((40,), step), np.full(9, sender), extras)
    setattr(sample, f"name_{sender}_{step}", step)
    return sample


def check_sample(sample):
    sender, step = sample.key
    assert sample.tensor.tolist() == [step] * 40
    assert sample.array.tolist() == [sender] * 9
    assert sample.extras in ({"scalar": step, "set": {step}}, {"text": str(step)})
    assert getattr(sample, f"name_{sender}_{step}") == step
    return sample.key


def all_keys(senders, steps):
    return [(sender, step) for sender in range(senders) for step in range(steps)]


@pytest.fixture(params=["native", "drop-in"])
def any_queue(request, domain):
    return domain.queue("queue", capacity=16) if request.param == "native" else mp.Queue(16)


@needs_free_threading
def test_the_gil_stays_off():
    source = """
        import sys, torch, tensorlease, tensorlease.multiprocessing, tensorlease.torch
        loader = tensorlease.torch.DataLoader(range(4), num_workers=1)
        print(int(sum(loader)), sys._is_gil_enabled())
    """
    assert "PYTHON_GIL" not in os.environ
    assert run_script(source) == "6 False\n"
    assert not sys._is_gil_enabled()


def test_threads_on_one_queue_get_each_message_once(any_queue):
    def exchange(sender):
        keys = []
        for step in range(400):
            any_queue.put(make_sample(sender, step), timeout=WAIT_LIMIT)
            keys.append(check_sample(any_queue.get(timeout=WAIT_LIMIT)))
        return keys

    received = together(exchange)
    assert sorted(key for keys in received for key in keys) == all_keys(THREADS, 400)
    for keys in received:
        assert sorted(keys, key=lambda key: key.sender) == sorted(keys)


def test_threads_receive_from_the_threads_of_another_process(any_queue):
    def send(sender):
        for step in range(200):
            any_queue.put(make_sample(sender, step), timeout=WAIT_LIMIT)

    def receive(_):
        return [check_sample(any_queue.get(timeout=WAIT_LIMIT)) for _ in range(200)]

    child = start(together, send)
    assert sorted(key for keys in together(receive) for key in keys) == all_keys(THREADS, 200)
    finish(child)


def test_threads_make_the_first_use_of_everything_at_once():
    source = """
        import dataclasses, threading, numpy, torch, tensorlease

        @dataclasses.dataclass
        class Record:
            scalar: object

        def use(index):
            barrier.wait(60)
            domain = tensorlease.Domain()
            queue = domain.queue(str(index))
            with domain.allocating():
                large = numpy.ones(1 << 16)
            values = [domain.zeros(3, torch.int8), large, Record(numpy.int8(1)), {torch.ones(2)}]
            for step in range(4):
                value = values[(index + step) % 4]
                queue.put(value)
                assert repr(queue.get(timeout=60)) == repr(value)
            outcomes.append((domain.name, tensorlease.is_shared(large)))

        barrier, outcomes = threading.Barrier(8), []
        threads = [threading.Thread(target=use, args=(index,)) for index in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(outcomes == [(tensorlease.Domain().name, True)] * 8)
    """
    assert run_script(source) == "True\n"


def test_an_object_that_other_threads_change_is_sent_or_refused(domain):
    """As with pickle, a message may mix old and new items, but it has no item that was freed."""
    sample = Sample(Pair(0, 0), None, [], {})
    senders = {0, 1, 2, 3}

    def change(index):
        step = 0
        while senders:
            step += 1
            text = [str(step) * 9]
            sample.array[:] = [text] * (step % 7)
            sample.extras[step % 5] = text
            sample.extras.pop((step + index) % 5, None)
            sample.tensor = [str(step) * 9]

    def send(index):
        queue, arrived = domain.queue(str(index)), 0
        try:
            for _ in range(1500):
                try:
                    copy = through(queue, sample)
                except (RuntimeError, IndexError) as error:
                    # Without a GIL, pickle itself raises either for a list that shrinks.
                    assert "changed size" in str(error) or str(error) == "list index out of range"
                    continue
                arrived += 1
                for (text,) in filter(None, [copy.tensor, *copy.array, *copy.extras.values()]):
                    assert text == text[: len(text) // 9] * 9
        finally:
            senders.remove(index)
        assert arrived > 0

    together(lambda index: send(index) if index < 4 else change(index))


@needs_free_threading
def test_a_key_that_another_thread_moves_names_one_tensor(domain):
    batch, is_done = {str(key): np.full(1 << 18, key) for key in range(8)}, threading.Event()

    def move_keys():
        while not is_done.is_set():
            key = next(iter(batch))
            batch[key] = batch.pop(key)

    def send():
        queue = domain.queue("queue")
        try:
            for _ in range(300):
                with contextlib.suppress(RuntimeError):
                    assert all(int(key) == each[0] for key, each in through(queue, batch).items())
        finally:
            is_done.set()

    together(lambda index: move_keys() if index else send(), 2)


def test_threads_that_share_one_tensor_in_place_all_get_its_storage():
    queue = mp.Queue()
    tensors = [torch.full((1000,), step) for step in range(300)]
    barrier = threading.Barrier(THREADS)

    def send(_):
        for tensor in tensors:
            barrier.wait(WAIT_LIMIT)
            queue.put(tensor)

    together(send)
    received = together(lambda _: [queue.get(timeout=WAIT_LIMIT) for _ in tensors])
    for copy in (copy for copies in received for copy in copies):
        assert copy.untyped_storage()._cdata == tensors[int(copy[0])].untyped_storage()._cdata


def test_threads_that_receive_the_same_bytes_get_one_storage():
    queue = mp.Queue()

    def send():
        for step in range(600):
            tensor = torch.full((4,), step)
            for _ in range(THREADS):
                queue.put(tensor)

    run(send)
    storages = collections.defaultdict(set)
    for copies in together(lambda _: [queue.get(timeout=WAIT_LIMIT) for _ in range(600)]):
        for copy in copies:
            storages[int(copy[0])].add(copy.untyped_storage()._cdata)
    assert [len(each) for each in storages.values()] == [1] * 600


def test_threads_share_one_scope_of_allocation_and_send_one_array(domain):
    allocating, barrier, arrays = domain.allocating(), threading.Barrier(THREADS), {}

    def allocate_and_send(index):
        queue = domain.queue(str(index))
        domain.allocating()  # This hooks numpy in this thread.
        for step in range(100):
            with allocating:
                arrays.setdefault(step, np.full(1 << 14, step))
            barrier.wait(WAIT_LIMIT)
            copy = through(queue, arrays[step])
            assert np.shares_memory(copy, arrays[step]) and copy[-1] == step

    together(allocate_and_send)
    arrays.clear()


def test_threads_share_a_subscription_a_cache_and_the_catalog(domain, catalog):
    topic, cache = domain.topic("topic"), domain.cache("cache", 1 << 24, temporary=True)
    subscription, computed = topic.subscribe(), []

    def compute(step):
        computed.append(step)
        return np.full(50, step)

    def use(sender):
        keys, versions = [], []
        for step in range(150):
            topic.put(make_sample(sender, step), timeout=WAIT_LIMIT)
            keys.append(check_sample(subscription.get(timeout=WAIT_LIMIT)))
            assert cache.get_or_compute(step, lambda step=step: compute(step))[-1] == step
            versions.append(catalog.publish("latest", make_sample(sender, step)))
            check_sample(catalog.get("latest").value)
        return keys, versions

    keys, versions = zip(*together(use), strict=True)
    assert sorted(key for own in keys for key in own) == all_keys(THREADS, 150)
    assert len({version for own in versions for version in own}) == THREADS * 150
    assert sorted(computed) == list(range(150))
    subscription.close()
    domain.remove_topic("topic")
    cache.clear()


def test_waiting_threads_hold_up_neither_a_collection_nor_a_fork(any_queue):
    """Without a GIL, both stop every thread that is attached to the interpreter."""
    is_done = threading.Event()

    def exchange():
        while not is_done.is_set():
            any_queue.put(make_sample(0, 1), timeout=WAIT_LIMIT)
            for _ in range(2):
                with contextlib.suppress(standard_queue.Empty):
                    check_sample(any_queue.get(timeout=0.001))

    def use_another_queue():
        check_sample(through(mp.Queue(), make_sample(0, 3)))

    def collect_and_fork():
        try:
            for _ in range(10):
                gc.collect()
                run(use_another_queue)
        finally:
            is_done.set()

    together(lambda index: exchange() if index else collect_and_fork())
    assert any_queue.empty()


@pytest.mark.parametrize("waits_in_get", [True, False])
def test_a_sleeping_thread_does_not_keep_what_it_has_passed_on(domain, queue, waits_in_get):
    """Without a GIL, Python leaves it to an object's first thread to free the object."""
    passed_on, is_done = standard_queue.SimpleQueue(), threading.Event()

    def receive():
        passed_on.put(queue.get(timeout=WAIT_LIMIT))
        queue.get(timeout=2 * WAIT_LIMIT) if waits_in_get else is_done.wait(2 * WAIT_LIMIT)

    def drop():
        queue.put({"batch": [domain.empty(1000, np.uint8), domain.empty(1000, torch.uint8)]})
        batch = passed_on.get(timeout=WAIT_LIMIT)
        time.sleep(0.2)  # The receiver falls asleep meanwhile.
        del batch
        if waits_in_get:
            wait_until(lambda: domain.stats().held.storages == 0)
        domain.check_no_leaks()
        queue.put(None) if waits_in_get else is_done.set()

    together(lambda index: drop() if index else receive(), 2)


@needs_free_threading
def test_a_child_inherits_no_lock_that_threads_were_waiting_for():
    """Each new handle takes one of nanobind's locks, which its address chooses."""
    source = """
        import os, signal, threading, time, warnings, tensorlease

        def make_handles():
            while True:
                [queue.domain for _ in range(20_000)]

        warnings.simplefilter("ignore", DeprecationWarning)
        queue = tensorlease.Domain().queue("queue")
        for _ in range(8):
            threading.Thread(target=make_handles, daemon=True).start()
        for _ in range(15):
            time.sleep(0.02)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                handles = [queue.domain for _ in range(200_000)]
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    run_script(source)


def test_threads_submit_to_one_pool():
    with mp.get_context("fork").Pool(2) as pool:

        def submit(index):
            tensors = [torch.full((3,), index * 100 + step) for step in range(50)]
            return pool.map_async(torch.neg, tensors, 5).get(WAIT_LIMIT)

        for index, results in enumerate(together(submit)):
            assert [int(each[0]) for each in results] == [-index * 100 - step for step in range(50)]


def test_threads_iterate_over_one_loader_without_workers():
    keys = [f"sample {index}" for index in range(400)]
    loader = DataLoader({key: index for index, key in enumerate(keys)}, 8, sampler=keys)
    for batches in together(lambda _: [torch.cat(list(loader)) for _ in range(5)]):
        assert [batch.tolist() for batch in batches] == [list(range(400))] * 5
    assert loader.stats().batches == THREADS * 5 * 50
