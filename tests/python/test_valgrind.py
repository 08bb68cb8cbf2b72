# SPDX-License-Identifier: Apache-2.0
"""Tests a member of a domain that runs under valgrind."""

import shutil
import uuid

import pytest
from support import run_script

import tensorlease


@pytest.mark.skipif(shutil.which("valgrind") is None, reason="valgrind is not installed")
def test_the_leak_check_at_exit_commits_no_memory():
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}", capacity=64 << 20)
    queue = domain.queue("queue")
    source = """
        import os, sys, tensorlease
        domain = tensorlease.Domain.join(sys.argv[1])
        tensor = domain.empty(4096, "uint8")
        memoryview(tensor)[:] = b"7" * 4096
        domain.queue("queue").put(tensor)
        os._exit(0)
    """
    valgrind = ["valgrind", "--quiet", "--leak-check=yes", "--log-file=/dev/null"]
    run_script(source, domain.name, prefix=valgrind)
    assert domain.stats().committed_bytes < 8 << 20
    assert bytes(memoryview(queue.get(timeout=0))) == b"7" * 4096
