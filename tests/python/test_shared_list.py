# SPDX-License-Identifier: Apache-2.0
"""Tests how a `SharedList` is read, pickled and sent between processes."""

import copy
import os
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import support
import torch

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease import SharedList

ITEMS = ["a", "\udcff ü", b"", None, 1.5, ("path", 3), {"boxes": [[1, 2]]}]


@pytest.mark.parametrize("items", [ITEMS, []])
def test_it_reads_like_the_list_that_it_was_made_from(domain, items):
    shared = SharedList(iter(items), domain=domain)
    assert isinstance(shared, Sequence)
    assert (len(shared), list(shared), list(reversed(shared))) == (len(items), items, items[::-1])
    assert [shared[index] for index in range(-len(items), len(items))] == items + items
    assert (shared[1:99:2], shared[::-1]) == (items[1:99:2], items[::-1])
    for index in (len(items), -len(items) - 1):
        with pytest.raises(IndexError, match=f"index {index} .* of {len(items)} items"):
            shared[index]


def test_any_integer_is_an_index_and_nothing_else_is(domain):
    shared = SharedList(ITEMS, domain=domain)
    assert shared[np.int32(4)] == shared[torch.tensor(4)] == 1.5
    with pytest.raises(TypeError, match="integer"):
        shared[1.0]


def test_it_cannot_be_changed(domain):
    shared = SharedList([[1], torch.zeros(2)], domain=domain)
    shared[0].append(2)
    shared[1].add_(1)
    assert (shared[0], shared[1].tolist()) == ([1], [0, 0])
    with pytest.raises(TypeError):
        shared[0] = 1
    assert copy.copy(shared) is copy.deepcopy(shared) is shared


class Index(SharedList):
    pass


class SavesItsList:
    """This object pickles its list with plain pickle while it is being sent."""

    def __init__(self, shared):
        self.shared = shared

    def __reduce__(self):
        return bytes, (pickle.dumps(self.shared),)


@pytest.mark.parametrize("items", [ITEMS, []])
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_plain_pickle_has_the_items_and_holds_nothing(domain, items, protocol):
    data = pickle.dumps(SharedList(items, domain=domain), protocol)
    domain.check_no_leaks()
    for _ in range(2):
        loaded = pickle.loads(data)
        assert (type(loaded), list(loaded)) == (SharedList, items)


def test_a_checkpoint_loads_after_its_writer_and_its_domain_have_ended(tmp_path):
    def save():
        shared = SharedList(ITEMS, domain=tensorlease.Domain(f"writer-{os.getpid()}"))
        torch.save({"index": shared, "nested": SharedList([shared])}, tmp_path / "saved.pt")

    support.run(save)
    loaded = torch.load(tmp_path / "saved.pt", weights_only=False)
    assert list(loaded["index"]) == list(loaded["nested"][0]) == ITEMS


def test_a_pickle_that_is_made_during_a_put_has_the_items(domain, queue):
    data = support.through(queue, SavesItsList(SharedList(ITEMS, domain=domain)))
    domain.check_no_leaks()
    assert list(pickle.loads(data)) == ITEMS


@pytest.mark.parametrize("kind", [SharedList, Index])
@pytest.mark.parametrize("transport", ["native", "queue", "pipe", "forking pickler"])
def test_between_processes_it_is_a_reference(domain, queue, kind, transport):
    shared = kind(map(str, range(10_000)), domain=domain if transport == "native" else None)
    if kind is Index:
        shared.split = "train"
    if transport == "pipe":
        reader, writer = mp.Pipe(duplex=False)
        writer.send(shared)
        assert reader.poll(support.WAIT_LIMIT)
        got = reader.recv()
    elif transport == "forking pickler":
        got = pickle.loads(ForkingPickler.dumps(shared))
    else:
        got = support.through(queue if transport == "native" else mp.Queue(), shared)
    assert (type(got), got[-1]) == (kind, "9999")
    assert got._storage.data_ptr() == shared._storage.data_ptr()
    assert kind is SharedList or got.split == pickle.loads(pickle.dumps(got)).split == "train"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_starting_process_gets_a_reference(method):
    support.run_script(
        """
        import multiprocessing, sys, tensorlease
        shared = tensorlease.SharedList(range(1000))
        check = "assert shared[-1] == 999 and shared._storage.domain.stats().held.storages == 1"
        context = multiprocessing.get_context(sys.argv[1])
        child = context.Process(target=exec, args=(check, {"shared": shared}), daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        """,
        method,
    )


def test_the_domain_must_be_one():
    with pytest.raises(TypeError, match=r"tensorlease\.Domain or None, not 'train'"):
        SharedList([1], domain="train")


def test_in_a_queue_it_outlives_its_sender(domain, queue):
    support.run(lambda: queue.put({"index": SharedList(ITEMS, domain=domain)}))
    assert list(queue.get(timeout=support.WAIT_LIMIT)["index"]) == ITEMS


class WithSlot(SharedList):
    __slots__ = ("name",)


def test_a_subclass_keeps_its_slots(domain, queue):
    shared = WithSlot([1], domain=domain)
    shared.name = "train"
    for arrived in support.through(queue, shared), pickle.loads(pickle.dumps(shared)):
        assert (list(arrived), arrived.name) == ([1], "train")


def test_a_file_in_the_first_stored_format_loads():
    stored = bytes.fromhex(
        "80049567000000000000008c1874656e736f726c656173652e5f7368617265645f6c697374948c0a53686172"
        "65644c697374949394298194433080059505000000000000008c0161942e80054b022e000000000000000000"
        "000010000000000000001500000000000000944b184e8794622e"
    )
    assert list(pickle.loads(stored)) == ["a", 2]
