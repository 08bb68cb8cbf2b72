# SPDX-License-Identifier: Apache-2.0
"""Tests native topics and their subscribers."""

import os
import pickle
import signal
import threading
from collections import OrderedDict
from queue import Empty, Full

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, finish, kill, run, start

import tensorlease


def subscribe_and_idle(topic):
    with topic.subscribe():
        signal.pause()


def test_every_subscriber_gets_every_object_in_the_same_memory(domain):
    topic = domain.topic("batches", capacity=2, senders=1)
    marks = domain.zeros((3, 20), torch.int64)

    def subscriber(row):
        for batch in topic.subscribe():
            batch["marks"][row, batch["step"]] += 1

    children = [start(subscriber, row) for row in range(3)]
    assert topic.wait_for_subscribers(3, WAIT_LIMIT)
    for step in range(20):
        topic.put({"marks": marks, "step": step}, timeout=WAIT_LIMIT)
    topic.finish_sending()
    for child in children:
        finish(child)
    assert marks.eq(1).all()


@pytest.mark.parametrize("container", [dict, OrderedDict, tensorlease.Message])
def test_arrays_arrive_read_only_where_their_library_can_say_so(domain, container):
    topic = domain.topic("t")
    own = domain.zeros(4, np.float32)
    with topic.subscribe() as subscription:
        topic.put(
            container({"shared": own, "private": np.ones(3), "bare": domain.zeros(2, "int8")})
        )
        received = subscription.get_nowait()
    for array in received.values():
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(array)[0] = 1
    assert received["bare"].read_only
    own[0] = 5
    assert np.asarray(received["shared"])[0] == 5


def test_a_slow_subscriber_holds_senders_back_until_it_is_killed(domain):
    topic = domain.topic("t", capacity=1)
    slow = start(subscribe_and_idle, topic)
    assert topic.wait_for_subscribers(1, WAIT_LIMIT)
    quick = topic.subscribe()
    topic.put_nowait(np.ones(3))
    assert quick.get().sum() == 3
    with pytest.raises(Full):
        topic.put("unsent", timeout=0.05)
    with pytest.raises(Empty):
        quick.get(timeout=0.01)
    (stats,) = domain.stats().topics
    assert (stats.name, stats.policy, stats.depth, stats.held.bytes) == ("t", "wait", 1, 24)
    assert [(s.pid, s.unread) for s in stats.subscribers] == [(slow.pid, 1), (os.getpid(), 0)]

    kill(slow)
    topic.put(None, timeout=WAIT_LIMIT)
    assert (topic.subscribers(), quick.qsize(), quick.get()) == (1, 1, None)


def test_the_latest_is_kept_for_those_who_come_late(domain):
    topic = domain.topic("t", policy="latest")
    assert (topic.policy, topic.capacity, topic.domain) == ("latest", 1, domain)
    early = topic.subscribe()
    for step in range(100):
        topic.put_nowait(step)
    topic.close()
    assert list(early) == list(topic.subscribe()) == [99]
    with pytest.raises(tensorlease.ClosedError, match='topic "t" has ended'):
        early.get()
    with pytest.raises(tensorlease.ClosedError):
        topic.put(100)
    assert not topic.wait_for_subscribers(5)


def test_closing_a_subscription_ends_another_threads_loop(domain):
    subscription = domain.topic("t").subscribe()
    thread = threading.Thread(target=list, args=(subscription,), daemon=True)
    thread.start()
    subscription.close()
    thread.join(WAIT_LIMIT)
    assert not thread.is_alive()
    assert subscription.ended()
    assert subscription.topic.subscribers() == 0


def test_a_topic_travels_and_a_subscription_does_not(domain):
    topic = domain.topic("t")
    subscription = topic.subscribe()
    pickle.loads(pickle.dumps(topic)).put("hello")
    with pytest.raises(TypeError, match="subscribe there"):
        pickle.dumps(subscription)

    def inherit():
        with pytest.raises(ValueError, match="subscribe again"), subscription:
            subscription.get()

    run(inherit)
    assert subscription.get_nowait() == "hello"

    pickled = pickle.dumps(topic)
    assert domain.remove_topic("t")
    assert domain.find_topic("t") is None
    with pytest.raises(tensorlease.DomainError, match="topic 't' ended"):
        pickle.loads(pickled)


def test_bad_arguments_are_named(domain):
    with pytest.raises(ValueError, match="'newest', not 'wait' or 'latest'"):
        domain.topic("t", policy="newest")
    with pytest.raises(ValueError, match="capacity is -1"):
        domain.topic("t", capacity=-1)
    with pytest.raises(ValueError, match="subscribers is -1"):
        domain.topic("t").wait_for_subscribers(-1)
    assert not domain.topic("t").wait_for_subscribers(1, timeout=0.06)
