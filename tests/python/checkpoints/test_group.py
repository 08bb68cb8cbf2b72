# SPDX-License-Identifier: Apache-2.0
"""Tests the checkpoints of several ranks, each with a domain of its own as on several hosts."""

import contextlib
import errno
import inspect
import os
import resource
import signal
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpointing import loaded, new_domain, state_of, steps_in, stopped, value_of, writers_of
from ranks import start_ranks
from support import WAIT_LIMIT, die, finish, wait_until
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import tensorlease
from tensorlease.torch import Checkpointer


class Job:
    """A job keeps its ranks' domains between starts. With folders, each rank has its own."""

    def __init__(self, path, has_folders=False):
        self._path, self.domains = path, [new_domain() for _ in range(3)]
        self.folders = [path / f"host-{rank}" if has_folders else None for rank in range(3)]

    def run(self, body, size=2, exit_code=0, **options):
        def main():
            rank = dist.get_rank()
            place = self.domains[rank], "run", self.folders[rank], dist.group.WORLD
            checkpoints = Checkpointer(*place, **options)
            body(checkpoints, rank)
            meet()
            if exit_code:
                die()

        for child in start_ranks(self._path, *[main] * size):
            finish(child, exit_code)

    def crash(self, body, **options):
        self.run(body, exit_code=-signal.SIGKILL, **options)

    def steps_on_disk(self, rank):
        return steps_in(self.folders[rank], f"rank-{rank}-of-2")


def meet():
    dist.all_reduce(torch.zeros(1))


def save(checkpoints, steps, offset=0):
    for step in steps:
        checkpoints.save(step, state_of(step + offset))


def test_a_stale_step_from_before_a_restart_is_never_mixed_with_a_new_one(tmp_path):
    def first(checkpoints, rank):
        assert checkpoints.load() is None
        save(checkpoints, range(1, 7 if rank == 0 else 3), 100 * rank)

    def second(checkpoints, rank):
        assert loaded(checkpoints) == (2, 2 + 100 * rank)
        if rank == 1:
            save(checkpoints, [3, 4], 1000)

    def third(checkpoints, rank):
        assert loaded(checkpoints) == (2, 2 + 100 * rank)
        for step in 3, 4, 1:
            save(checkpoints, [step], 2000)
            assert loaded(checkpoints) == (step, step + 2000)
        assert len(job.domains[rank].catalog().names()) == 2

    job = Job(tmp_path)
    for body in first, second, third:
        job.crash(body)


def test_a_rank_that_is_too_far_ahead_waits_and_a_failed_save_is_skipped(tmp_path):
    def body(checkpoints, rank):
        save(checkpoints, range(1, 6 if rank == 0 else 2))
        meet()
        if rank == 0:
            with pytest.raises(tensorlease.DeadlineError, match="rank 1 stayed too far behind"):
                save(checkpoints, [6])
            assert len(job.domains[0].catalog().names()) == 5
        meet()
        if rank == 1:
            save(checkpoints, range(2, 7))
        assert loaded(checkpoints) == (5, 5)
        for step in range(7, 15):
            if rank == 0:
                save(checkpoints, [step])
            else:
                with pytest.raises(TypeError):
                    checkpoints.save(step, threading.Lock())
            assert loaded(checkpoints) == (5, 5)
        save(checkpoints, [15])
        assert loaded(checkpoints) == (15, 15)

    job = Job(tmp_path)
    job.run(body, timeout=0.05)


def test_ranks_that_save_different_steps_are_told(tmp_path):
    def body(checkpoints, rank):
        save(checkpoints, [1, 2 + rank])
        assert loaded(checkpoints) == (1, 1)
        with pytest.raises(ValueError, match="every rank must save the same steps in turn"):
            save(checkpoints, [4])

    Job(tmp_path).run(body)


def test_another_size_is_refused_and_lost_memory_is_reported(tmp_path):
    def resize(checkpoints, rank):
        with pytest.raises(ValueError, match=r"step 1 of 'run'.* size 2, and this one has size 3"):
            checkpoints.load()

    def start_over(checkpoints, rank):
        with pytest.warns(RuntimeWarning, match=r"whose steps are \{0: \[1\], 1: \[\]\}"):
            assert checkpoints.load() is None

    job = Job(tmp_path)
    job.run(lambda checkpoints, rank: save(checkpoints, [1]))
    job.run(resize, size=3)
    job.domains[1] = new_domain()
    job.run(start_over)


@pytest.mark.parametrize("has_folders", [False, True])
def test_ranks_that_have_changed_hosts_do_not_start_over(tmp_path, has_folders):
    def first(checkpoints, rank):
        save(checkpoints, [1])
        if has_folders:
            checkpoints.release()

    def moved(checkpoints, rank):
        with pytest.raises(ValueError, match="step 1 of 'run': the ranks have changed hosts"):
            checkpoints.load()

    job = Job(tmp_path, has_folders)
    job.run(first)
    for places in job.domains, job.folders:
        places[:2] = places[1], places[0]
    job.run(moved)


def test_a_second_rank_that_saves_without_the_group_is_refused(tmp_path):
    def body(_, rank):
        checkpoints = Checkpointer(job.domains[2], "run")
        if rank == 0:
            save(checkpoints, [1])
        meet()
        if rank == 1:
            with pytest.raises(ValueError, match="Pass the ranks' process group"):
                save(checkpoints, [1], 100)
        meet()
        if rank == 0:
            save(checkpoints, [2])
        meet()
        assert loaded(checkpoints) == (2, 2)

    job = Job(tmp_path)
    job.run(body)


def test_the_folders_always_have_a_common_step_for_a_rank_that_lost_its_memory(tmp_path):
    def first(checkpoints, rank):
        for step in range(1, 7):
            save(checkpoints, [step])
            checkpoints.wait(WAIT_LIMIT)
            meet()
        assert job.steps_on_disk(rank) in ([5, 6], [4, 5, 6])
        meet()
        if rank == 0:
            for step in range(7, 11):
                save(checkpoints, [step])
                checkpoints.wait(WAIT_LIMIT)
        else:
            (writer,) = writers_of(job.folders[1])
            with stopped(writer):
                save(checkpoints, [7, 8])
                os.kill(writer, signal.SIGKILL)

    def expect(step):
        def body(checkpoints, rank):
            assert loaded(checkpoints) == (step, step)

        return body

    job = Job(tmp_path, has_folders=True)
    job.crash(first, keep=1)
    job.domains[0] = new_domain()
    job.crash(expect(8))
    job.domains[1] = new_domain()
    job.crash(expect(6))


def test_a_slow_disk_bounds_a_ranks_memory_and_a_full_one_stops_no_snapshot(tmp_path):
    def body(checkpoints, rank):
        def save_in_step(step):
            try:
                save(checkpoints, [step])
            except OSError as error:
                errors.append(error)
            meet()

        errors = []
        save_in_step(1)
        checkpoints.wait(WAIT_LIMIT)
        (writer,) = writers_of(job.folders[rank])
        with stopped(writer) if rank == 1 else contextlib.nullcontext():
            for step in range(2, 20):
                save_in_step(step)
                assert len(job.domains[rank].catalog().names()) <= 5
            if rank == 1:
                for pid in writer, 0:
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        assert not errors
        for step in range(20, 24):
            if rank == 1:
                wait_until(lambda: not writers_of(job.folders[1]) or errors)
            save_in_step(step)
        assert {error.errno for error in errors} == ({errno.EFBIG} if rank == 1 else set())
        assert loaded(checkpoints) == (23, 23)

    job = Job(tmp_path, has_folders=True)
    job.crash(body, keep=1)
    wait_until(lambda: not writers_of(tmp_path))
    assert job.steps_on_disk(0)[0] == 1 and job.steps_on_disk(1) == [1]


def test_the_writers_finish_a_common_step_after_a_kill(tmp_path):
    def body(checkpoints, rank):
        save(checkpoints, range(1, 30 + 2 * rank))

    job = Job(tmp_path, has_folders=True)
    job.crash(body)
    wait_until(lambda: not writers_of(tmp_path))
    assert max(set(job.steps_on_disk(0)) & set(job.steps_on_disk(1))) == 29


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")  # Torch 2.6 uses it itself.
def test_shards_of_dtensors_are_saved_and_staged_for_async_save(tmp_path):
    def body(checkpoints, rank):
        mesh = DeviceMesh("cpu", [0, 1])
        local = torch.full((2, 3), float(rank))
        state = {"weight": DTensor.from_local(local, mesh, [Shard(0)]), "other": state_of(5)}
        writer = dcp.FileSystemWriter(tmp_path / "dcp")
        if "async_stager" in inspect.signature(dcp.async_save).parameters:
            saving = dcp.async_save(
                state, storage_writer=writer, async_stager=checkpoints.stager(5)
            )
        else:
            writer.stage = checkpoints.stager(5).stage
            saving = dcp.async_save(state, storage_writer=writer)
        local.fill_(9)
        state["other"]["tensors"][0].fill_(9)
        saving.result(WAIT_LIMIT)

        step, ours = checkpoints.load()
        dcp.load(state, checkpoint_id=tmp_path / "dcp")
        for each in ours, state:
            assert each["weight"].full_tensor()[:, 0].tolist() == [0, 0, 1, 1]
            assert value_of(each["other"]) == step == 5

    Job(tmp_path).run(body)


def test_what_is_staged_stays_as_it_was_through_later_saves():
    checkpoints = Checkpointer(new_domain(), "run")
    staged = checkpoints.stager(1).stage(state_of(1))
    save(checkpoints, range(2, 6))
    assert value_of(staged) == 1 and tensorlease.is_shared(staged["tensors"][0])
