# SPDX-License-Identifier: Apache-2.0
"""Tests domains, tensors, tickets, errors and lifetimes."""

import array
import gc
import itertools
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from support import run, run_script

import tensorlease


def held(domain):
    return domain.stats().held.storages


@pytest.mark.skipif(sys.version_info < (3, 15), reason="this Python has no lazy imports")
def test_the_package_works_where_every_import_is_lazy():
    source = """
        import pickle, sys, tensorlease
        queue = pickle.loads(pickle.dumps(kept := tensorlease.Domain().queue("queue")))
        queue.put({1})
        print(sys.get_lazy_imports(), queue.get(), hasattr(queue.domain, "allocating"))
    """
    assert run_script(source, PYTHON_LAZY_IMPORTS="all") == "all {1} True\n"


def test_import_needs_no_array_library_and_starts_no_thread():
    run_script("""
        import os, sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import tensorlease
        assert len(os.listdir("/proc/self/task")) == 1
        domain = tensorlease.Domain()
        tensor = domain.zeros((2, 3), "int32")
        queue = domain.queue("q")
        queue.put({"tensor": tensor, "needs pickle": {1, 2}})
        memoryview(queue.get()["tensor"])[1, 2] = 7
        assert memoryview(tensor).tolist() == [[0, 0, 0], [0, 0, 7]]
    """)


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.bfloat16, torch.Tensor),
        (np.float32, np.ndarray),
        (np.dtype("uint16"), np.ndarray),
        ("float8_e4m3fn", tensorlease.Tensor),
    ],
)
def test_the_dtype_chooses_the_library(domain, dtype, kind):
    for shape in [(2, 3), (), (0, 4), [5], torch.Size([1] * 9)]:
        made = domain.empty(shape, dtype)
        assert (type(made), tuple(made.shape), made.dtype) == (kind, tuple(shape), dtype)
    assert tensorlease.is_shared(domain.empty(3, dtype))


def test_zeros_clears_recycled_memory(domain):
    domain.empty(100, torch.int32).fill_(7)
    assert not domain.zeros(100, torch.int32).any()


def test_every_view_has_the_same_address(domain):
    tensor = domain.zeros((4, 6), "float32")
    addresses = [
        tensor.torch().data_ptr(),
        torch.from_dlpack(tensor).data_ptr(),
        torch.from_dlpack(tensor.__dlpack__()).data_ptr(),
        tensor.numpy().ctypes.data,
        np.from_dlpack(tensor).ctypes.data,
        np.asarray(tensor).ctypes.data,
        tensorlease.from_dlpack(tensor.torch()).data_ptr(),
        tensorlease.from_dlpack(tensor.numpy()).data_ptr(),
        tensorlease.from_dlpack(memoryview(tensor)).data_ptr(),
    ]
    assert set(addresses) == {tensor.data_ptr()}
    assert "dltensor_versioned" in repr(tensor.__dlpack__(max_version=(1, 0)))
    assert np.from_dlpack(tensor, copy=True).ctypes.data != tensor.data_ptr()


def test_from_dlpack_keeps_a_view_and_never_copies(domain):
    whole = domain.copy(np.arange(24).reshape(4, 6))
    view = tensorlease.from_dlpack(whole[::-1, 1::2])
    assert (view.shape, view.strides, view.dtype) == ((4, 3), (-6, 2), "int64")
    assert memoryview(view).tolist() == whole[::-1, 1::2].tolist()
    with pytest.raises(ValueError, match="negative strides"):
        view.torch()
    with pytest.raises(BufferError, match="not contiguous"):
        os.write(1, view)
    with pytest.raises(ValueError, match="not in shared memory"):
        tensorlease.from_dlpack(np.zeros(3))
    assert not tensorlease.is_shared(torch.zeros(3))


def test_read_only_is_kept(domain):
    source = domain.zeros(3, np.int8)
    source.flags.writeable = False
    tensor = tensorlease.from_dlpack(source)
    assert not tensor.numpy().flags.writeable
    assert not np.from_dlpack(tensor).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__()


def test_copy_takes_any_array(domain):
    source = torch.arange(12).reshape(3, 4).t()
    copy = domain.copy(source)
    assert torch.equal(copy, source) and copy.is_contiguous() and copy.is_shared()
    assert domain.copy(array.array("d", [1, 2])).numpy().tolist() == [1, 2]
    assert bytes(domain.copy(b"abc")) == b"abc"
    for refused in (torch.ones(2, dtype=torch.cfloat).conj().imag, np.array(["text"])):
        with pytest.raises(BufferError):
            domain.copy(refused)


def test_torch_knows_the_memory_is_shared(domain):
    tensor = domain.empty(8, torch.float32)
    address = tensor.data_ptr()
    assert tensor.is_shared() and tensor[2:].is_shared()
    assert tensor.share_memory_().data_ptr() == address


def test_memory_is_held_until_the_last_view_goes_in_any_order(domain):
    for order in itertools.permutations(range(5)):
        tensor = domain.empty(4, "int32")
        views = [tensor, tensor.torch()[1:], tensor.numpy(), tensor.__dlpack__()]
        views.append(memoryview(tensor))
        del tensor
        for index in order:
            assert held(domain) == 1
            views[index] = None
        assert held(domain) == 0


def test_a_tensor_keeps_its_domain(domain):
    name = domain.name + "-other"
    tensor = tensorlease.Domain(name).zeros(3, torch.int8)
    assert held(tensorlease.Domain.join(name)) == 1
    del tensor
    with pytest.raises(tensorlease.DomainError, match="no process"):
        tensorlease.Domain.join(name)


def test_exit_is_clean_with_live_objects_and_waiting_threads():
    run_script("""
        import threading, time, numpy, tensorlease
        domain = tensorlease.Domain("exit-" + tensorlease.Domain().name)
        queue, idle = domain.queue("busy"), domain.queue("idle")
        kept = [domain.empty(3, numpy.int8), domain.empty(3, "int8").__dlpack__(), domain]
        kept.append(kept)

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def produce():
            while True:
                queue.put(numpy.ones(3))

        slow = Slow()
        for target in (idle.get, produce, lambda: all(x.any() for x in queue)):
            threading.Thread(target=target, daemon=True).start()
        time.sleep(0.05)
    """)


def test_a_ticket_is_redeemed_once_in_any_process(domain):
    tensor = domain.zeros((2, 3), torch.int32)
    ticket = domain.ticket(tensor[1])
    run_script(
        """
        import sys, tensorlease
        memoryview(tensorlease.redeem(bytes.fromhex(sys.argv[1])))[2] = 9
        """,
        ticket.hex(),
    )
    assert tensor.tolist() == [[0, 0, 0], [0, 0, 9]]
    with pytest.raises(tensorlease.TicketError, match="already redeemed"):
        tensorlease.redeem(ticket)


def test_a_scope_revokes_its_tickets(domain):
    scope = domain.scope("requests")
    ticket = domain.ticket(domain.empty(10, "uint8"), scope)
    assert {s.name: s.tickets for s in domain.stats().scopes}["requests"] == 1
    del scope
    with pytest.raises(tensorlease.TicketError, match="revoked"):
        tensorlease.redeem(ticket)


def test_a_forked_child_does_not_release_its_parents_tensor(domain):
    tensors = [domain.zeros(1000, torch.int32)]

    def drop_and_reuse():
        tensors.clear()
        gc.collect()
        domain.empty(1000, torch.int32).fill_(1)

    run(drop_and_reuse)
    assert not tensors[0].any()


def test_handles_pickle_by_name(domain, queue):
    other_domain, other_queue = pickle.loads(pickle.dumps((domain, queue)))
    assert other_domain == domain and hash(other_domain) == hash(domain)
    other_queue.put(5)
    assert queue.get_nowait() == 5
    ended = pickle.dumps(domain.queue("brief", temporary=True))
    with pytest.raises(tensorlease.DomainError, match="'brief' ended"):
        pickle.loads(ended)


def test_stats_say_who_holds_what(domain, queue):
    queue.put(domain.empty(1000, "uint8"))
    mine = domain.empty(24, "uint8")
    stats = domain.stats()
    assert stats.held == tensorlease.Usage(storages=2, bytes=1024)
    assert [(m.pid, m.held.bytes) for m in stats.members] == [(os.getpid(), mine.nbytes)]
    assert [(q.name, q.depth, q.held.bytes) for q in stats.queues] == [("queue", 1, 1000)]
    queue.get()
    del mine
    assert domain.trim() >= 0


def test_the_leak_check_names_the_holder(domain, queue):
    queue.put(np.ones(3))
    with pytest.raises(tensorlease.LeakError, match="queue"):
        domain.check_no_leaks(timeout=0.01)
    garbage = [queue.get()]
    garbage.append(garbage)
    del garbage
    domain.check_no_leaks(timeout=0)


def test_exhausted_memory_is_a_memory_error(domain):
    small = tensorlease.Domain(domain.name + "-small", capacity=2 << 20, backing="memfd")
    with pytest.raises(MemoryError, match="4194304 bytes"):
        small.empty(1 << 20, np.float32)
    with pytest.raises(MemoryError):
        small.queue("q").put([np.zeros(10), np.zeros(1 << 20)])
    assert held(small) == 0


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda d: d.empty((2, -1), "int8"), ValueError, "-1"),
        (lambda d: d.empty((2.5,), "int8"), TypeError, "float"),
        (lambda d: d.empty((1 << 70,), "int8"), ValueError, "int"),
        (lambda d: d.empty(1, "float33"), ValueError, "float33"),
        (lambda d: d.empty(1, np.dtype(">f4")), ValueError, ">f4"),
        (lambda d: d.empty(1, [4]), TypeError, "dtype"),
        (lambda d: d.empty(1, "complex32").numpy(), BufferError, "complex32"),
        (lambda d: d.empty(1, "int8").__dlpack__(stream=5), BufferError, "stream"),
        (lambda d: d.copy([1, 2]), TypeError, "list"),
        (lambda d: d.queue(""), ValueError, "0 bytes"),
        (lambda d: d.queue("q", capacity=0), ValueError, "capacity is 0"),
        (lambda d: d.queue("q", capacity=-1), ValueError, "negative"),
        (lambda d: d.queue("q").get(timeout=float("nan")), ValueError, "timeout"),
        (lambda d: d.ticket(np.zeros(2)), ValueError, "Domain.copy"),
        (lambda d: tensorlease.redeem(b"junk"), tensorlease.TicketError, "truncated"),
        (lambda d: tensorlease.Domain("x", backing="disk"), ValueError, "disk"),
        (lambda d: tensorlease.Domain(capacity=5), ValueError, "TENSORLEASE_CAPACITY"),
    ],
)
def test_bad_input_is_named(domain, call, error, text):
    with pytest.raises(error, match=text):
        call(domain)
