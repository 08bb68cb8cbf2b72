# SPDX-License-Identifier: Apache-2.0
"""The examples of each pinned release, unchanged, run on today's library and package."""

import contextlib
import gzip
import hashlib
import os
import random
import signal
import struct
import subprocess
import sys
import uuid

import pytest
from releases import BUILD, PINNED, RELEASES, pinned_lines

TIMEOUT = 150

pytestmark = pytest.mark.parametrize("release", RELEASES)


def program(release, name):
    return BUILD / "compatibility" / release / name


def script(release, name):
    return sys.executable, PINNED / release / "examples" / name


@contextlib.contextmanager
def started(*command, **environment):
    """Starts a program in a default domain of its own, and kills it and its children at the end."""
    with subprocess.Popen(
        command,
        env=os.environ | {"TENSORLEASE_DOMAIN": unique_name(), **environment},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(process):
    output = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0, output
    return output.splitlines()


def run(*command):
    with started(*command) as process:
        return output_of(process)


def unique_name():
    return f"compatibility-{uuid.uuid4().hex}"


@pytest.fixture
def dataset(tmp_path):
    """A folder with 200 images of noise for each set, in the format of Fashion-MNIST."""
    rng = random.Random(0)
    images = struct.pack(">4I", 0x803, 200, 28, 28) + rng.randbytes(200 * 28 * 28)
    labels = struct.pack(">2I", 0x801, 200) + bytes(rng.choices(range(10), k=200))
    for prefix in "train", "t10k":
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return tmp_path


def test_the_pinned_copies_are_unchanged(release):
    for checksum, name in map(str.split, pinned_lines(release, "checksums.txt")):
        assert hashlib.sha256((PINNED / release / name).read_bytes()).hexdigest() == checksum, name


@pytest.mark.parametrize("name", ["headers", "dlpack_first", "snippet"])
def test_a_cpp_program_that_checks_itself_succeeds(release, name):
    run(program(release, name))


def test_the_cpp_producer_feeds_the_cpp_consumer(release):
    domain = unique_name()
    with started(program(release, "producer"), domain) as producer:
        lines = run(program(release, "consumer"), domain)
        output_of(producer)
    assert lines == [f"786432 bytes of {step}" for step in range(20)]


def test_the_cpp_producer_feeds_the_python_consumer(release):
    domain = unique_name()
    with started(program(release, "producer"), domain) as producer:
        lines = run(*script(release, "python/consumer.py"), domain)
        output_of(producer)
    assert lines == [f"images (64, 3, 32, 32), mean {step}" for step in range(20)]


def test_gpu_consumers_read_what_a_kernel_wrote(release):
    if "TENSORLEASE_HAS_CUDA:INTERNAL=ON" not in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("this build has no CUDA code")
    lines = run(BUILD / "gpu" / "with-gpu", "--simulated", program(release, "gpu_example"))
    assert sum("batches had the right sum" in line for line in lines) == 2


def test_the_cpp_trainer_is_fed_by_two_loaders(release, dataset):
    launcher = PINNED / release / "examples" / "fashion_mnist" / "run"
    lines = run("bash", launcher, BUILD / "compatibility" / release, dataset, "--epochs", "1")
    assert any(line.startswith("Test accuracy") for line in lines)


def test_both_python_loaders_give_equal_losses(release, dataset):
    lines = run(*script(release, "train_fashion_mnist.py"), "--epochs=1", "--data", dataset)
    assert lines[-1] == "The losses are equal, to the last bit."


def test_hogwild_trains_the_parents_model(release):
    lines = run(*script(release, "python/hogwild.py"), "fork")
    before, after = (float(line.split()[-1]) for line in lines)
    assert before < 0.7 < 0.9 < after


def test_actors_pick_up_newer_weights(release):
    lines = run(*script(release, "python/actors.py"), "fork")
    versions = [int(line.replace(":", "").split()[1]) for line in lines]
    assert versions[0] == 1 and versions[-1] > 30


def test_a_sweep_trains_at_every_rate(release):
    lines = run(*script(release, "python/sweep.py"), "fork")
    assert [line.split()[-1] for line in lines] == ["3"] * 3


def test_batches_are_relayed_between_two_domains(release):
    """Each rank has its own default domain, as it would on a host of its own."""
    from torch import distributed

    # As under torchrun, the launcher owns the store, so no other program can take its port.
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    command = script(release, "python/two_hosts.py")
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2",
    }
    with (
        started(*command, RANK="0", **environment) as loader,
        started(*command, RANK="1", **environment) as trainer,
    ):
        lines = output_of(trainer)
        output_of(loader)
    steps = [line.split(":")[0] for line in lines if line.startswith("step")]
    assert steps == [f"step {step}" for step in (16, 32, 48, 64)]
