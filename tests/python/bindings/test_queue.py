# SPDX-License-Identifier: Apache-2.0
"""Tests what the native queue carries, what it copies, and how it waits."""

import collections
import dataclasses
import math
import os
import random
import signal
import threading
import time
from queue import Empty, Full

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, die, finish, kill, run, start, through, wait_until

import tensorlease

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, torch.Tensor | np.ndarray):
        assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, sent.shape, sent.tolist())
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, Box):
        assert_same(got.content, sent.content)
    else:
        assert got == sent


def random_array(rng, domain):
    shape = [rng.choice([0, 1, 2, 3, 3, 40]) for _ in range(rng.randrange(4))]
    array = np.arange(math.prod(shape)).astype(rng.choice("?bHifdF")).reshape(shape)
    if rng.random() < 0.3:
        array = domain.copy(array)
    as_torch = rng.random() < 0.5
    if shape:
        steps = [1, 1, 2] if as_torch else [1, 1, 2, -1]
        array = array[tuple(slice(rng.randrange(2), None, rng.choice(steps)) for _ in shape)]
        array = array.transpose(rng.sample(range(len(shape)), len(shape)))
    return torch.from_numpy(array) if as_torch else array


def random_structure(rng, domain, with_pickle, depth=0):
    if depth == 3 or rng.random() < 0.3:
        values = [None, True, False, -(2**63), 0.5, "", "naïve" * 70, b"\0\xff" * 200]
        if with_pickle:
            values += [2**63, "\udc80", {1}, np.float32(2), 1j]
        return random_array(rng, domain) if rng.random() < 0.6 else rng.choice(values)
    items = [random_structure(rng, domain, with_pickle, depth + 1) for _ in range(rng.randrange(5))]
    makers = [list, tuple, lambda x: dict(enumerate(x)), lambda x: dict(zip("abcd", x))]  # noqa: B905
    if with_pickle:
        makers += [Box, lambda x: Pair(x, 1), lambda x: collections.OrderedDict(a=x)]
    return rng.choice(makers)(items)


@pytest.mark.parametrize("with_pickle", [False, True])
def test_random_structures_arrive_as_they_were(domain, queue, with_pickle):
    rng = random.Random(7)
    for _ in range(200):
        sent = random_structure(rng, domain, with_pickle)
        assert_same(through(queue, sent), sent)


def test_common_shapes_need_no_pickle(queue, monkeypatch):
    monkeypatch.setattr("tensorlease._serialization.pickling._CopyPickler", None)
    sent = {"a": [torch.ones(2), (np.ones(2), None)], 3: {"b": Box(1.5), "c": b"x"}}
    assert_same(through(queue, sent), sent)
    with pytest.raises(TypeError):
        queue.put(Box({1}))


@pytest.mark.parametrize("wrap", [list, Box])
def test_one_object_arrives_as_one(queue, wrap):
    tensor, array, items = torch.ones(2), np.ones(2), [1]
    got = through(
        queue, {"a": tensor, "b": tensor, "c": wrap([tensor, array, array, items, items])}
    )
    rest = getattr(got["c"], "content", got["c"])
    assert got["a"] is got["b"] is rest[0] and rest[1] is rest[2] and rest[3] is rest[4]


def test_cycles_and_depth(queue):
    cycle = [torch.ones(1)]
    cycle.append(cycle)
    got = through(queue, cycle)
    assert got[1] is got and got[0].item() == 1
    deep = None
    for _ in range(100):
        deep = [deep]
        assert through(queue, deep) == deep


@pytest.mark.parametrize("wrap", [lambda x: x, Box])
def test_shared_memory_is_not_copied(domain, queue, wrap):
    tensor, array = domain.zeros((4, 4), torch.int32), domain.zeros(5, np.uint8)
    queue.put(wrap([tensor.t()[1:], array[::-2]]))

    def write():
        got = queue.get(timeout=WAIT_LIMIT)
        got = getattr(got, "content", got)
        got[0][0, 2] = 5
        got[1][0] = 6

    run(write)
    assert tensor[2, 1] == 5 and array[4] == 6


def test_a_private_view_costs_its_own_bytes_and_is_left_alone(domain, queue):
    whole = torch.rand(1024, 1024)
    address = whole.data_ptr()
    for view, size in [(whole[3], 4096), (whole[:, 3], 4096), (whole[0].expand(500, -1), 4096)]:
        got = through(queue, view)
        assert torch.equal(got, view) and domain.stats().held.bytes == size
        del got
    assert whole.data_ptr() == address and not whole.is_shared()


def test_put_takes_a_snapshot_of_private_memory(queue):
    tensor = torch.zeros(3)
    queue.put(tensor)
    tensor += 1
    assert not queue.get().any()


def test_memory_order_is_kept(queue):
    image = torch.rand(2, 3, 40, 50).contiguous(memory_format=torch.channels_last)
    assert through(queue, image).stride() == image.stride()
    assert through(queue, np.asfortranarray(np.ones((3, 4)))).flags.f_contiguous


def test_small_arrays_are_packed_yet_independent(domain, queue):
    got = through(queue, [torch.full((5,), index) for index in range(114)])
    assert domain.stats().held.storages == 1
    assert [tensor.tolist() for tensor in got] == [[index] * 5 for index in range(114)]
    assert {tensor.untyped_storage().nbytes() for tensor in got} == {40}
    assert through(queue, got[7]).data_ptr() == got[7].data_ptr()


def test_tied_weights_stay_tied(queue):
    model = torch.nn.Sequential(torch.nn.Embedding(500, 20), torch.nn.Linear(20, 500))
    model[1].weight = model[0].weight
    got = through(queue, model.state_dict())
    assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()


@pytest.mark.parametrize(
    "array",
    [
        np.array(["ab", "c"]),
        np.array("2020-01-01", "datetime64[D]"),
        np.array([(1, 2.5)] * 4, [("a", "i1"), ("b", "f8")]),
        np.array([(1, 2.5)] * 4, [("a", "i1"), ("b", "f8")])["b"],
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array([{}, None]),
        np.ones(3, np.longdouble),
        np.ma.array([1, 2], mask=[0, 1]),
        np.zeros((0, 2), "U3"),
    ],
)
def test_unusual_numpy_arrays(queue, array):
    assert_same(through(queue, array), array)


def test_an_array_of_another_domain_is_copied(domain, queue):
    other = tensorlease.Domain(domain.name + "-other")
    got = through(queue, other.copy(b"abc"))
    assert got.domain == domain and bytes(got) == b"abc"


def test_a_bare_message_keeps_names_and_payload(queue):
    got = through(queue, tensorlease.Message({"x": np.arange(3), "\udcff": torch.ones(1)}, b"hi"))
    assert (type(got), list(got), got.payload) == (tensorlease.Message, ["x", "\udcff"], b"hi")
    assert got["x"].numpy().tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="'x' is a int"):
        queue.put(tensorlease.Message({"x": 1}))


def test_a_payload_that_only_starts_like_pythons_is_an_error(queue):
    rng = random.Random(3)
    for _ in range(2000):
        body = bytes(rng.randrange(14) for _ in range(rng.randrange(12)))
        payload = b"\x89TLP\1" + bytes([len(body)]) + body
        try:
            through(queue, tensorlease.Message(payload=payload))
        except (ValueError, TypeError):
            assert queue.empty()
    with pytest.raises(ValueError, match="malformed"):
        through(queue, tensorlease.Message(payload=b"\x89TLP"))


def test_a_refused_object_sends_nothing(queue):
    with pytest.raises(TypeError, match="pickle"):
        queue.put([torch.ones(3), threading.Lock()])
    assert queue.empty()


def test_full_and_empty(domain):
    queue = domain.queue("one", capacity=1)
    queue.put_nowait(1)
    assert queue.full() and (queue.qsize(), queue.capacity) == (1, 1)
    with pytest.raises(Full):
        queue.put_nowait(np.ones(3))
    with pytest.raises(Full):
        queue.put(2, timeout=0.01)
    assert queue.get() == 1
    with pytest.raises(Empty):
        queue.get(block=False)
    started = time.monotonic()
    with pytest.raises(Empty):
        queue.get(timeout=0.12)
    assert time.monotonic() - started >= 0.12


def test_an_unbounded_queue_never_fills(domain):
    queue = domain.queue("endless", capacity=math.inf)
    for number in range(5000):
        queue.put_nowait(number)
    queue.close()
    assert queue.capacity is None and list(queue) == list(range(5000))
    with pytest.raises(EOFError):
        queue.get()
    with pytest.raises(tensorlease.ClosedError):
        queue.put(1)


def test_the_stream_ends_when_its_senders_are_gone(domain):
    queue = domain.queue("two", senders=2)
    run(lambda: queue.put(torch.tensor(1)))
    finish(start(lambda: (queue.put(torch.tensor(2)), die())), -signal.SIGKILL)
    assert [tensor.item() for tensor in queue] == [1, 2]


def test_a_killed_holder_leaks_nothing(domain, queue):
    queue.put(np.ones(100_000))
    child = start(lambda: (queue.get(), time.sleep(WAIT_LIMIT)))
    wait_until(queue.empty)
    assert domain.stats().held.storages == 1
    kill(child)
    assert domain.stats().held.storages == 0


def test_waiting_lets_other_threads_run(domain):
    queue = domain.queue("narrow", capacity=1)
    senders = [
        threading.Thread(target=lambda: [queue.put(np.full(2, n), timeout=5) for n in range(200)])
        for _ in range(3)
    ]
    for sender in senders:
        sender.start()
    assert sum(queue.get(timeout=5)[0] for _ in range(600)) == 3 * sum(range(200))
    for sender in senders:
        sender.join()


@pytest.mark.parametrize("operation", ["get", "put"])
def test_ctrl_c_interrupts_a_wait(domain, operation):
    queue = domain.queue("stuck", capacity=1)

    def wait():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            queue.get() if operation == "get" else (queue.put(1), queue.put(2))

    run(wait)
