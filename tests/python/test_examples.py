# SPDX-License-Identifier: Apache-2.0
"""Runs the examples, and checks messages between C++ and Python."""

import collections
import multiprocessing
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, find_program, run

import tensorlease

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"
COMMAND, PRODUCER, CONSUMER = map(find_program, ["tensorlease", "producer", "consumer"])

needs_programs = pytest.mark.skipif(
    PRODUCER is None, reason="the C++ examples are not built beside the package"
)


def run_example(name, *arguments):
    def main():
        sys.argv = [name, *arguments]
        multiprocessing.set_start_method("fork", force=True)  # This saves importing torch again.
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    run(main)


OUTPUTS = {
    "first_message.py": "tensor(1.)\n",
    "data_loader.py": "(64, 3, 64, 64) 64 True\n" * 4,
    "drop_in.py": "[0, 1, 2]\n",
    "pipeline.py": "y = 3.00 x + 1.00\n",
    "server.py": "400 of 400 answers are right, after 2 restarts.\n",
    "tasks.py": "45000\n",
    "kill_senders.py": "10 senders were killed, and nothing was damaged or leaked.\n",
}


def test_the_servers_model_answers_a_closed_queue_and_fails_only_a_bad_request():
    def answer():
        domain = tensorlease.Domain()
        requests, replies = (domain.queue(name, temporary=True) for name in ("asked", "answered"))
        run_model = runpy.run_path(str(EXAMPLES / "server.py"))["run_model"]
        for number, size in enumerate([4, 5, 4]):
            requests.put((number, torch.ones(size)))
        requests.close()
        for _ in range(3):
            with pytest.raises(RuntimeError):
                run_model(requests, replies)
        run_model(requests, replies)
        failed = {number: output is None for number, output in replies.get_many(9, block=False)}
        assert failed == {0: False, 1: True, 2: False}

    run(answer)


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_program_of_the_manual_prints_its_result(name, capfd):
    # The server uses forkserver, which a forked child cannot take over from its parent.
    if multiprocessing.get_all_start_methods()[0] == "fork" and name != "server.py":
        run_example(name)
    else:
        subprocess.run([sys.executable, EXAMPLES / name], check=True, timeout=2 * WAIT_LIMIT)
    assert capfd.readouterr() == (OUTPUTS[name], "")


@pytest.mark.skipif(COMMAND is None, reason="the command is not built")
def test_the_commands_of_the_stress_guide_succeed():
    guide = (EXAMPLES.parents[1] / "docs/guides/stress-testing.md").read_text()
    # The later commands run programs of the reader's own.
    commands = re.findall(r"(?m)^tensorlease ([^#\n]+)", guide.partition("## Test your own")[0])
    assert len(commands) == 2
    for command in commands:
        subprocess.run([COMMAND, *command.split()], check=True, timeout=WAIT_LIMIT)


def test_hogwild_trains_the_parents_model(capfd):
    run_example("hogwild.py", "fork")
    before, after = (float(line.split()[-1]) for line in capfd.readouterr().out.splitlines())
    assert before < 0.7 < 0.9 < after


def test_actors_pick_up_weights_that_improve(capfd):
    run_example("actors.py", "fork")
    lines = capfd.readouterr().out.replace(":", "").splitlines()
    versions, distances = ([float(line.split()[at]) for line in lines] for at in (1, -1))
    assert versions[0] == 1 and versions[-1] > 30
    assert distances[0] > 0.6 and min(distances[-3:]) < 0.35


def test_a_sweep_trains_at_every_rate(capfd):
    run_example("sweep.py", "fork")
    lines = sorted(capfd.readouterr().out.splitlines())
    assert [line.split()[-1] for line in lines] == ["3"] * 3
    low, middle, high = (float(line.split()[3]) for line in lines)
    assert low > middle > high and high < 0.1


@needs_programs
def test_a_cpp_producer_feeds_torch(domain, capfd):
    with subprocess.Popen([PRODUCER, domain.name]) as producer:
        try:
            run_example("consumer.py", domain.name)
        finally:
            producer.kill()
    expected = [f"images (64, 3, 32, 32), mean {step}" for step in range(20)]
    assert capfd.readouterr().out.splitlines() == expected


@needs_programs
def test_python_feeds_a_cpp_consumer(domain):
    queue = domain.queue("batches", capacity=8, senders=1)
    labels = torch.ones(3)
    queue.put({"labels": labels, "images": torch.full((2, 2), 5.0)})
    queue.put({"images": np.full(100_000, 6, np.float32), "step": 1})
    queue.put({"same": labels, "images": labels})
    queue.put(collections.OrderedDict(images=domain.zeros(1, torch.float32)))
    queue.finish_sending()
    output = subprocess.check_output([CONSUMER, domain.name], timeout=WAIT_LIMIT)
    assert output == b"16 bytes of 5\n400000 bytes of 6\n12 bytes of 1\n4 bytes of 0\n"
