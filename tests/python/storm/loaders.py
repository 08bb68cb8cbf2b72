# SPDX-License-Identifier: Apache-2.0
"""Defines the scenes of the DataLoader and served loaders. Epochs must be whole and in order."""

import contextlib
import os
import threading
import time
from functools import partial

import torch
from torch.utils import data

import tensorlease
from storm import messages
from storm.actor import WORKERS, Actor
from tensorlease.torch import DataLoader

_BATCH = 2
_LENGTH = 120


class _Mapped(data.Dataset):
    def __len__(self):
        return _LENGTH

    def __getitem__(self, index):
        return messages.make(0, index)


class _Streamed(data.IterableDataset):
    """The workers take turns at the batches, so that the items come in order."""

    def __iter__(self):
        worker = data.get_worker_info().id
        return (messages.make(0, i) for i in range(_LENGTH) if i // _BATCH % WORKERS == worker)


def _start_worker(actor, worker):
    actor.workers[worker] = os.getpid()


def _make_loader(actor, dataset, **options):
    return DataLoader(
        dataset,
        _BATCH,
        collate_fn=list,
        num_workers=WORKERS,
        worker_init_fn=partial(_start_worker, actor),
        multiprocessing_context="fork",
        persistent_workers=actor.random.random() < 0.7,
        **options,
    )


def _read_epoch(actor, loader, is_shuffled=False):
    """Reads an epoch and checks its batches. Some epochs are left early, at a random point."""
    end = actor.random.randrange(5 * _LENGTH)
    serials = []
    for batch in actor.exhaust(actor.retry(lambda: iter(loader))):
        serials += [messages.check(message, actor.faults)[1] for message in batch]
        actor.advance()
        if len(serials) > end:
            break
    wanted = min(_LENGTH, (end // _BATCH + 1) * _BATCH)
    if len(set(serials)) < len(serials):
        actor.faults.add("repeated", f"{actor.name} got the epoch {serials}")
    elif len(serials) != wanted or not (is_shuffled or serials == list(range(wanted))):
        actor.faults.add("lost", f"{actor.name} got the epoch {serials}")


def _load(dataset, actor):
    while actor.should_run:
        options = {}
        if isinstance(dataset, _Mapped):
            options = {"restart_workers": 10**6, "shuffle": actor.random.random() < 0.5}
            options["generator"] = torch.Generator().manual_seed(actor.random.getrandbits(32))
        loader = _make_loader(actor, dataset, **options)
        for _ in range(4):
            _read_epoch(actor, loader, options.get("shuffle"))


class LoaderScene:
    def __init__(self):
        self.actors = [
            Actor("map-style loader", partial(_load, _Mapped()), killable_workers=True),
            Actor("iterable loader", partial(_load, _Streamed())),
        ]

    def audit(self, _faults):
        """The actors check their own epochs."""


class _StopServingError(Exception):
    pass


def _ask_when_stopping(server):
    """Asks the server for an epoch once it should stop, since it checks that only when asked.

    The trainers have left by then.
    """
    while True:
        time.sleep(0.05)
        if not server.should_run:
            with contextlib.suppress(TimeoutError, tensorlease.ServerError):
                next(iter(tensorlease.ServedLoader(tensorlease.Domain(), "storm", timeout=1)))


class ServedScene:
    """Has a server and two trainers, which may get `ServerError` only if the server is killable."""

    def __init__(self, killable_server):
        self._is_server_killable = killable_server
        self.actors = [
            *(Actor(f"trainer {number}", self._train) for number in range(2)),
            Actor(
                "server",
                self._serve,
                killable=killable_server,
                interruptible=killable_server,
                killable_workers=True,
            ),
        ]

    def _serve(self, actor):
        class Batches:
            def __iter__(self):
                for batch in loader:
                    actor.advance()
                    yield batch

        def end_if_stopping(_epoch):
            if not actor.should_run:
                raise _StopServingError

        loader = _make_loader(actor, _Mapped(), restart_workers=10**6)
        domain = tensorlease.Domain()
        options = {"patience": 0.5, "set_epoch": end_if_stopping}
        threading.Thread(target=_ask_when_stopping, args=(actor,), daemon=True).start()
        with contextlib.suppress(_StopServingError):
            actor.retry(lambda: tensorlease.serve(domain, "storm", Batches(), **options))

    def _train(self, actor):
        loader = tensorlease.ServedLoader(tensorlease.Domain(), "storm")
        while actor.should_run:
            try:
                _read_epoch(actor, loader)
            except tensorlease.ServerError:
                if not self._is_server_killable:
                    raise

    def audit(self, _faults):
        """The actors check their own epochs."""


SCENES = {
    "loader": LoaderScene,
    "served-loader": partial(ServedScene, killable_server=False),
    "served-loader-deaths": partial(ServedScene, killable_server=True),
}
