# SPDX-License-Identifier: Apache-2.0
"""Fuzzes the bytes that a relay receives, from a seed. The two ends share a list, not a socket."""

import random
import types

import pytest
import torch

from tensorlease._native import _RawMessage
from tensorlease.distributed import _connection, _loops
from tensorlease.distributed._outcome import ENDED

DONE = types.SimpleNamespace(wait=lambda *_: True, is_completed=lambda: True)


class Wire:
    """Takes the place of a Gloo backend. Bytes that were not sent read as zeros."""

    def __init__(self, *_):
        self.sent = []

    def send(self, tensors, *_):
        self.sent.append(bytearray(tensors[0].numpy()))
        return DONE

    def recv(self, tensors, *_):
        data = self.sent.pop(0)[: len(tensors[0])] if self.sent else b""
        tensors[0].zero_().numpy()[: len(data)] = list(data)
        return DONE


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr(_connection.dist, "ProcessGroupGloo", Wire)
    store = torch.distributed.HashStore()
    return lambda sends: _connection.PeerConnection(
        store, 0, sends=sends, timeout=1, device=None, by_nccl=False
    )


@pytest.mark.parametrize("text_size", [10, 3000])
def test_a_damaged_transfer_gives_a_message_or_an_error_and_leaks_nothing(
    domain, queue, connect, text_size
):
    matrix = torch.arange(12).reshape(3, 4)
    queue.put({"matrix": matrix, "row": matrix[1], "text": "x" * text_size})
    sender = connect(True)
    sender.send(*_RawMessage.get(queue, 0).split(domain))
    transfer = sender._gloo.sent

    def receive(parts):
        connection = connect(False)
        connection._gloo.sent = parts

        def loop():
            if isinstance(item := connection.receive(domain), _RawMessage):
                item.put(queue, 0)
            return ENDED

        return _loops.run(connection, loop)

    assert receive(list(transfer)) == ENDED and torch.equal(queue.get_nowait()["matrix"], matrix)
    rng, refused = random.Random(text_size), 0
    # The bytes that would make a size between 16 MiB and 2^56 are left alone, because such a size
    # is a valid request for that much memory.
    large_sizes = {*range(12, 16), *range(20, 24)}
    for _ in range(2000):
        parts = [bytearray(part) for part in transfer]
        for _ in range(rng.randrange(1, 4)):
            number = rng.randrange(len(parts) - 1)
            at = rng.choice([rng.randrange(32), rng.randrange(200), -rng.randrange(1, 120)])
            if at not in (large_sizes if number == 0 else range(3, 7)):
                parts[number][at] = rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        outcome = receive(parts)
        refused += outcome != ENDED
        if not queue.empty():
            assert outcome == ENDED and _RawMessage.get(queue, 0) is not None
    assert 200 < refused < 1900
