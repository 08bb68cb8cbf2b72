# SPDX-License-Identifier: Apache-2.0
"""`Domain.allocating` makes the arrays of torch and numpy in a domain."""

import threading
import uuid
import weakref

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, finish, run, run_script, start, through

import tensorlease
from tensorlease import is_shared

LARGE = 1 << 16

each_library = pytest.mark.parametrize("library", [torch, np], ids=["torch", "numpy"])


def another_domain(**options):
    return tensorlease.Domain(f"test-{uuid.uuid4().hex}", **options)


@each_library
def test_a_queue_and_a_topic_share_what_was_made_in_the_block(domain, queue, library):
    topic = domain.topic("topic")
    subscription = topic.subscribe()
    with domain.allocating():
        first, second = library.ones(LARGE), library.zeros(LARGE) + 1
        small = library.ones(8)
    later = library.ones(LARGE)
    assert [is_shared(each) for each in (first, second, small, later)] == [True, True, False, False]

    topic.put(second[1:])
    received = through(queue, first), subscription.get(timeout=WAIT_LIMIT)
    first[-1] = second[-1] = 5
    assert [float(each[-1]) for each in received] == [5, 5]


@each_library
def test_a_ticket_can_hold_such_an_array(domain, library):
    with domain.allocating():
        array = library.zeros(LARGE)
    tensorlease.redeem(domain.ticket(array)).numpy()[0] = 3
    assert array[0] == 3


@each_library
def test_the_innermost_block_applies_and_blocks_may_end_in_any_order(domain, library):
    def domain_of_new_array():
        array = library.empty(LARGE)
        return tensorlease.from_dlpack(array).domain if is_shared(array) else None

    inner = another_domain()
    with domain.allocating():
        with pytest.raises(KeyError), inner.allocating():
            assert domain_of_new_array() == inner
            raise KeyError
        assert domain_of_new_array() == domain
        suspended = inner.allocating()
        suspended.__enter__()
    assert domain_of_new_array() == inner
    ending = threading.Thread(target=suspended.__exit__, args=(None, None, None))
    ending.start()
    ending.join(WAIT_LIMIT)
    assert domain_of_new_array() is None


@each_library
def test_other_threads_and_forked_children_allocate_as_usual(domain, library):
    def check():
        assert not is_shared(library.ones(LARGE))

    arrays = []
    with domain.allocating():
        thread = threading.Thread(target=lambda: arrays.append(library.ones(LARGE)))
        thread.start()
        thread.join(WAIT_LIMIT)
        run(check)
        assert is_shared(library.ones(LARGE))
    assert not is_shared(arrays[0])


def test_two_threads_may_use_one_context_manager(domain):
    allocating = domain.allocating()
    other = threading.Thread(target=allocating.__enter__)
    with allocating:
        other.start()
        other.join(WAIT_LIMIT)
    assert not is_shared(torch.ones(LARGE))


@each_library
def test_a_fork_shares_such_an_array_only_once_it_has_been_sent(domain, queue, library):
    with domain.allocating():
        unsent, sent = library.zeros(LARGE), library.zeros(LARGE)
    through(queue, sent)

    def write():
        assert queue.get(timeout=WAIT_LIMIT) == "go"
        assert unsent[1] == 0
        unsent[0] = sent[0] = 1

    child = start(write)
    unsent[1] = 2
    queue.put("go")
    finish(child)
    assert (unsent[0], sent[0]) == (0, 1)

    # Another process gets the bytes that this process has written since the fork.
    def check(expected):
        assert queue.get(timeout=WAIT_LIMIT)[1] == expected

    child = start(check, 2)
    queue.put(unsent)
    finish(child)


def test_pages_are_shared_again_after_a_forked_array_is_freed(domain):
    with domain.allocating():
        array = np.zeros(LARGE)
    address = array.ctypes.data
    run(lambda: None)
    del array
    domain.trim()
    again = domain.zeros(LARGE, np.float64)
    assert abs(again.ctypes.data - address) < again.nbytes
    run(again.fill, 4)
    assert (again == 4).all()


@each_library
def test_a_full_domain_leaves_the_array_to_its_library(library):
    with another_domain(capacity=8 << 20).allocating():
        arrays = [library.ones(1 << 18, dtype=library.float64) for _ in range(6)]
    assert is_shared(arrays[0]) and not is_shared(arrays[-1])
    assert all(array.sum() == 1 << 18 for array in arrays)


def test_such_arrays_can_be_resized(domain):
    with domain.allocating():
        tensor, array = torch.arange(LARGE), np.arange(LARGE)
        grown = np.fromiter(iter(range(4 * LARGE)), np.int64)
    tensor.resize_(2 * LARGE)
    array.resize(2 * LARGE, refcheck=False)
    assert tensor[:LARGE].tolist() == array[:LARGE].tolist() == grown[:LARGE].tolist()
    assert not array[LARGE:].any()


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array,
        lambda array: array[1:].view(np.int64),
        lambda array: array.view(np.recarray).view(np.ndarray),
        lambda array: np.lib.stride_tricks.as_strided(array, array.shape),
        lambda array: np.asarray(array.data),
        torch.from_numpy,
        lambda array: torch.from_numpy(array).numpy(),
        lambda array: tensorlease.from_dlpack(torch.nn.Parameter(torch.from_numpy(array), False)),
        lambda array: torch.from_numpy(array[1:])[1:],
        lambda array: tensorlease.from_dlpack(memoryview(array)),
    ],
)
def test_numpy_does_not_reuse_a_sent_array_as_a_temporary(domain, queue, view):
    def send(last):
        array = np.ones(LARGE)
        queue.put(view(array))
        array[-1] = last
        return array

    with domain.allocating():
        scaled = send(0) * 255
    received = np.asarray(queue.get(timeout=WAIT_LIMIT)).view(np.float64)
    assert (scaled[0], received[0], received[-1]) == (255, 1, 0)
    del scaled, received
    domain.check_no_leaks()


@pytest.mark.parametrize("view", [torch.from_dlpack, lambda a: torch.frombuffer(a, dtype=float)])
def test_a_numpy_array_that_is_hidden_behind_another_object_is_copied(domain, queue, view):
    def send():
        array = np.ones(LARGE)
        queue.put(view(array))
        return array

    with domain.allocating():
        scaled = send() * 255
    assert (scaled[0], queue.get(timeout=WAIT_LIMIT)[0]) == (255, 1)


def test_a_sent_numpy_array_is_like_one_from_empty(domain, queue):
    with domain.allocating():
        array = np.ones(LARGE)
    through(queue, array)
    with pytest.raises(ValueError, match="does not own its data"):
        array.resize(2 * LARGE, refcheck=False)
    array.flags.writeable = False
    array.flags.writeable = True
    assert array.sum() == LARGE


def test_sending_a_field_of_records_with_objects_leaks_no_object(domain, queue):
    with domain.allocating():
        records = np.zeros(LARGE, [("number", np.int64), ("object", object)])
    records["object"][0] = kept = threading.Event()
    reference = weakref.ref(kept)
    assert not through(queue, records["number"]).any()
    del records, kept
    assert reference() is None


def test_kernels_with_scratch_memory_give_the_usual_results(domain):
    images, kernels = torch.rand(4, 8, 64, 64), torch.rand(8, 8, 3, 3)
    with domain.allocating():
        inside = torch.nn.functional.conv2d(images, kernels).sort().values
    assert torch.equal(inside, torch.nn.functional.conv2d(images, kernels).sort().values)


def test_the_multiprocessing_drop_in_moves_no_tensor_and_keeps_arrays_as_values():
    source = """
        import numpy as np, torch, tensorlease, tensorlease.multiprocessing as mp
        queue = mp.Queue()
        with tensorlease.Domain().allocating():
            tensor, other, array = torch.zeros(1 << 16), torch.zeros(1 << 16), np.zeros(1 << 16)
        before = tensor.data_ptr(), other.data_ptr()
        print(tensor.is_shared())
        queue.put([tensor[1:], array])
        for received in queue.get(timeout=60):
            received += 1
        print(tensor.is_shared(), tensor[1].item(), array[1])
        print(before == (tensor.data_ptr(), other.share_memory_().data_ptr()), other.is_shared())
    """
    assert run_script(source) == "False\nTrue 1.0 0.0\nTrue True\n"


def test_an_unknown_torch_is_left_alone():
    source = """
        import torch, tensorlease
        torch.__version__ = "2.99.0"
        domain = tensorlease.Domain()
        queue = domain.queue("queue")
        with domain.allocating():
            tensor = torch.ones(1 << 16)
        queue.put(tensor)
        print(tensorlease.is_shared(tensor), torch.equal(queue.get(), tensor))
        import tensorlease.torch
        print("allocator of torch 2.99.0" in str(tensorlease.torch.status()))
    """
    assert run_script(source) == "False True\nTrue\n"
