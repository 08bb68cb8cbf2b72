# SPDX-License-Identifier: Apache-2.0
"""Uses a package that pip built in a conda environment, with the standard library alone.

Usage: python use_package.py BUILD_FOLDER
"""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import tensorlease


def produce(queue, connection):
    tensor = queue.domain.copy(b"sent")
    queue.put({"tensor": tensor})
    connection.send_bytes(queue.domain.ticket(tensor))


def check_a_queue_and_a_ticket(domain, method):
    context = multiprocessing.get_context(method)
    queue = domain.queue(method)
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=produce, args=(queue, writer), daemon=True)
    child.start()
    received = queue.get(timeout=60)["tensor"]
    assert reader.poll(60)
    child.join(60)
    assert child.exitcode == 0
    redeemed = tensorlease.redeem(reader.recv_bytes())
    assert bytes(received) == b"sent"
    memoryview(received)[:] = b"same"
    assert bytes(redeemed) == b"same"


def check_an_error_from_the_library(domain):
    try:
        domain.empty(1 << 50, "uint8")
    except tensorlease.OutOfMemoryError:
        return
    raise AssertionError("a petabyte was allocated")


def check_the_command(domain):
    def run(*arguments):
        command = Path(sys.prefix, "bin", "tensorlease")
        return subprocess.check_output([command, *arguments], text=True, timeout=120)

    assert tensorlease.__version__ in run("--version")
    assert domain.name in run("ls", "--json")
    print(run("stress", "--kills", "50", "--max-recovery", "10"))


def check_the_loaded_libraries(build):
    maps = Path("/proc/self/maps").read_text().splitlines()
    paths = {Path(line.split(maxsplit=5)[-1]) for line in maps}
    assert not [path for path in paths if path.is_relative_to(build)]
    for name in ("libtensorlease", "libprotobuf-lite", "libstdc++"):
        (path,) = (path for path in paths if path.name.startswith(name))
        assert path.is_relative_to(sys.prefix), path


if __name__ == "__main__":
    domain = tensorlease.Domain()
    for method in multiprocessing.get_all_start_methods():
        check_a_queue_and_a_ticket(domain, method)
    check_an_error_from_the_library(domain)
    check_the_command(domain)
    check_the_loaded_libraries(sys.argv[1])
