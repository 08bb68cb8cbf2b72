# SPDX-License-Identifier: Apache-2.0
"""Our loader gives what torch's gives."""

import collections
import queue
import random
import signal
import threading
import time
import warnings
from functools import partial

import loading
import numpy as np
import pytest
import support
import torch
from loading import Mapped, assert_same
from torch.utils import data

import tensorlease
from tensorlease.torch import DataLoader

pytestmark = loading.more_workers_than_cores

Pair = collections.namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


LEAVES = [
    lambda index: index,
    lambda index: random.random(),
    lambda index: index % 2 == 0,
    lambda index: f"sample {index}",
    lambda index: bytes([index % 256]),
    lambda index: np.float32(np.random.rand()),
    lambda index: np.random.rand(2, 3),
    lambda index: np.arange(6, dtype=np.int16)[::2] + index,
    lambda index: torch.rand(()),
    lambda index: torch.rand(0, 4),
    lambda index: torch.rand(3, 5).T,
    lambda index: torch.rand(70, 70),
    lambda index: torch.rand(4).bfloat16(),
    lambda index: torch.rand(4) > 0.5,
    lambda index: torch.rand(2, dtype=torch.complex64),
    lambda index: torch.tensor(index).expand(3),
    lambda index: torch.rand(2).as_subclass(Tagged),
    loading.draws,
]
CONTAINERS = [
    list,
    tuple,
    lambda parts: Pair(parts[0], parts[-1]),
    lambda parts: {f"key {n}": part for n, part in enumerate(parts)},
    lambda parts: collections.OrderedDict(enumerate(parts)),
]


def random_structure(rng, depth=0):
    if rng.random() < 0.15 + 0.35 * depth:
        return rng.choice(LEAVES)
    container = rng.choice(CONTAINERS)
    parts = [random_structure(rng, depth + 1) for _ in range(rng.randint(1, 4))]
    return lambda index: container([part(index) for part in parts])


def failing_at(bad, sample, index):
    if index == bad:
        raise ZeroDivisionError(index)
    return sample(index)


def seed_again(worker_id):
    np.random.seed(worker_id + random.randrange(1000))


def random_options(rng):
    length = rng.randint(0, 24)
    sample = partial(failing_at, rng.randrange(50), random_structure(rng))
    kind = rng.choice([Mapped, Mapped, loading.MappedInBulk, loading.Streamed])
    options = {
        "dataset": kind(sample, length),
        "num_workers": rng.choice([1, 2, 2, 3]),
        "prefetch_factor": rng.choice([None, 1, 3]),
        "persistent_workers": rng.random() < 0.6,
        "worker_init_fn": rng.choice([None, seed_again]),
        "generator": rng.choice([None, torch.Generator().manual_seed(rng.randrange(99))]),
        "timeout": rng.choice([0, support.WAIT_LIMIT]),
        "batch_size": rng.choice([None, 1, 3, 4]),
    }
    if options["batch_size"]:
        options["drop_last"] = rng.random() < 0.5
        wrapped = [lambda batch: batch, lambda batch: (data.default_collate(batch), torch.rand(1))]
        options["collate_fn"] = rng.choice([None, None, *wrapped])
    if kind is not loading.Streamed and length:
        order = rng.choice(["sequential", "shuffle", "sampler", "batch_sampler"])
        options["shuffle"] = order == "shuffle"
        if order == "sampler":
            options["sampler"] = data.WeightedRandomSampler(range(1, length + 1), length)
        elif order == "batch_sampler":
            groups = [rng.choices(range(length), k=rng.randint(1, 4)) for _ in range(5)]
            options |= {"batch_sampler": groups, "batch_size": 1, "drop_last": False}
    return options


def history(make_loader, seed):
    """Returns the batches and errors of two epochs, and the parent's random draws after each.

    The first epoch may be left early.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    loader = make_loader(**random_options(rng))
    events = []
    for most in (rng.choice([0, 2, 1000]), 1000):
        batches = iter(loader)
        for _ in range(most):
            try:
                events.append(next(batches))
            except ZeroDivisionError:
                events.append("error")
            except StopIteration:
                break
        del batches
        events.append(torch.rand(1))
    return events


@pytest.mark.parametrize("seed", range(32))
def test_random_options_and_samples_give_what_torch_gives(seed):
    assert_same(history(DataLoader, seed), history(data.DataLoader, seed))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_every_start_method_gives_the_same_draws(method):
    def two_epochs(make_loader, context):
        torch.manual_seed(1)
        dataset = Mapped(loading.draws, 7)
        dataset.names = tensorlease.SharedList("abc")
        options = {"multiprocessing_context": context, "persistent_workers": True}
        loader = make_loader(dataset, 2, True, num_workers=1, **options)
        return [list(loader), list(loader)]

    ours = two_epochs(DataLoader, method)
    assert_same(ours, two_epochs(data.DataLoader, "fork"))
    assert tensorlease.is_shared(ours[0][0][3])


def test_without_workers_it_is_torchs_loader():
    loader = DataLoader(range(5), 2)
    assert isinstance(loader, data.DataLoader)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4]]


def test_a_data_pipe_is_sharded_and_shuffled_alike():
    def epoch(make_loader):
        torch.manual_seed(2)
        pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        return list(make_loader(pipe, 2, num_workers=2))

    assert_same(epoch(DataLoader), epoch(data.DataLoader))


def test_out_of_order_a_slow_batch_is_overtaken():
    gate = tensorlease.Domain().zeros(1, torch.bool)

    def sample(index):
        support.wait_until(lambda: index != 0 or gate.item())
        return index

    batches = iter(DataLoader(Mapped(sample, 8), None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(3)]
    gate[0] = True
    assert 0 not in early
    assert sorted([*early, *batches]) == list(range(8))


def test_a_timeout_holds_and_iteration_can_go_on():
    gate = tensorlease.Domain().zeros(1, torch.bool)
    dataset = Mapped(lambda index: support.wait_until(gate.item) or index, 2)
    batches = iter(DataLoader(dataset, None, num_workers=1, timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        next(batches)
    gate[0] = True
    batches._timeout = support.WAIT_LIMIT
    assert list(batches) == [0, 1]


def test_an_error_from_a_signal_handler_loses_no_batch():
    gate = tensorlease.Domain().zeros(1, torch.bool)
    dataset = Mapped(lambda index: support.wait_until(gate.item) or index, 2)

    def interrupt(*_):
        raise InterruptedError

    def consume():
        batches = iter(DataLoader(dataset, None, num_workers=1))
        signal.signal(signal.SIGALRM, interrupt)
        with pytest.raises(InterruptedError):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            next(batches)
        gate[0] = True
        assert list(batches) == [0, 1]

    support.run(consume)


def test_a_batch_too_large_for_shared_memory_is_that_batchs_error():
    dataset = [torch.zeros(1).expand(1 << 44), torch.ones(1)]
    batches = iter(DataLoader(dataset, num_workers=1))
    with pytest.raises(tensorlease.OutOfMemoryError, match="cannot allocate"):
        next(batches)
    assert_same(list(batches), [torch.ones(1, 1)])


def test_an_error_in_worker_init_fn_comes_with_the_first_batch():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(iter(DataLoader(range(4), num_workers=1, worker_init_fn=lambda worker: 1 / worker)))


@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        (threading.Lock, TypeError, "cannot pickle"),
        (lambda: torch.ones(1, requires_grad=True) * 2, RuntimeError, "non-leaf"),
    ],
)
def test_a_batch_that_cannot_be_sent_is_that_batchs_error(bad, error, text):
    dataset = Mapped(lambda index: bad() if index == 1 else index, 3)
    batches = iter(DataLoader(dataset, None, num_workers=1))
    assert next(batches) == 0
    with pytest.raises(error, match=f"(?s)while sending a batch.*{text}"):
        next(batches)
    assert list(batches) == [2]


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_batch_that_cannot_be_received_ends_the_epoch():
    batches = iter(DataLoader(Mapped(lambda _: Unreadable(), 3), None, num_workers=1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"could not receive a batch.*no number"):
            next(batches)


@pytest.mark.parametrize(
    ("sample", "text"),
    [
        (lambda index: torch.ones(index + 1), "equal size"),
        (lambda index: torch.eye(2).to_sparse(), "sparse tensors"),
    ],
)
def test_collation_refuses_what_torch_refuses(sample, text):
    with pytest.raises(RuntimeError, match=text):
        list(DataLoader(Mapped(sample, 2), 2, num_workers=1))


def test_default_collation_writes_where_the_parent_reads():
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, [*map(loading.place_of, batch)]

    dataset = Mapped(
        lambda index: (torch.ones(3), np.ones(2), torch.ones(1).as_subclass(Tagged)), 4
    )
    for batch, places in DataLoader(dataset, 2, num_workers=1, collate_fn=collate):
        assert [*map(loading.place_of, batch)] == places


def test_kept_batches_stay_valid_and_writable_while_others_are_recycled():
    kept, addresses = [], set()
    loader = DataLoader(Mapped(loading.block, 200), num_workers=2)
    for index, batch in enumerate(loader):
        addresses.add(batch.data_ptr())
        if index % 40 == 0:
            kept.append(batch.neg_())
    del loader
    tensorlease.Domain().trim()
    assert len(addresses) < 30
    assert [batch.unique().tolist() for batch in kept] == [[0], [-40], [-80], [-120], [-160]]


def test_workers_forked_after_threaded_work_and_backward_do_not_hang():
    def train():
        torch.set_num_threads(4)
        weights = torch.rand(256, 256, requires_grad=True)
        dataset = Mapped(lambda index: torch.ones(256, 256) @ torch.ones(256, 256), 4)
        for _ in range(2):
            (weights @ weights).exp().sum().backward()
            for batch in DataLoader(dataset, 2, num_workers=2, timeout=support.WAIT_LIMIT):
                assert batch.mean() == 256

    support.run(train)


def test_workers_outlast_the_thread_that_started_them():
    made = queue.SimpleQueue()
    thread = threading.Thread(target=lambda: made.put(iter(DataLoader(range(9), num_workers=1))))
    thread.start()
    thread.join(support.WAIT_LIMIT)
    time.sleep(0.05)
    assert [batch.item() for batch in made.get_nowait()] == list(range(9))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pinning_without_an_accelerator_only_warns_as_torch_does():
    def epoch(make_loader):
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            batches = list(make_loader(range(2), 2, num_workers=1, pin_memory=True))
        return batches, [str(each.message) for each in caught]

    assert_same(epoch(DataLoader), epoch(data.DataLoader))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="restart_workers is -1"):
        DataLoader(range(2), restart_workers=-1)
    with pytest.raises(ValueError, match="needs a map-style dataset"):
        DataLoader(loading.Streamed(int, 2), restart_workers=1)
    with pytest.raises(ValueError, match="idle pools is -1"):
        tensorlease.torch.set_max_idle_pools(-1)


class HandsOutAnother(data.BatchSampler):
    def __iter__(self):
        return iter(data.BatchSampler(list(self.sampler)[1::2], 3, self.drop_last))


class SkipsABatch(data.BatchSampler):
    def __iter__(self):
        batches = super().__iter__()
        next(batches)
        return batches


@pytest.mark.parametrize("kind", [data.BatchSampler, HandsOutAnother, SkipsABatch])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_sampler_that_is_overridden_or_resized_gives_torchs_batches(kind, drop_last):
    def batches(loader):
        sampler = kind(range(23), 2, drop_last)
        for batch in loader(range(23), batch_sampler=sampler, num_workers=1, prefetch_factor=1):
            sampler.batch_size = 4
            yield batch.tolist()

    assert list(batches(DataLoader)) == list(batches(data.DataLoader))


def test_torchs_loader_can_be_rebuilt_from_the_attributes_of_ours():
    ours, stock = DataLoader(range(4)), data.DataLoader(range(4))
    assert {name for name in vars(ours) if name[0] != "_"} <= set(vars(stock))
    assert ours.restart_workers == 0


def test_the_samplers_iterator_keeps_its_own_methods():
    class Indices:
        position = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.position += 1
            return [0]

    def position(make):
        iterator = iter(make(range(1), batch_sampler=Indices(), num_workers=1, timeout=60))
        return next(iterator).tolist(), iterator._sampler_iter.position

    assert position(DataLoader) == position(data.DataLoader)
