# SPDX-License-Identifier: Apache-2.0
"""Tests GPU tensors through a Gloo relay, on a real or simulated driver. Run it with `with-gpu`."""

import multiprocessing
import time
import uuid

import numpy as np
import pytest
from driver import Array, hold_up, warm_up
from support import WAIT_LIMIT

import tensorlease

pytest.importorskip("torch")
from ranks import run_ranks

from tensorlease._native import _RawMessage
from tensorlease.distributed import relay

SIZE = 100_000


@pytest.mark.parametrize(("visible", "device"), [("0", "cuda:0"), ("", "cpu")])
def test_a_gpu_tensor_arrives_on_a_gpu_if_there_is_one(tmp_path, monkeypatch, visible, device):
    near, far = (tensorlease.Domain(f"test-{uuid.uuid4().hex}") for _ in range(2))
    both_done = multiprocessing.get_context("fork").Barrier(2)

    def send():
        with relay(queue := near.queue("queue"), src=0):
            tensor = near.empty(SIZE, "uint8", device="cuda")
            array = Array.from_dlpack(tensor)
            warm_up(tensor)
            gate = hold_up(array.stream)
            array.fill(7)
            queue.put({"gpu": tensor, "same": tensorlease.from_dlpack(array), "host": b"text"})
            queue.close()
            time.sleep(0.2)  # A relay that did not wait for the fill would send during this sleep.
            gate.set()
        both_done.wait(WAIT_LIMIT)

    def receive():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        with relay(queue := far.queue("queue"), src=0) as running:
            got = queue.get(timeout=WAIT_LIMIT)
            running.wait(WAIT_LIMIT)
        assert (got["gpu"].device, got["gpu"].domain, got["host"]) == (device, far, b"text")
        assert got["gpu"].data_ptr() == got["same"].data_ptr()
        assert set(far.copy(got["gpu"], device="cpu").numpy()) == {7}
        both_done.wait(WAIT_LIMIT)

    run_ranks(tmp_path, send, receive)
    near.check_no_leaks(timeout=5)
    far.check_no_leaks(timeout=5)


def test_a_gpu_view_that_is_mostly_gaps_is_sent_without_them(tmp_path):
    def check():
        domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}")
        queue = domain.queue("queue")
        matrix = domain.copy(np.arange(SIZE, dtype=np.int32).reshape(100, -1))
        queue.put(domain.copy(tensorlease.from_dlpack(matrix[:, 3::500].T), device="cuda"))
        description, segments = _RawMessage.get(queue, 0).split(domain)
        assert [(row.device, row.nbytes) for row in segments] == [("cuda:0", 800)]
        _RawMessage.assemble(description, segments, domain).put(queue, 0)
        got = queue.get_nowait()
        assert got.strides == (1, 2)
        assert np.array_equal(domain.copy(got, device="cpu").numpy(), matrix[:, 3::500].T)

    # The other tests fork, so this process must not initialise CUDA.
    run_ranks(tmp_path, check)
