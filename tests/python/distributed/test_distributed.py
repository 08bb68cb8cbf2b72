# SPDX-License-Identifier: Apache-2.0
"""Tests relays over loopback, between domains that stand for hosts.

Most ranks here only relay, while the test's own process sends and receives.
"""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import subprocess
import time
import uuid
from queue import Full

import numpy as np
import pytest
import torch
import torch.distributed as dist
from interrupting import Sweep
from ranks import finish_all, run_ranks, start_ranks
from support import WAIT_LIMIT, finish, kill, start, wait_until
from test_examples import PRODUCER, needs_programs

import tensorlease
from tensorlease import _native
from tensorlease.distributed import RelayError, _setup, relay, watch
from tensorlease.torch import load_state_dict, publish_state_dict

fork = multiprocessing.get_context("fork")
SHORT = 1.0
"""A timeout that a loaded machine does not reach by chance."""


def new_domain():
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}")
    yield domain
    domain.check_no_leaks(timeout=5)


near, far, third = (pytest.fixture(new_domain, name=name) for name in ("near", "far", "third"))


@pytest.fixture
def relays(tmp_path):
    """Gives a function that starts a rank for each handle, and returns the connected ranks.

    Each rank waits for the relay to end. A rank in `fail` must instead get an error that matches
    its pattern there.
    """

    def launch(*handles, entry=None, fail=None, **options):
        # A barrier would not do: it has a lock, which a rank might hold when a test kills it.
        connected = fork.Semaphore(0)

        def body(rank):
            running = relay(
                handles[rank], entry, **({} if "dst" in options else {"src": 0}) | options
            )
            connected.release()
            if rank in (fail or {}):
                with pytest.raises(RelayError, match=fail[rank]), running:
                    running.wait(WAIT_LIMIT)
            else:
                with running:
                    running.wait(WAIT_LIMIT)

        ranks = start_ranks(tmp_path, *(functools.partial(body, n) for n in range(len(handles))))
        assert all(connected.acquire(timeout=WAIT_LIMIT) for _ in ranks)
        return ranks

    return launch


@pytest.fixture
def across(near, far, relays):
    """Gives a function that sends an object through a relay, and returns what arrives."""
    source, sink = near.queue("queue"), far.queue("queue")
    ranks = relays(source, sink)

    def cross(obj):
        source.put(obj)
        return sink.get(timeout=WAIT_LIMIT)

    yield cross
    source.close()
    finish_all(ranks)
    assert sink.ended()


def drain(receiver):
    """Returns the remaining messages of a stream, which must end cleanly."""
    items = []
    while True:
        try:
            items.append(receiver.get(timeout=WAIT_LIMIT))
        except tensorlease.ClosedError:
            return items


def until_broken(receiver, match):
    items = []
    with pytest.raises(RelayError, match=match):
        while True:
            items.append(receiver.get(timeout=WAIT_LIMIT))
    return items


class Unpicklable:
    def __reduce__(self):
        return int, ("only the last receiver may try to unpickle this",)


def test_objects_arrive_as_they_were_in_the_far_domain(across, near, far):
    tensors = [
        torch.randn(5, 7).t(),
        torch.randn(40_000).to(torch.bfloat16),
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.tensor(3).expand(4, 5),
        torch.randn(3, dtype=torch.complex64),
        torch.empty(0, 3),
        torch.tensor(True),
        torch.arange(9_000_000),  # This tensor takes two chunks.
    ]
    backwards = near.copy(np.arange(30_000.0))[::-1]
    got = across({"tensors": tensors, "numpy": backwards, "text": "é" * 50_000, "set": {1, 2}})
    for sent, arrived in zip(tensors, got["tensors"], strict=True):
        assert (arrived.dtype, arrived.stride()) == (sent.dtype, sent.stride())
        assert torch.equal(arrived, sent)
    assert tensorlease.from_dlpack(got["tensors"][-1]).domain == far
    assert got["numpy"].strides == (-8,) and (got["numpy"] == backwards).all()
    assert (got["text"], got["set"]) == ("é" * 50_000, {1, 2})

    message = across(tensorlease.Message({"a": torch.ones(2)}, payload=b"\0raw"))
    assert (message.payload, message["a"].torch().tolist()) == (b"\0raw", [1, 1])
    items = across(tensorlease.SharedList(range(1000), domain=near))
    assert list(items) == list(range(1000))
    with pytest.raises(ValueError, match="only the last receiver"):
        across(Unpicklable())


def test_views_that_overlap_still_do(across, near):
    whole = near.copy(torch.arange(300_000.0).view(300, 1000))
    got = across([whole[10:20], whole, whole[:, 7], whole.t(), whole.view(torch.int32)[5]])
    got[1].zero_()
    assert not any(view.any() for view in got)
    assert [view.stride() for view in got] == [(1000, 1), (1000, 1), (1000,), (1, 1000), (1,)]


def test_small_views_leave_the_rest_of_their_storage_behind(across, near, far):
    whole = near.copy(torch.arange(4_000_000.0).view(2000, 2000))
    views = [whole[0], whole[-1], whole[:, 5], whole[:, 5], whole[::500, 9:11].t().expand(3, 2, 4)]
    got = across(views)
    assert all(map(torch.equal, got, views))
    assert got[2].data_ptr() == got[3].data_ptr()
    assert far.stats().held.bytes < 64 << 10


def test_small_tensors_are_packed(across, near, far):
    sent = [near.copy(torch.full((50,), number)) for number in range(1000)]
    got = across(sent)
    assert all(map(torch.equal, got, sent))
    assert far.stats().held.storages < 5


def test_random_views_keep_their_elements(across, near):
    choose = random.Random(7)
    bases = [near.copy(np.arange(side**3).reshape((side,) * 3)) for side in (5, 60)]

    def view():
        array = choose.choice(bases).transpose(choose.sample(range(3), 3))
        ends = [sorted(choose.choices(range(side + 1), k=2)) for side in array.shape]
        array = array[tuple(slice(*end, choose.choice([1, 1, 2, 7])) for end in ends)]
        return array[:: choose.choice([1, -1])]

    for _ in range(100):
        views = [view() for _ in range(choose.randint(1, 6))]
        assert all(map(np.array_equal, across(views), views))


@needs_programs
def test_the_messages_of_a_cpp_producer_cross(near, far, relays):
    with subprocess.Popen([PRODUCER, near.name]) as producer:
        try:
            wait_until(lambda: near.find_queue("batches"))
            sink = far.queue("landed")
            ranks = relays(near.queue("batches"), sink)
            means = [message["images"].torch().mean().item() for message in drain(sink)]
        finally:
            producer.kill()
    assert means == list(range(20))
    finish_all(ranks)


def test_a_stream_may_be_idle_or_held_back_for_longer_than_the_timeout(near, far, relays):
    source, sink = near.queue("queue", capacity=2), far.queue("queue", capacity=3)
    ranks = relays(source, sink, timeout=SHORT)
    time.sleep(1.3 * SHORT)
    for number in range(2 + 1 + 3):
        source.put(number, timeout=WAIT_LIMIT)
    with pytest.raises(Full):
        source.put("too many", timeout=1.3 * SHORT)
    source.close()
    assert drain(sink) == list(range(6))
    finish_all(ranks)


def test_a_queue_gives_each_message_to_one_host(near, far, third, relays):
    source, *sinks = near.queue("q"), far.queue("q", capacity=50), third.queue("q", capacity=50)
    ranks = relays(source, *sinks)
    for number in range(100):
        source.put(number, timeout=WAIT_LIMIT)
    wait_until(source.empty)
    source.close()
    halves = [drain(sink) for sink in sinks]
    assert sorted(halves[0] + halves[1]) == list(range(100))
    assert all(half == sorted(half) and len(half) >= 49 for half in halves)
    finish_all(ranks)


def test_a_topic_crosses_once_to_each_host(near, far, third, relays):
    source, shared, lone = (domain.topic("topic") for domain in (near, far, third))
    subscriptions = [topic.subscribe() for topic in (source, shared, shared, lone)]
    ranks = relays(shared, source, source, lone, shared, src=2)
    assert source.subscribers() == 1 + 2
    for number in range(5):
        source.put(torch.full((100_000,), number))
    source.close()
    got = [drain(subscription) for subscription in subscriptions]
    assert [[tensor[-1] for tensor in tensors] for tensors in got] == [list(range(5))] * 4
    assert got[1][0].data_ptr() == got[2][0].data_ptr()
    finish_all(ranks)


def test_the_latest_of_a_topic_crosses(near, far, relays):
    source, sink = (domain.topic("t", policy="latest", temporary=True) for domain in (near, far))
    source.put("before")
    ranks = relays(source, sink)
    assert sink.subscribe().get(timeout=WAIT_LIMIT) == "before"
    for number in range(1000):
        source.put_nowait(number)
    source.close()
    finish_all(ranks)
    assert drain(sink.subscribe()) == [999]


def test_several_hosts_feed_one_queue(near, far, third, relays):
    sink, *sources = (domain.queue("rollouts") for domain in (near, far, third))
    ranks = relays(sink, *sources, dst=0)
    for number, source in enumerate(sources):
        source.put(number)
        source.close()
        assert sink.get(timeout=WAIT_LIMIT) == number
        finish(ranks[1 + number])
    assert drain(sink) == []
    finish(ranks[0])


def test_ranks_in_one_domain_relay_nothing(near, relays):
    queue = near.queue("queue")
    finish_all(relays(queue, queue))
    queue.put(1)
    assert queue.get_nowait() == 1


def test_a_catalog_entry_follows_its_source(near, far, tmp_path):
    def source():
        catalog = near.catalog()
        tied = torch.ones(100_000)
        catalog.publish("weights", {"a": tied, "b": tied.view(-1)})
        with relay(catalog, "weights", src=0):
            dist.barrier()
            catalog.remove("weights")
            dist.barrier()
            for number in range(100):
                catalog.publish("weights", number)
        catalog.remove("weights")

    def sink():
        catalog = far.catalog()
        with relay(catalog, "weights", src=0) as running:
            weights = catalog.wait("weights", timeout=WAIT_LIMIT).value
            assert weights["a"].data_ptr() == weights["b"].data_ptr() and weights["a"].all()
            dist.barrier()
            wait_until(lambda: "weights" not in catalog)
            dist.barrier()
            running.wait(WAIT_LIMIT)

    run_ranks(tmp_path, source, sink)
    assert far.catalog().get("weights").value == 99


def test_a_model_runs_on_weights_from_another_host(near, far, relays):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 200))
        model[1].weight = model[0].weight
        return model

    ranks = relays(near.catalog(), far.catalog(), entry="model")
    original, loaded, inputs = build(), build(), torch.randn(3, 200)
    publish_state_dict(near.catalog(), "model", original)
    load_state_dict(far.catalog(), "model", loaded, timeout=WAIT_LIMIT)
    assert torch.equal(loaded(inputs), original(inputs))
    assert loaded[1].weight is loaded[0].weight and tensorlease.is_shared(loaded[0].weight)
    # While it is stopped, rank 0 cannot see the other rank die.
    os.kill(ranks[0].pid, signal.SIGSTOP)
    for rank in reversed(ranks):
        kill(rank)
    for domain in near, far:
        domain.catalog().remove("model")


def test_a_killed_sender_is_an_error_for_every_receiver(near, far, relays):
    source, sink = near.queue("queue"), far.queue("queue", capacity=2)
    sender, receiver = relays(source, sink, fail={1: "connection to rank 0 was lost"})
    source.put(torch.ones(100_000))
    wait_until(sink.qsize)
    kill(sender)
    finish(receiver)
    assert len(until_broken(sink, "rank 0")) == 1
    assert until_broken(sink, "rank 0") == []
    assert not sink.ended()


def test_a_full_queue_is_emptied_for_the_error_only_when_its_relay_closes(near, far, tmp_path):
    source, sink = near.queue("queue"), far.queue("queue", capacity=2)
    for number in range(5):
        source.put(number)

    def receive():
        with pytest.raises(RelayError), relay(sink, src=0) as running:
            with pytest.raises(RelayError):
                running.wait(WAIT_LIMIT)
            assert sink.get_nowait() == 0
            wait_until(sink.full)
            assert sink.get_nowait() == 1
            with pytest.raises(RelayError):
                sink.get_nowait()
        for _ in range(2):
            with pytest.raises(RelayError):
                sink.get_nowait()

    def send(**options):
        relay(source, src=0, **options)
        wait_until(sink.full)

    run_ranks(tmp_path, send, receive)
    far.remove_queue("queue")
    sink = far.queue("queue", capacity=2)
    for number in range(5):
        source.put(number)

    def leave():
        with pytest.raises(RelayError), relay(sink, src=0, timeout=SHORT) as running:
            running.wait(WAIT_LIMIT)

    run_ranks(tmp_path, functools.partial(send, timeout=SHORT), leave)
    assert until_broken(sink, "rank 0") == []


def test_a_busy_receiver_loses_nothing_to_a_broken_relay_that_closes(near, far, tmp_path):
    source, sink = near.queue("queue"), far.queue("queue", capacity=2)
    closing = far.queue("closing")
    for number in range(5):
        source.put(number)

    def send():
        relay(source, src=0)
        wait_until(sink.full)

    def leave():
        with pytest.raises(RelayError), relay(sink, src=0) as running:
            with pytest.raises(RelayError):
                running.wait(WAIT_LIMIT)
            closing.put(None)

    ranks = start_ranks(tmp_path, send, leave)
    closing.get(timeout=WAIT_LIMIT)
    time.sleep(0.3)
    assert until_broken(sink, "rank 0") == [0, 1]
    finish_all(ranks)


def test_a_killed_receiver_releases_the_senders(near, far, relays):
    source, sink = near.queue("queue", capacity=1), far.queue("queue", capacity=1, temporary=True)
    sender, receiver = relays(source, sink, fail={0: "connection to rank 1 was lost"})
    for _ in range(3):
        source.put(torch.ones(100_000), timeout=WAIT_LIMIT)
    kill(receiver)
    with pytest.raises(tensorlease.ClosedError):
        for _ in range(2):
            source.put(0, timeout=WAIT_LIMIT)
    finish(sender)
    drain(source)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_in_mid_transfer_leaks_nothing(near, far, relays, victim):
    source, sink = near.queue("q", capacity=20), far.queue("q", capacity=20, temporary=True)
    ranks = relays(source, sink, timeout=SHORT, fail={1 - victim: f"rank {victim}"})
    batch = near.copy(torch.ones(10_000_000))
    for _ in range(20):
        source.put(batch)
    assert sink.get(timeout=WAIT_LIMIT).all()
    kill(ranks[victim])
    finish(ranks[1 - victim])
    if victim == 0:
        assert all(batch[-1] == 1 for batch in until_broken(sink, "rank 0"))
    source.close()
    drain(source)


def test_the_other_ranks_of_a_host_notice_that_its_relay_died(near, far, relays):
    source, sink = near.queue("queue"), far.queue("queue")
    ranks = relays(source, source, sink, sink, fail={1: "died", 3: "died|lost"})
    os.kill(ranks[2].pid, signal.SIGSTOP)
    kill(ranks[0])
    finish(ranks[1])
    assert source.ended()
    kill(ranks[2])
    assert until_broken(sink, "died") == []
    finish(ranks[3])


def test_a_receiver_that_is_no_rank_can_watch_the_relay(near, far, relays):
    source, sink = near.queue("queue"), far.queue("queue")
    watching = fork.Event()

    def receive():
        with watch(sink):
            watching.set()
            assert until_broken(sink, "died") == [1]

    watcher = start(receive)
    assert watching.wait(WAIT_LIMIT)
    sender, receiver = relays(source, sink, fail={0: "rank 1"})
    source.put(1)
    wait_until(lambda: far.stats().queues[0].received)
    kill(receiver)
    finish_all([sender, watcher])


def test_a_broken_topic_is_an_error_for_late_subscribers_too(near, far, tmp_path):
    def receive():
        topic = far.topic("topic", temporary=True)
        early = topic.subscribe()
        with pytest.raises(RelayError), relay(topic, src=0):
            assert until_broken(early, "rank 0 stopped: KeyError: 'oops'") == []
            assert until_broken(topic.subscribe(), "oops") == []

    def send():
        with pytest.raises(KeyError), relay(near.topic("topic"), src=0):
            raise KeyError("oops")

    run_ranks(tmp_path, send, receive)


def test_a_broken_entry_is_an_error_for_whoever_waits(near, far, relays):
    near.catalog().publish("weights", 1)
    sender, receiver = relays(near.catalog(), far.catalog(), entry="weights", fail={1: "rank 0"})
    version = far.catalog().wait("weights", timeout=WAIT_LIMIT).version
    kill(sender)
    with pytest.raises(RelayError, match="rank 0"):
        far.catalog().wait("weights", version, WAIT_LIMIT)
    finish(receiver)


def test_a_silent_host_disturbs_neither_the_others_nor_the_group(near, far, third, tmp_path):
    source, lost, kept = (d.topic("t", capacity=1, temporary=True) for d in (near, far, third))
    stopped, resumed = fork.Event(), fork.Event()

    def all_reduce():
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 3

    def send():
        with pytest.raises(RelayError), relay(source, src=0, timeout=SHORT) as running:
            assert stopped.wait(WAIT_LIMIT)
            for number in range(10):
                source.put(number, timeout=WAIT_LIMIT)
            with pytest.raises(RelayError, match="rank 1 gave no answer for 1 s"):
                running.wait(WAIT_LIMIT)
            source.close()
        resumed.set()
        all_reduce()

    def stop():
        with pytest.raises(RelayError), relay(lost, src=0, timeout=SHORT) as running:
            os.kill(os.getpid(), signal.SIGSTOP)
            running.wait(WAIT_LIMIT)
        all_reduce()

    def receive():
        subscription = kept.subscribe()
        with relay(kept, src=0, timeout=SHORT):
            assert drain(subscription) == list(range(10))
        all_reduce()

    ranks = start_ranks(tmp_path, send, stop, receive)
    wait_until(lambda: os.waitid(os.P_PID, ranks[1].pid, os.WSTOPPED | os.WNOHANG))
    stopped.set()
    assert resumed.wait(WAIT_LIMIT)
    os.kill(ranks[1].pid, signal.SIGCONT)
    finish_all(ranks)


def test_a_receiver_may_leave_and_nothing_is_left_of_a_relay(near, far, tmp_path):
    def count_resources():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def repeat(domain, use):
        before = count_resources()
        for number in range(3):
            queue = domain.queue(f"queue-{number}", capacity=1, temporary=True)
            with relay(queue, src=0):
                use(queue)
        wait_until(lambda: count_resources() == before)
        assert domain.stats().topics == []
        dist.barrier()

    def send(queue):
        with pytest.raises(tensorlease.ClosedError):
            while True:
                queue.put(torch.ones(10), timeout=WAIT_LIMIT)

    def receive(queue):
        assert queue.get(timeout=WAIT_LIMIT).all()

    run_ranks(tmp_path, lambda: repeat(near, send), lambda: repeat(far, receive))


def test_interrupted_waits_disturb_no_relay(near, far, tmp_path):
    source, sink = near.queue("queue"), far.queue("queue")

    def send():
        with relay(source, src=0) as running:
            for sweep in Sweep():
                with pytest.raises(TimeoutError):
                    sweep.retry(lambda: running.wait(0.001))
            # A real signal interrupts the wait for the end of the stream.
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                running.wait(WAIT_LIMIT)
            source.put(1)
            source.close()

    def receive():
        with relay(sink, src=0):
            assert drain(sink) == [1]

    run_ranks(tmp_path, send, receive)


def test_closing_before_the_end_is_no_clean_end(near, far, tmp_path):
    def receive():
        with pytest.raises(RelayError), relay(sink := far.queue("q", temporary=True), src=0):
            until_broken(sink, "closed before the end")

    def send():
        running = relay(near.queue("q"), src=0)
        with pytest.raises(TimeoutError):
            running.wait(0.01)
        running.close()

    run_ranks(tmp_path, send, receive)


def test_a_handle_is_refused_rather_than_taken_for_a_namesake(near, far, relays):
    source, sink = near.queue("queue"), far.queue("queue", temporary=True)
    ranks = relays(source, sink, fail=dict.fromkeys((0, 1), "cannot leave its host"))
    source.put("_join_domain")
    source.put({"reply to": source})
    assert until_broken(sink, "cannot leave its host") == ["_join_domain"]
    finish_all(ranks)


def test_a_payload_that_only_starts_like_an_object_has_no_flags(queue):
    queue.put(tensorlease.Message({}, b"\x89TLP\xff"))
    assert _native._RawMessage.get(queue, 0).flags == 0


def test_a_break_crosses_the_next_relay(near, far, third, relays):
    first, second, last = (d.queue("queue", temporary=True) for d in (near, far, third))
    sender, receiver = relays(first, second, fail={1: "rank 0"})
    onward = relays(second, last, fail=dict.fromkeys((0, 1), "the relay before"))
    kill(sender)
    assert until_broken(last, "the relay before this one broke") == []
    finish_all([receiver, *onward])


def test_both_sides_learn_that_the_receiver_has_no_memory(near, relays):
    small = tensorlease.Domain(f"test-{uuid.uuid4().hex}", capacity=16 << 20)
    source, sink = near.queue("queue"), small.queue("queue")
    ranks = relays(source, sink, fail={0: "rank 1 stopped: OutOfMemory", 1: "OutOfMemory"})
    source.put(torch.empty(32 << 20, dtype=torch.uint8))
    assert until_broken(sink, "OutOfMemory") == []
    finish_all(ranks)


def test_a_host_with_no_memory_at_all_still_gets_the_error(near, relays):
    small = tensorlease.Domain(f"test-{uuid.uuid4().hex}", capacity=16 << 20)
    source, sink = near.queue("queue"), small.queue("queue")
    hoard = small.queue("hoard", capacity=10_000)
    ranks = relays(source, sink, sink, fail=dict.fromkeys(range(3), "(?i)memory"))
    for bits in range(24, 5, -1):
        with contextlib.suppress(MemoryError):
            while True:
                hoard.put(small.empty(1 << bits, "uint8"))
    source.put(torch.ones(100_000))
    finish_all(ranks)
    for _ in range(3):
        assert until_broken(sink, "(?i)memory") == []


def test_ranks_with_different_formats_refuse_each_other(near, far, tmp_path):
    def body(domain):
        _setup._FORMAT += dist.get_rank()
        with pytest.raises(ValueError, match=r"rank 0 has .*format \d+, but rank 1 has"):
            relay(domain.queue("queue"), src=0)

    run_ranks(tmp_path, lambda: body(near), lambda: body(far))


def test_ranks_that_disagree_all_raise_and_can_try_again(near, far, tmp_path):
    def body(domain):
        rank, queue = dist.get_rank(), domain.queue("queue")
        for arguments, error, match in [
            ({"what": "queue", "src": 0}, TypeError, "not a builtins.str"),
            ({"what": domain.catalog(), "src": 0}, TypeError, "entry's name"),
            ({"what": domain.catalog(), "entry": "e", "dst": 0}, ValueError, "one source"),
            ({"what": queue, "entry": "e", "src": 0}, TypeError, "only a catalog"),
            ({"what": queue}, ValueError, "either src"),
            ({"what": queue, "src": 2}, ValueError, "no rank 2"),
            ({"what": queue, "src": 0, "timeout": float("nan")}, ValueError, "timeout is nan"),
            ({"what": queue, "src": rank}, ValueError, "src=0.* but rank 1 called .*src=1"),
            ({"what": [queue, domain.topic("t")][rank], "src": 0}, ValueError, r"relay\(topic"),
            ({"what": domain.queue("s", senders=1), "src": 0}, tensorlease.Error, "declared"),
        ]:
            with pytest.raises(error, match=match):
                relay(**arguments)
        with relay(queue, src=0):
            if rank == 0:
                queue.put("at last")
                queue.close()
            else:
                assert drain(queue) == ["at last"]
        if rank == 0:
            with pytest.raises(RelayError, match=r"rank 1 did not join the relay within 0\.1 s"):
                relay(queue, src=0, timeout=0.1)

    run_ranks(tmp_path, lambda: body(near), lambda: body(far))
    with pytest.raises(ValueError, match="init_process_group"):
        relay(near.queue("queue"), src=0)


def test_a_rank_whose_peer_gives_up_while_it_connects_names_the_cause(near, far, tmp_path):
    has_given_up = fork.Event()

    def sender():
        connect = dist.ProcessGroupGloo

        def connect_late(*arguments):
            _connected = connect(*arguments)
            assert has_given_up.wait(WAIT_LIMIT)
            raise RuntimeError("Connection closed by peer")

        dist.ProcessGroupGloo = connect_late
        with pytest.raises(RelayError, match=r"rank 1 could not start.*declared"):
            relay(near.queue("queue"), src=0)

    def receiver():
        with pytest.raises(ValueError, match="declared"):
            relay(far.queue("queue", senders=1), src=0)
        has_given_up.set()

    run_ranks(tmp_path, sender, receiver)


def test_a_subgroup_relays_by_global_ranks(near, far, tmp_path):
    def body():
        rank, group = dist.get_rank(), dist.new_group([1, 2])
        queue = (near if rank == 2 else far).queue("queue")
        if rank == 0:
            with pytest.raises(ValueError, match="not in the group"):
                relay(queue, src=2, group=group)
            return
        with relay(queue, src=2, group=group):
            if rank == 2:
                queue.put(2)
                queue.close()
            else:
                assert drain(queue) == [2]

    run_ranks(tmp_path, body, body, body)
