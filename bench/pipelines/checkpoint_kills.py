# SPDX-License-Identifier: Apache-2.0
"""Counts what goes wrong when trainers are killed and resume from their checkpoints."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkpoint_trainer
import torch
from checkpoint_trainer import Trainer, is_whole
from processes import TIMEOUT, end_with_parent, fork, in_new_process
from rows import row

import tensorlease.torch

COMMAND = Path(__file__).parents[2] / "build/release/bin/tensorlease"
KILLS = 1000
JOB_KILLS = 20
TORCHRUN_KILLS = (7, 14)
"""These kills end torchrun itself, and the others one of its ranks."""

# The ranks are forked from a torchrun that has imported their libraries, to restart quickly.
TORCHRUN = [
    *(sys.executable, "-c"),
    "import tensorlease.torch, torch._dynamo, torch.distributed.run as run; run.main()",
    *("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
    *("--local-addr=127.0.0.1", f"--max-restarts={JOB_KILLS}", "--start-method=fork", "--run-path"),
    checkpoint_trainer.__file__,
]


def faults_row(kills, kind, faults):
    return row(sum(faults.values()), kills, kind, "counted", 0, references=faults.items())


def kill_a_lone_trainer(folder):
    domain, chance = tensorlease.Domain(f"bench-{os.getpid()}"), random.Random(1)
    begun, returned, broken = (fork.RawValue("q", 0) for _ in range(3))
    reader = tensorlease.torch.Checkpointer(domain, "run", folder)
    # Each trainer starts as a copy of this one, which has taken no step.
    trainer, ready = Trainer(), fork.Semaphore(0)

    def train():
        end_with_parent()
        checkpoints = tensorlease.torch.Checkpointer(domain, "run", folder)
        broken.value += not trainer.resume(checkpoints)
        first = trainer.step + 1
        while True:
            state = trainer.train()
            begun.value = trainer.step
            checkpoints.save(trainer.step, state)
            returned.value = trainer.step
            if trainer.step == first:
                ready.release()

    kills = lost = 0
    while kills < KILLS:
        process = fork.Process(target=train)
        process.start()
        assert ready.acquire(timeout=TIMEOUT), "the trainer saved nothing"
        while begun.value == returned.value and process.is_alive():
            time.sleep(0.0001)
        time.sleep(chance.uniform(0, 0.0008))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        kills += begun.value != returned.value
        step, state = reader.load()
        lost += step not in (begun.value, returned.value)
    reader.wait(TIMEOUT)
    files = {int(path.name.split("-")[1]): torch.load(path) for path in Path(folder).rglob("*.pt")}
    for _ in range(step):
        undisturbed = trainer.train()
    return {
        "checkpoints that were not whole": broken.value + (not is_whole(step, state)),
        "checkpoints that were not the last": lost + (max(files) != step),
        "files that were not whole": sum(not is_whole(*each) for each in files.items()),
        "final states unlike an undisturbed run's": int(state["digest"] != undisturbed["digest"]),
    }


def kills_during_saves():
    with tempfile.TemporaryDirectory() as folder:
        faults = in_new_process(kill_a_lone_trainer, folder, timeout=1800)
    return faults_row(KILLS, "kills inside a save", faults)


@contextlib.contextmanager
def job(folder, undisturbed_steps=0):
    """Starts the two ranks, and yields a function that returns one kind of line from both."""
    command = [COMMAND, "run", f"--restarts={len(TORCHRUN_KILLS)}", "--", *TORCHRUN]
    with (
        open(f"{folder}/log", "w+") as log,
        subprocess.Popen(
            ["timeout", "600", *command, folder, str(undisturbed_steps)],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        ) as process,
    ):

        def read(kind):
            lines = (line.split()[1:] for line in process.stdout if line.startswith(kind))
            if None in (both := [next(lines, None), next(lines, None)]):
                raise RuntimeError(f"the job has ended: {Path(log.name).read_text()[-4000:]}")
            return sorted(both)

        try:
            yield read
            assert process.wait(TIMEOUT) == 0
        finally:
            process.terminate()


def kills_of_a_job():
    chance, starts = random.Random(1), []
    with tempfile.TemporaryDirectory() as folder:
        with job(folder) as read:
            for kill in range(1, JOB_KILLS + 1):
                starts.append(read("resumed"))
                read("saved")
                if kill == JOB_KILLS:
                    Path(folder, "finish").touch()
                time.sleep(chance.uniform(0, 0.05))
                rank, torchrun, *_ = chance.choice(starts[-1])
                os.kill(int(torchrun if kill in TORCHRUN_KILLS else rank), signal.SIGKILL)
            starts.append(read("resumed"))
            finals = read("finished")
        with job(folder, int(finals[0][1])) as read:
            expected = read("finished")
    steps = [[int(step) for _, _, step, _ in start] for start in starts]
    faults = {
        "checkpoints that were not whole": sum(line[3] != "True" for s in starts for line in s),
        "restarts from two steps": sum(first != second for first, second in steps),
        "restarts that lost a step": sum(map(list.__le__, steps[1:], steps)),
        "final states unlike an undisturbed run's": sum(map(list.__ne__, finals, expected)),
    }
    return faults_row(JOB_KILLS, "kills", faults)


CASES = {"checkpoint-kills": kills_during_saves, "checkpoint-torchrun": kills_of_a_job}
