# SPDX-License-Identifier: Apache-2.0
"""A worker makes its batches in shared memory, and they still behave as private memory does.

A batch was not copied if it has the same place in the domain's file as it had in its worker.
"""

import dataclasses
import os
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor

import loading
import numpy as np
import pytest
import torch
from loading import place_of
from support import run_script
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import tensorlease
from tensorlease.torch import DataLoader

pytestmark = [loading.more_workers_than_cores]

LARGE = 1 << 16


def batches(collate, count=1, make=DataLoader, **options):
    return make(range(count), num_workers=1, collate_fn=collate, timeout=60, **options)


def rows(count=4):
    return [torch.arange(LARGE - row, dtype=torch.float32) + row for row in range(count)]


def square():
    return np.arange(512 * 512, dtype=np.int32).reshape(512, 512)


MAKERS = [
    lambda: torch.stack([torch.arange(LARGE)] * 3),
    lambda: torch.cat(rows()).mul(2),
    lambda: pad_sequence(rows()),
    lambda: torch.nn.functional.pad(rows()[0], (3, 5)),
    lambda: torch.ones(4, 3, 96, 96).contiguous(memory_format=torch.channels_last),
    lambda: torch.arange(2 * LARGE).view(2, -1).T,
    lambda: torch.arange(LARGE)[16:],
    lambda: torch.ones(LARGE, dtype=torch.bfloat16),
    lambda: torch.empty(0).resize_(LARGE).fill_(3),
    lambda: torch.ones(LARGE, requires_grad=True).detach(),
    lambda: torch.from_numpy(square()),
    lambda: torch.arange(LARGE).numpy(),
    lambda: np.stack([square()] * 2),
    lambda: np.pad(square(), 2),
    lambda: np.zeros(LARGE, np.complex64),
    lambda: square().T,
    lambda: square()[16:],
]


@dataclasses.dataclass
class Located:
    array: object
    place: str


def make_and_locate(indices):
    array = MAKERS[indices[0]]()
    # A dataclass is pickled, and a tuple is walked.
    return Located(array, place_of(array)) if indices[0] % 2 else (array, place_of(array))


def facts_of(array):
    if isinstance(array, np.ndarray):
        return array.dtype, array.shape, array.strides, str(array.flags), array.tobytes()
    layout = array.dtype, array.shape, array.stride(), array.storage_offset(), array.is_shared()
    return *layout, array.untyped_storage().nbytes(), array.float().numpy().tobytes()


def test_whatever_a_collate_function_makes_arrives_as_on_stock_with_no_copy():
    loaders = (
        batches(make_and_locate, len(MAKERS), kind) for kind in (DataLoader, data.DataLoader)
    )
    for number, pair in enumerate(zip(*loaders, strict=True)):
        ours, stock = (each if number % 2 else Located(*each) for each in pair)
        assert facts_of(ours.array) == facts_of(stock.array), number
        assert place_of(ours.array) == ours.place, number


def test_a_new_tensor_looks_private_in_its_worker():
    def collate(_indices):
        tensor = torch.ones(LARGE)
        before = tensorlease.is_shared(tensor), tensor.is_shared()
        return before, tensor.resize_(4 * LARGE)[:LARGE].sum().item()

    assert list(batches(collate)) == [((True, False), LARGE)]


KEPT = {
    "a tensor": lambda: (tensor := torch.zeros(LARGE), tensor),
    "a tensor's array": lambda: (tensor := torch.zeros(LARGE), tensor.numpy())[::-1],
    "a small view": lambda: ((tensor := torch.zeros(LARGE))[:2], tensor),
    "an array": lambda: (array := np.zeros(LARGE), array),
    "an array under a tensor": lambda: (array := np.zeros(LARGE), torch.from_numpy(array)),
    "a memoryview": lambda: (memoryview(array := np.zeros(LARGE)), array),
}


@pytest.mark.parametrize("kind", KEPT)
def test_a_buffer_that_a_worker_keeps_is_independent_of_its_batches(kind):
    kept = []

    def collate(indices):
        if indices[0] == 0:
            buffer, batch = KEPT[kind]()
            kept.append(buffer)
            return batch
        # With a prefetch factor of 1, the last task is sent after the first batch was written.
        kept[0][0] = 7
        return float(kept[0][1])

    iterator = iter(batches(collate, 3, prefetch_factor=1))
    batch = next(iterator)
    batch[1] = 9
    assert list(iterator) == [0, 0]
    assert batch[:2].tolist() == [0, 9]


class Refilling(data.IterableDataset):
    def __iter__(self):
        batch = torch.empty(LARGE)
        for number in range(12):
            yield batch.fill_(number)


def test_a_generator_that_refills_its_batch_changes_no_earlier_batch():
    received = list(DataLoader(Refilling(), None, num_workers=1))
    assert [batch.unique().tolist() for batch in received] == [[number] for number in range(12)]


class Lease:
    """This clears its array when it is dropped in the process that made it."""

    def __init__(self):
        self.array, self.pid = np.ones(LARGE), os.getpid()

    def __del__(self):
        if self.pid == os.getpid():
            self.array.fill(0)


def test_a_finalizer_that_clears_its_array_changes_no_batch():
    def collate(indices):
        if indices[0] == 0:
            return [Lease()]
        batch = Located(np.ones(LARGE), 0)
        weakref.finalize(batch, batch.array.fill, 0)
        return [batch]

    assert [batch.array.sum() for (batch,) in batches(collate, 2)] == [LARGE, LARGE]


def test_a_huge_array_is_made_in_the_domain_only_once_batches_are_as_large():
    def collate(indices):
        zeros, table = np.zeros(33 << 20, np.uint8), torch.empty(300 << 20, dtype=torch.uint8)
        return [*map(tensorlease.is_shared, (zeros, table))], zeros if indices[0] else None

    are_shared = [each for each, _ in batches(collate, 3)]
    assert are_shared == [[False, False], [False, False], [True, False]]


def test_arrays_of_one_allocation_alias_as_on_stock():
    def collate(_indices):
        array, tensor = np.zeros(LARGE), torch.zeros(4, LARGE)
        return [array, array[:], torch.from_numpy(array), tensor[0], tensor, *tensor]

    def writes_seen(make):
        (batch,) = batches(collate, make=make)
        for number, each in enumerate(batch):
            each += 2**number
        return [float(each.sum()) for each in batch]

    assert writes_seen(DataLoader) == writes_seen(data.DataLoader)


def test_zeros_are_zero_on_recycled_pages():
    def collate(_indices):
        return np.zeros(LARGE), torch.zeros(LARGE)

    addresses = set()
    for batch in batches(collate, 20):
        for array in batch:
            assert not array.any()
            array += 1
            addresses.add(place_of(array))
    assert len(addresses) < 20


def test_a_small_view_does_not_keep_its_large_allocation():
    def collate(_indices):
        views = np.ones(64 * LARGE)[:LARGE], torch.from_numpy(np.ones(64 * LARGE)[:LARGE])
        return [(view, place_of(view)) for view in views]

    (batch,) = batches(collate)
    assert all(view.sum() == LARGE and place_of(view) != place for view, place in batch)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_dataset_that_makes_what_is_sent_has_it_made_in_shared_memory(batch_size):
    def sample(index):
        tensor = torch.full((LARGE,), index)
        return [tensor, place_of(tensor)]

    options = {"collate_fn": lambda samples: samples[0]} if batch_size else {}
    loader = DataLoader(loading.Mapped(sample, 4), batch_size, num_workers=1, **options)
    is_in_place = [place_of(tensor) == place for tensor, place in loader]
    assert is_in_place == [batch_size is None, True, True, True]


def test_samples_that_are_stacked_take_no_shared_memory():
    dataset = loading.Mapped(lambda _index: torch.ones(LARGE), 8)

    def collate(samples):
        return torch.stack(samples), any(map(tensorlease.is_shared, samples))

    assert not any(each for _, each in DataLoader(dataset, 2, num_workers=1, collate_fn=collate))


def write_on_both_sides_of_a_fork(arrays):
    """The parent adds 1 and then the child adds 2. Returns whether each saw only its own write."""
    has_written, tell_child = os.pipe()
    if (child := os.fork()) == 0:
        os.read(has_written, 1)
        for array in arrays:
            array += 2
        os._exit(0 if all((array == 2).all() for array in arrays) else 1)
    for array in arrays:
        array += 1
    os.write(tell_child, b"!")
    os.close(has_written)
    os.close(tell_child)
    return os.waitpid(child, 0)[1] == 0 and all((array == 1).all() for array in arrays)


def test_a_worker_that_forks_and_its_child_have_separate_arrays():
    def collate(_indices):
        arrays = [np.zeros(LARGE), torch.zeros(LARGE)]
        assert all(map(tensorlease.is_shared, arrays))
        assert write_on_both_sides_of_a_fork(arrays)
        return arrays

    # The later batches are made on the pages of the earlier ones.
    assert all((array == 1).all() for batch in batches(collate, 6) for array in batch)


def test_arrays_that_have_arrived_are_separate_from_a_forked_childs():
    for array in batches(lambda _indices: np.zeros(LARGE), 10):
        assert write_on_both_sides_of_a_fork([array])


def test_a_cache_and_a_list_of_batches_fit_beside_a_small_domain():
    source = """
        import numpy as np, torch, tensorlease.torch
        cache = []
        def collate(indices):
            cache.append(torch.ones(1 << 18))
            return np.full(1 << 20, indices[0], np.uint8)
        options = {"collate_fn": collate, "multiprocessing_context": "fork"}
        loader = tensorlease.torch.DataLoader(range(100), num_workers=1, **options)
        print(all((batch == number).all() for number, batch in enumerate(list(loader))))
    """
    assert run_script(source, TENSORLEASE_CAPACITY="32M") == "True\n"


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan replaces malloc")
@pytest.mark.parametrize(
    "make",
    # By itself, glibc keeps at most 64 MiB, and no allocation of 32 MiB.
    [lambda: [bytearray(24 << 20) for _ in range(3)], lambda: torch.ones(9 << 20)],
)
@pytest.mark.parametrize("from_thread", [False, True])
def test_a_workers_temporaries_fault_in_no_new_pages(make, from_thread):
    def count_faults(_index):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        make()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    loader = DataLoader(loading.Mapped(count_faults, 14), 1, num_workers=1, timeout=60)
    # A worker that another thread forks has that thread's arena, which glibc trims by other rules.
    with ThreadPoolExecutor() as threads:
        faults = threads.submit(list, loader).result(60) if from_thread else list(loader)
    # A small allocation may settle in the gap that an array has left, which moves that array once.
    assert sum(count >= 100 for count in faults[2:]) <= 1


class Holding(data.IterableDataset):
    def __init__(self, is_sent):
        # Unlike a tensor, an array stays private in a worker that is not forked.
        self.is_sent, self.ready = is_sent, np.ones(LARGE)

    def __iter__(self):
        for _ in range(12):
            batch = torch.ones(LARGE)
            yield batch if self.is_sent else self.ready, tensorlease.is_shared(batch)


@pytest.mark.parametrize("is_sent", [True, False])
def test_a_generator_stays_in_shared_memory_only_if_it_makes_what_it_sends(is_sent):
    were_shared = [each for _, each in DataLoader(Holding(is_sent), None, num_workers=1)]
    assert were_shared == [True] * 8 + [is_sent] * 4
