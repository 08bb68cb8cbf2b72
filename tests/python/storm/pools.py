# SPDX-License-Identifier: Apache-2.0
"""Defines the scene of the multiprocessing drop-in's pool."""

import os
from functools import partial

import tensorlease.multiprocessing as mp
from storm import messages
from storm.actor import WORKERS, Actor, end_with_parent

_TASKS = 12


def _start_worker(actor):
    end_with_parent()
    actor.workers[mp.current_process()._identity[-1] % WORKERS] = os.getpid()


def _echo(message):
    return message


def _open_pool(actor):
    return mp.get_context("fork").Pool(WORKERS, _start_worker, (actor,))


def _map(actor):
    """Maps tasks over a pool whose workers are never killed, so every result must come."""
    with _open_pool(actor) as pool:
        while actor.should_run:
            method = actor.random.choice([pool.map_async, pool.imap, pool.imap_unordered])
            chunk = actor.random.choice([1, 5])
            tasks = [messages.make(0, serial) for serial in range(_TASKS)]
            job = actor.retry(partial(method, _echo, tasks, chunk))
            results = actor.retry(job.get) if method == pool.map_async else actor.exhaust(job)
            serials = [messages.check(result, actor.faults)[1] for result in results]
            if method == pool.imap_unordered:
                serials.sort()
            if serials != list(range(_TASKS)):
                kind = "lost" if len(serials) < _TASKS else "repeated"
                actor.faults.add(kind, f"{method.__name__} gave {serials}")
            actor.advance()


def _apply(actor):
    """Submits single tasks to a pool whose workers may be killed.

    Each death may fail one task. If a task gets no outcome, this loop never ends, and the
    supervisor reports the actor as wedged.
    """
    pending, serial, failed = {}, 0, 0
    with _open_pool(actor) as pool:
        while actor.should_run or pending:
            if actor.should_run and len(pending) < _TASKS:
                task = messages.make(1, serial)
                pending[serial] = actor.retry(partial(pool.apply_async, _echo, (task,)))
                serial += 1
            else:
                actor.retry(partial(pending[max(pending)].wait, 0.002))
            for number in [number for number, result in pending.items() if result.ready()]:
                try:
                    message = actor.retry(pending.pop(number).get)
                except mp.ProcessError:
                    failed += 1
                    continue
                if (label := messages.check(message, actor.faults)) != (1, number):
                    actor.faults.add("corrupt", f"task {number} got the result of {label}")
                actor.advance()
    if failed > actor.worker_deaths:
        actor.faults.add("lost", f"{failed} tasks failed for {actor.worker_deaths} deaths")


class PoolScene:
    def __init__(self):
        self.actors = [
            Actor("mapper", _map),
            Actor("applier", _apply, killable=False, killable_workers=True),
        ]

    def audit(self, _faults):
        """The actors check their own results."""


SCENES = {"pool": PoolScene}
