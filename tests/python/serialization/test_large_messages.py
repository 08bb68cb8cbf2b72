# SPDX-License-Identifier: Apache-2.0
"""Tests the shared memory that large objects take, and interrupted encoding and decoding."""

import itertools
import pickle
import sys
from functools import partial

import numpy as np
import pytest
import torch
from support import through

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease._native import _RawMessage
from tensorlease._serialization import transport
from tensorlease.distributed import RelayError
from tensorlease.distributed._channels import check_may_leave

SIZE = 1 << 20


def with_cycle(blob):
    message = {"blob": blob}
    message["self"] = message
    return message


@pytest.mark.parametrize("blob", [b"x" * SIZE, "x" * SIZE, bytearray(SIZE)], ids=type)
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x] * 99, lambda x: [x, [[x]], {1}], with_cycle]
)
def test_a_large_value_is_stored_once_and_freed_on_arrival(domain, queue, blob, wrap):
    queue.put(wrap(blob))
    assert SIZE <= domain.stats().held.bytes < SIZE + 10_000
    got = queue.get_nowait()
    assert domain.stats().held.storages == 0
    assert pickle.dumps(got) == pickle.dumps(wrap(blob))


@pytest.mark.parametrize("count", [3, 30_000])
def test_a_repeated_key_arrives_as_one_object(queue, count):
    got = through(queue, [{"label": number, "split": "train"} for number in range(count)])
    assert len({id(text) for record in got for text in (*record, record["split"])}) == 3


def test_a_late_need_for_pickle_copies_no_array_twice(domain, queue):
    queue.put({"named": np.ones(SIZE, np.uint8), "rest": [np.ones(SIZE, np.uint8), {1}]})
    assert domain.stats().held.bytes < 2 * SIZE + 10_000
    assert queue.get_nowait()["rest"][0].all()


def test_a_relay_finds_a_handle_in_a_large_pickle(queue):
    queue.put([list(range(50_000)), queue, list(range(50_000))])
    with pytest.raises(RelayError, match="cannot leave its host"):
        check_may_leave(_RawMessage.get(queue, 0))


def test_a_relay_passes_data_that_only_names_a_reducer(queue):
    rebuild, _ = queue.domain.__reduce__()
    queue.put({pickle.dumps(rebuild, 5)})
    check_may_leave(_RawMessage.get(queue, 0))


class InterruptError(Exception):
    pass


def interrupted(call, step):
    """Raises in `call` where a signal handler could: as a function starts, or after a call."""
    events = itertools.count()

    def watch(frame, event, function):
        is_ours = "tensorlease" in frame.f_globals.get("__name__", "")
        # Python 3.15 reports the call that begins a `with` statement, but runs no handler after it.
        if sys.version_info >= (3, 15) and event == "c_return" and function.__name__ == "__enter__":
            return
        if is_ours and event in ("call", "c_return") and next(events) == step:
            raise InterruptError

    sys.setprofile(watch)
    try:
        call()
    except InterruptError:
        return True
    finally:
        sys.setprofile(None)
    assert next(events) <= step, "the exception was swallowed"
    return False


@pytest.mark.parametrize("in_place", [False, True])
def test_an_interrupted_put_sends_nothing_and_leaks_nothing(domain, queue, in_place):
    channel = mp.Queue() if in_place else queue
    held = tensorlease.Domain().stats().held
    put = channel._open().put if in_place else channel.put
    for step in itertools.count():
        parameter = torch.nn.Parameter(torch.ones(3))
        message = [torch.ones(3), np.ones(2, "U1"), parameter, domain.zeros(2, "int8")]
        if not interrupted(partial(put, message), step):
            break
        assert channel.empty() and transport.local.send_context is None
        assert torch._C._is_torch_function_enabled()
    assert step > 10 and channel.get_nowait()[2].tolist() == [1, 1, 1]
    del message, parameter
    domain.check_no_leaks()
    assert tensorlease.Domain().stats().held == held
