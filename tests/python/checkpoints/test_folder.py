# SPDX-License-Identifier: Apache-2.0
"""Tests the writer and its files."""

import errno
import os
import resource
import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpointing import loaded, new_domain, state_of, steps_in, stopped, value_of, writers_of
from support import WAIT_LIMIT, die, finish, run, start, wait_until

import tensorlease
from tensorlease.torch import Checkpointer

STORED = Path(__file__).with_name("stored")
EXAMPLE = Path(__file__).parents[3] / "examples/python/resume.py"


def test_the_writer_finishes_after_its_trainers_group_is_killed_and_then_ends(tmp_path):
    def train():
        os.setpgid(0, 0)
        checkpoints = Checkpointer(new_domain(), "run", tmp_path)
        for step in range(1, 6):
            checkpoints.save(step, state_of(step, 200_000))
        os.killpg(0, signal.SIGKILL)

    finish(start(train), -signal.SIGKILL)
    assert loaded(Checkpointer(new_domain(), "run", tmp_path)) == (5, 5)
    wait_until(lambda: not writers_of(tmp_path))
    assert {path.suffix for path in (tmp_path / "run/rank-0-of-1").iterdir()} == {".pt"}


def test_a_restarted_trainer_finds_the_writer_and_replaces_a_killed_one(tmp_path):
    domain = new_domain()
    checkpoints = Checkpointer(domain, "run", tmp_path)
    checkpoints.save(1, state_of(1))
    (writer,) = writers_of(tmp_path)
    run(lambda: Checkpointer(domain, "run", tmp_path).save(2, state_of(2)))
    assert steps_in(tmp_path)[-1] == 2  # The child has waited for the disk at its exit.
    assert writers_of(tmp_path) == [writer]

    os.kill(writer, signal.SIGKILL)
    checkpoints.save(3, state_of(3))
    checkpoints.wait(WAIT_LIMIT)
    assert steps_in(tmp_path) == [2, 3]
    del checkpoints
    wait_until(lambda: not writers_of(tmp_path))


def test_a_slow_disk_skips_checkpoints_and_never_holds_up_a_lone_trainer(tmp_path):
    domain = new_domain()
    checkpoints = Checkpointer(domain, "run", tmp_path, keep=9)
    checkpoints.save(1, state_of(1))
    checkpoints.wait(WAIT_LIMIT)
    with stopped(*writers_of(tmp_path)):
        for step in range(2, 9):
            checkpoints.save(step, state_of(step))
        assert len(domain.catalog().names()) == 2
        with pytest.raises(tensorlease.DeadlineError, match="did not reach"):
            checkpoints.wait(0.02)
    checkpoints.wait(WAIT_LIMIT)
    assert steps_in(tmp_path) == [1, 8]


def test_only_our_old_files_are_pruned_and_a_run_may_go_back(tmp_path):
    directory = tmp_path / "run/rank-0-of-1"
    directory.mkdir(parents=True)
    others = ["best.pt", "step-1.pt", "step-1-2.pt.bak", "step-01-2.pt", "notes.partial"]
    for name in *others, "step-1-2.partial":
        (directory / name).touch()
    checkpoints = Checkpointer(new_domain(), "run", tmp_path)
    for step in 10, 20, 30, 15:
        checkpoints.save(step, state_of(step))
        checkpoints.wait(WAIT_LIMIT)
    for name in others:
        (directory / name).unlink()
    assert steps_in(tmp_path) == [30, 15] and len(os.listdir(directory)) == 2
    assert loaded(Checkpointer(new_domain(), "run", tmp_path)) == (15, 15)


def test_a_full_disk_is_an_error_at_the_next_call_and_harms_no_file(tmp_path):
    checkpoints = Checkpointer(new_domain(), "run", tmp_path)
    checkpoints.save(1, state_of(1))
    checkpoints.wait(WAIT_LIMIT)
    resource.prlimit(*writers_of(tmp_path), resource.RLIMIT_FSIZE, (10_000, 10_000))
    checkpoints.save(2, state_of(2))
    wait_until(lambda: not writers_of(tmp_path))
    (path,) = (tmp_path / "run/rank-0-of-1").iterdir()
    assert value_of(torch.load(path)) == 1

    with pytest.raises(OSError, match="cannot write a checkpoint of 'run'") as failure:
        checkpoints.save(3, state_of(3))
    assert failure.value.errno == errno.EFBIG and failure.value.filename == str(path.parent)
    assert loaded(checkpoints) == (3, 3)
    checkpoints.wait(WAIT_LIMIT)  # The new writer has no limit.
    assert steps_in(tmp_path) == [1, 3]


def test_each_wait_tries_once_and_leaves_no_error_behind(tmp_path):
    def train():
        checkpoints = Checkpointer(new_domain(), "run", tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        checkpoints.save(1, state_of(1, 100_000))
        for _ in range(3):
            with pytest.raises(OSError, match="File too large"):
                checkpoints.wait(WAIT_LIMIT)
        wait_until(lambda: not writers_of(tmp_path))
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        checkpoints.wait(WAIT_LIMIT)

    run(train)
    assert steps_in(tmp_path) == [1]


def test_an_exit_says_that_the_last_checkpoint_could_not_be_written(tmp_path, capfd):
    domain = new_domain()

    def train():
        checkpoints = Checkpointer(domain, "run", tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        checkpoints.save(1, state_of(1, 100_000))

    run(train)
    assert "step 1 of 'run' is not on disk: [Errno 27]" in capfd.readouterr().err


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        Checkpointer(new_domain(), "run", tmp_path / "file")


def test_a_job_in_another_domain_may_read_the_folder_but_not_write_to_it(tmp_path):
    first = Checkpointer(new_domain(), "run", tmp_path)
    first.save(1, state_of(1))
    first.wait(WAIT_LIMIT)

    def intrude():
        second = Checkpointer(new_domain(), "run", tmp_path, timeout=0.05)
        assert loaded(second) == (1, 1)
        with pytest.raises(OSError, match="a job in another domain is writing"):
            second.save(2, state_of(2))
        die()

    finish(start(intrude), -signal.SIGKILL)
    assert len(writers_of(tmp_path)) == 1 and steps_in(tmp_path) == [1]


@pytest.mark.parametrize(
    ("name", "directory"), [("..", "%2E."), ("/a b/é'", "%2Fa%20b%2F%C3%A9%27")]
)
def test_a_name_stays_text(tmp_path, name, directory):
    checkpoints = Checkpointer(new_domain(), name, tmp_path / "é $HOME")
    checkpoints.save(1, state_of(1))
    checkpoints.release()
    assert os.listdir(tmp_path) == ["é $HOME"] and os.listdir(tmp_path / "é $HOME") == [directory]
    assert loaded(checkpoints) == (1, 1)


def test_the_stored_folder_opens():
    """Later versions must read this folder, so it is never written again."""
    step, state = Checkpointer(new_domain(), "a/run", STORED).load()
    assert step == 5 and state["note"] == "went back"
    assert state["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state["row"].data_ptr() == state["weight"][1].data_ptr()
    assert state["half"].equal(torch.tensor([1.5], dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="saved by a group of size 2, and this one has size 1"):
        Checkpointer(new_domain(), "pair", STORED).load()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data.replace(b"\x03\0\0\0\x04", b"\0" * 5)]
)
def test_a_damaged_file_is_an_error(tmp_path, damage):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob("a*/*/step-5-*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(OSError, match=f"{path.name}' is damaged"):
        Checkpointer(new_domain(), "a/run", tmp_path).load()
    path.unlink()
    assert Checkpointer(new_domain(), "a/run", tmp_path).load()[0] == 9


def test_no_damaged_byte_gives_a_wrong_state_or_an_unclear_error(tmp_path):
    checkpoints = Checkpointer(new_domain(), "run", tmp_path)
    checkpoints.save(1, torch.arange(4, dtype=torch.uint8))
    checkpoints.release()
    (path,) = tmp_path.rglob("*.pt")
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(whole):
            os.pwrite(file.fileno(), bytes([byte ^ 0x89]), offset)
            try:
                assert checkpoints.load()[1].untyped_storage().tolist() == [0, 1, 2, 3]
            except OSError as error:
                assert f"{path.name}' is damaged" in str(error)
            os.pwrite(file.fileno(), bytes([byte]), offset)


def test_a_file_that_torch_has_written_again_loads(tmp_path):
    checkpoints = Checkpointer(new_domain(), "run", tmp_path)
    checkpoints.save(1, state_of(1))
    checkpoints.release()
    torch.save(state_of(2), *tmp_path.rglob("*.pt"))
    assert loaded(checkpoints) == (1, 2)


def test_a_daemon_with_closed_streams_and_options_from_a_config_writes_its_files(tmp_path):
    def train():
        os.environ["HOME"] = str(tmp_path)
        checkpoints = Checkpointer(new_domain(), "run", "~/out", keep=np.int64(1))
        os.closerange(0, 2)
        checkpoints.save(1, state_of(1))
        checkpoints.wait(WAIT_LIMIT)
        die()

    finish(start(train), -signal.SIGKILL)
    assert steps_in(tmp_path / "out") == [1]


def test_the_example_resumes(tmp_path, capfd):
    domain = new_domain()

    def main():
        # A forked child has its parent's default domain, whatever TENSORLEASE_DOMAIN says.
        tensorlease.Domain = lambda: domain
        sys.argv = [EXAMPLE.name, str(tmp_path)]
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    torch.optim.SGD([torch.ones(1)])  # Each child would otherwise import what an optimiser needs.
    for exit_code in -signal.SIGKILL, -signal.SIGKILL, 0:
        finish(start(main), exit_code)
    expected = "resumed after step 30\nresumed after step 60\ny = 3.00 x + 1.00\n"
    assert capfd.readouterr() == (expected, "")
    assert steps_in(tmp_path)[-1] == 100
