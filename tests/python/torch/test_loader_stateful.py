# SPDX-License-Identifier: Apache-2.0
"""`install` covers torchdata's `StatefulDataLoader`. The control is that loader without `install`.

For a longer check, set KILLS to the number of kills for each kind of loader.
"""

import contextlib
import copy
import multiprocessing
import os
import signal
import threading
import types

import loading
import pytest
import torch
from interrupting import Sweep, one_step
from loading import Mapped, assert_same
from support import die, finish, run, run_script, start
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import tensorlease
from tensorlease.torch import install, uninstall

pytestmark = [pytest.mark.filterwarnings("ignore:.*set_vital"), loading.more_workers_than_cores]
KILLS = int(os.environ.get("KILLS", "2"))


@contextlib.contextmanager
def installed(is_wanted=True):
    try:
        if is_wanted:
            install()
        yield
    finally:
        uninstall()


def row(index):
    return torch.full((8192,), index)


class Resumable(IterableDataset):
    """Each worker has a stream of another length, and a place in it."""

    place = 0

    def __iter__(self):
        worker = get_worker_info().id
        while self.place < 9 - 4 * worker:
            self.place += 1
            yield row(100 * worker + self.place)
        self.place = 0

    def state_dict(self):
        return {"place": torch.tensor(self.place)}

    def load_state_dict(self, state):
        self.place = int(state["place"])


KINDS = {
    "shuffled": (Mapped(row, 13), {"shuffle": True}),
    "persistent": (Mapped(row, 13), {"shuffle": True, "persistent_workers": True}),
    "rare snapshots": (Mapped(row, 13), {"snapshot_every_n_steps": 3}),
    "torch's sampler": (
        Mapped(row, 13),
        {"batch_size": 1, "batch_sampler": BatchSampler(range(13), 2, False)},
    ),
    "iterable": (Resumable(), {}),
    "persistent iterable": (Resumable(), {"persistent_workers": True}),
    "stateless iterable": (loading.Streamed(row, 13), {}),
}


def make(kind):
    dataset, options = KINDS[kind]
    torch.manual_seed(0)
    return StatefulDataLoader(dataset, **{"batch_size": 2, "num_workers": 2} | options)


def resume(kind, state, count):
    """Returns the loader, and the next batches with the state after each. Epochs follow on."""
    loader, steps = make(kind), []
    loader.load_state_dict(state)
    while len(steps) < count:
        for batch in loader:
            steps.append((batch, copy.deepcopy(loader.state_dict())))
            if len(steps) == count:
                break
    return loader, steps


@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_states_are_torchdatas_after_each_kill(kind, tmp_path):
    path = tmp_path / "steps"

    def train(state, count):
        install()
        _loader, steps = resume(kind, state, count)
        assert all(tensorlease.is_shared(batch) for batch, _ in steps)
        torch.save(steps, path)
        die()

    ours, stock = [(None, {})], [(None, {})]
    # Torchdata itself miscounts the batches of a stateless stream after its first resumption.
    for number in range(2 if kind == "stateless iterable" else KILLS):
        # Each side resumes from the state that the other has saved.
        count = 1 + (2 + 3 * number) % 5
        finish(start(train, stock[-1][1], count), -signal.SIGKILL)
        stock = resume(kind, ours[-1][1], count)[1]
        ours = torch.load(path)
        assert_same(ours, stock)


def test_a_subclass_and_a_loader_that_exists_are_covered_until_uninstall():
    class Ranked(StatefulDataLoader):
        def state_dict(self):
            return {"rank 0": super().state_dict()}

    loader = Ranked(Mapped(row, 2), 2, num_workers=1)
    with installed():
        assert loader.state_dict()["rank 0"]["_steps_since_snapshot"] == 0
        assert tensorlease.is_shared(next(iter(loader)))
        assert not tensorlease.is_shared(next(iter(Ranked(Mapped(row, 2), 2))))
    assert not tensorlease.is_shared(next(iter(loader)))


def test_its_batches_are_born_shared_and_counted():
    def collate(samples):
        return torch.cat(samples).repeat(64)

    with installed():
        loader = StatefulDataLoader(Mapped(row, 8), 2, num_workers=1, collate_fn=collate)
        size = sum(batch.nbytes for batch in loader)
        assert loader.stats().batches == 4 and loader.stats().bytes_copied < size / 2


def test_torchdata_may_be_imported_after_install_and_may_not_fit():
    run_script("""
        import os, sys, warnings, torch, tensorlease
        from tensorlease.torch import install, status, uninstall

        install()
        torch.multiprocessing.set_start_method("fork")  # A forked child cannot use a fork server.
        list(torch.utils.data.DataLoader(range(1), num_workers=1))
        assert "torchdata" not in sys.modules
        from torchdata.stateful_dataloader import StatefulDataLoader, stateful_dataloader

        def is_covered():
            return tensorlease.is_shared(next(iter(loader)))

        with warnings.catch_warnings(action="ignore"):
            loader = StatefulDataLoader(torch.ones(2, 8192), 2, num_workers=1)
        if os.fork() == 0:
            iterator = stateful_dataloader._StatefulMultiProcessingDataLoaderIter
            stock = iterator._get_main_state
            iterator._get_main_state = lambda self, more=None: stock(self)
            with warnings.catch_warnings(record=True, action="always") as caught:
                assert not is_covered() and not is_covered()
            (text,) = [str(each.message) for each in caught if each.category is RuntimeWarning]
            assert "_get_main_state has other parameters" in text
            assert "_get_main_state has other parameters" in str(status())
            os._exit(0)
        assert os.wait()[1] == 0
        assert is_covered() and status().left_to_torch == {}
        uninstall()
        assert not is_covered() and "torchdata" not in str(status())
        sys.stdout.flush()
        os._exit(0)
    """)


@pytest.mark.frameworks
def test_accelerates_loader_resumes():
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    def prepare():
        loader = DataLoader(Mapped(row, 8), 2, num_workers=1)
        return prepare_data_loader(loader, use_stateful_dataloader=True)

    def check():
        PartialState(cpu=True)
        install()
        first, second = prepare(), prepare()
        assert tensorlease.is_shared(next(iter(first)))
        second.load_state_dict(first.state_dict())
        assert [int(batch[0, 0]) for batch in second] == [2, 4, 6]

    run(check)


class Tally(Mapped):
    """The state has tensors that change in place, in ways that torch does not always count."""

    def __init__(self):
        super().__init__(row, 3)
        self.plain, self.listed, self.held = torch.zeros(2), [(torch.zeros(2),)], torch.zeros(2)
        self.holder = types.SimpleNamespace(count=self.held)

    def __getitem__(self, index):
        self.plain += 1
        self.listed[0][0].data.add_(1)
        self.held.numpy()[:] += 1
        return index

    def state_dict(self):
        return {"plain": self.plain, "listed": self.listed, "holder": self.holder}

    def load_state_dict(self, state):
        vars(self).update(state, held=state["holder"].count)


@pytest.mark.usefixtures("forking")
def test_a_tensor_that_changes_in_place_is_saved_as_it_was_after_the_batch():
    with installed():
        loader = StatefulDataLoader(Tally(), num_workers=1)
        next(iter(loader))
        loader.load_state_dict(copy.deepcopy(loader.state_dict()))
        states = [loader.state_dict()["_snapshot"]["_worker_snapshots"] for _ in loader]
    for count, state in zip((2, 3), states, strict=True):
        state = state["worker_0"]["dataset_state"]
        tensors = state["plain"], state["listed"][0][0], state["holder"].count
        assert [tensor.tolist() for tensor in tensors] == [[count, count]] * 3


@pytest.mark.usefixtures("forking")
def test_errors_arrive_in_their_place():
    class LocalError(KeyError):
        pass

    def fail(index):
        if index == 0:
            raise LocalError(index)
        return threading.Lock() if index == 2 else index

    with installed():
        options = {"num_workers": 2, "snapshot_every_n_steps": None}
        batches = iter(StatefulDataLoader(Mapped(fail, 4), None, **options))
        with pytest.raises(LocalError):
            next(batches)
        assert next(batches) == 1
        with pytest.raises(TypeError, match="pickle"):
            next(batches)
        with pytest.raises(RuntimeError, match="worker 0 could not send its state"):
            next(batches)
        with pytest.raises(LocalError):
            iter(StatefulDataLoader(range(2), num_workers=1, worker_init_fn=fail))


def test_persistent_workers_are_replaced_after_a_death():
    with installed():
        loader = StatefulDataLoader(range(3), None, num_workers=1, persistent_workers=True)
        assert list(loader) == [0, 1, 2]
        (worker,) = multiprocessing.active_children()
        worker.kill()
        with pytest.raises(RuntimeError, match="SIGKILL"):
            iter(loader)
        assert list(loader) == [0, 1, 2]


def test_an_interrupted_next_changes_neither_the_batches_nor_the_state():
    def make():
        sampler = BatchSampler(range(6), 2, False)
        options = {"num_workers": 1, "persistent_workers": True, "generator": torch.Generator()}
        return StatefulDataLoader(range(6), batch_sampler=sampler, **options)

    def check():
        stock = make()
        wanted = [(batch, stock.state_dict()) for batch in stock]
        install()
        ours = make()
        for sweep in Sweep(step=5):
            batches, got = iter(ours), []
            while len(got) < len(wanted):
                before = ours.state_dict()
                if not (taken := sweep.attempt(one_step(batches))):
                    assert_same(ours.state_dict(), before)
                got.append((taken[0][0] if taken else next(batches), ours.state_dict()))
            assert_same(got, wanted)

    run(check)
