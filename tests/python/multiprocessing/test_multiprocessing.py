# SPDX-License-Identifier: Apache-2.0
"""Tests `tensorlease.multiprocessing` in place of `torch.multiprocessing`."""

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing.connection
import os
import pickle
import random
import resource
import signal
import subprocess
import threading
import time
from queue import Empty, Full

import numpy as np
import pytest
import torch
import torch.multiprocessing
from support import WAIT_LIMIT, die, finish, kill, run, run_script, start, through, wait_until

import tensorlease
import tensorlease.multiprocessing as mp
from tensorlease._torch import storages

# The fork server's children then start without importing torch again.
mp.set_forkserver_preload(["tensorlease.multiprocessing", "pytest"])


@pytest.fixture(autouse=True)
def nothing_leaks():
    yield
    tensorlease.Domain().check_no_leaks()


class PipeAsQueue:
    def __init__(self):
        self.reader, self.writer = mp.Pipe(duplex=False)
        self.put, self.get = self.writer.send, self.reader.recv


every_channel = pytest.mark.parametrize(
    "make", [mp.Queue, mp.SimpleQueue, mp.JoinableQueue, PipeAsQueue]
)


def test_it_offers_all_that_torch_does():
    for name in dir(torch.multiprocessing):
        assert name.startswith("__") or hasattr(mp, name)
    assert set(torch.multiprocessing.__all__) <= set(mp.__all__)
    for strategy in sorted(mp.get_all_sharing_strategies(), reverse=True):
        mp.set_sharing_strategy(strategy)
        assert mp.get_sharing_strategy() == strategy
        assert tensorlease.is_shared(torch.ones(1).share_memory_())
    context = mp.get_context("spawn")
    assert isinstance(context, multiprocessing.context.BaseContext)
    assert type(context.get_context("fork").Queue()) is mp.Queue
    with pytest.raises(ValueError, match="cannot find context"):
        mp.get_context("teleport")


@every_channel
def test_sending_shares_in_place_and_earlier_views_follow(make):
    channel, tensor = make(), torch.zeros(4, 4)
    row = tensor[1]
    assert not tensor.is_shared()
    channel.put(tensor.t()[2:])
    assert tensor.is_shared() and row.is_shared()

    def write():
        got = channel.get()
        assert got.is_shared() and (got.stride(), got.storage_offset()) == ((1, 4), 2)
        got.fill_(1)

    run(write)
    assert row.tolist() == [0, 0, 1, 1]


@every_channel
def test_one_storage_stays_one_storage(make):
    channel, back = make(), make()

    def compare():
        (view, as_bytes), whole = channel.get(), channel.get()
        assert len({t.untyped_storage()._cdata for t in (view, as_bytes, whole)}) == 1
        assert (view.storage_offset(), view.untyped_storage().nbytes()) == (2, 32)
        back.put(whole)
        # An older torch sends this storage itself, which needs the sender alive.
        channel.get()

    child = start(compare)
    tensor = torch.zeros(8)
    channel.put((tensor[2:4], tensor.view(torch.uint8)))
    channel.put(tensor)
    assert back.get().untyped_storage()._cdata == tensor.untyped_storage()._cdata
    channel.put(None)
    finish(child)


def test_share_memory_works_in_place():
    tensor = torch.zeros(3)
    view = tensor[1:]
    assert tensor.share_memory_() is tensor and view.is_shared()
    address = tensor.data_ptr()
    assert tensor.share_memory_().data_ptr() == address
    run(lambda: tensor.add_(1))
    assert view.tolist() == [1, 1]


@pytest.mark.skipif(not storages.can_swap, reason="torch itself moves it, and frees the array")
def test_an_earlier_numpy_array_stops_aliasing_but_stays_valid():
    tensor = torch.ones(1 << 20)
    array = tensor.numpy()
    tensor.share_memory_().zero_()
    assert array.all()


def test_numpy_arrays_are_copied_as_before():
    queue, tensor = mp.Queue(), torch.zeros(3).share_memory_()
    through(queue, tensor.numpy())[:] = 1
    assert not tensor.any()


def test_a_storage_that_torch_shared_stays_where_others_have_it():
    queue, tensor = mp.Queue(), torch.zeros(3)
    mp.set_sharing_strategy("file_descriptor")
    tensor.untyped_storage()._share_fd_cpu_()
    address = tensor.data_ptr()
    assert through(queue, tensor).data_ptr() == tensor.data_ptr() == address


def test_a_tensor_of_another_domain_is_still_shared(domain):
    queue, tensor = mp.Queue(), domain.zeros(3, torch.int8)
    queue.put(tensor)
    run(lambda: queue.get().add_(1))
    assert tensor.all()


def serve_everything(argument, tasks, results, pipe):
    argument.add_(1)
    tasks.get(timeout=WAIT_LIMIT).add_(1)
    tasks.task_done()
    pipe.recv().add_(1)
    made = tensorlease.Domain().zeros(1, torch.int32)
    results.put((made, tensorlease.Domain().name))
    pipe.send(torch.full((2,), 7))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_every_start_method(method):
    context = mp.get_context(method)
    tensor, tasks, results = torch.zeros(2), context.JoinableQueue(), context.SimpleQueue()
    here, there = context.Pipe()
    if method == "fork":
        tensor.share_memory_()
    child = context.Process(target=serve_everything, args=(tensor, tasks, results, there))
    child.start()
    tasks.put(tensor)
    here.send(tensor)
    finish(child)
    tasks.join()
    made, domain_name = results.get()
    assert tensor.tolist() == [3, 3] and here.recv().tolist() == [7, 7]
    assert made.item() == 0 and domain_name == tensorlease.Domain().name


def count_up(queue):
    assert [queue.get(timeout=WAIT_LIMIT).item() for _ in range(2)] == [0, 1]


def test_a_queue_that_the_parent_drops_still_reaches_the_child():
    queue = mp.Queue()
    queue.put(torch.tensor(0))
    queue.put(torch.tensor(1))
    child = mp.get_context("forkserver").Process(target=count_up, args=(queue,))
    child.start()
    del queue
    finish(child)


def add_rank(rank, tensor):
    tensor[rank] = rank + 1
    if tensor.numel() == 1:
        raise KeyError("on purpose")


def test_start_processes():
    tensor = torch.zeros(2)
    mp.start_processes(add_rank, (tensor,), nprocs=2, start_method="forkserver")
    assert tensor.tolist() == [1, 2]
    with pytest.raises(mp.ProcessRaisedException, match="on purpose"):
        mp.start_processes(add_rank, (torch.zeros(1),), start_method="forkserver")


def test_a_forked_child_admits_newcomers_after_its_parent_is_gone():
    report = mp.Queue()
    newcomer = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).put('joined')"

    def parent():
        pid = os.getpid()
        queue = tensorlease.Domain(f"orphan-{pid}").queue("queue")
        if os.fork() == 0:
            wait_until(lambda: os.getppid() != pid)
            run_script(newcomer, pickle.dumps(queue).hex())
            report.put(queue.get_nowait())
        os._exit(0)

    start(parent)
    assert report.get(timeout=WAIT_LIMIT) == "joined"


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_pool(method):
    tensors = [torch.full((2,), n) for n in range(10)]
    with mp.get_context(method).Pool(2, maxtasksperchild=4) as pool:
        doubled = pool.map_async(functools.partial(torch.Tensor.mul_, other=2), tensors, 1)
        assert [t[0].item() for t in doubled.get(WAIT_LIMIT)] == list(range(0, 20, 2))
        assert tensors[9].tolist() == [18, 18]
        with pytest.raises(RuntimeError, match="non-leaf"):
            pool.apply_async(id, (torch.ones(1, requires_grad=True) * 2,)).get(WAIT_LIMIT)
        with pytest.raises(multiprocessing.pool.MaybeEncodingError):
            pool.apply_async(threading.Lock).get(WAIT_LIMIT)
        pool.close()
        pool.join()


def test_a_pool_ends_with_endless_work_waiting():
    with mp.Pool(1) as pool:
        assert pool.imap(time.sleep, itertools.repeat(0.01)).next(WAIT_LIMIT) is None


def test_a_pool_survives_the_death_of_its_idle_workers():
    with mp.Pool(2) as pool:
        for _ in range(3):
            workers = mp.active_children()
            for worker in workers:
                worker.kill()
                multiprocessing.connection.wait([worker.sentinel], WAIT_LIMIT)
            assert pool.map_async(abs, [-1, -2]).get(WAIT_LIMIT) == [1, 2]


def test_executors_managers_and_loaders_work_with_it():
    context, tensor = mp.get_context("fork"), torch.zeros(2)
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        assert executor.submit(torch.Tensor.add_, tensor, 1).result(WAIT_LIMIT).tolist() == [1, 1]
    with context.Manager() as manager:
        manager.list([tensor])[0].add_(1)
    assert tensor.tolist() == [2, 2]
    for given in (None, context):
        loader = torch.utils.data.DataLoader(
            range(6), 2, num_workers=1, collate_fn=torch.tensor, multiprocessing_context=given
        )
        assert torch.cat(list(loader)).tolist() == list(range(6))


def test_bounds_and_closing():
    queue = mp.Queue(2)
    queue.put(1)
    queue.put_nowait(2)
    with pytest.raises(Full):
        queue.put(3, timeout=0.01)
    assert queue.full() and queue.qsize() == 2
    run(queue.close)
    assert [queue.get(), queue.get_nowait()] == [1, 2]
    with pytest.raises(Empty):
        queue.get(timeout=0.01)
    queue.close()
    queue.join_thread()
    with pytest.raises(ValueError, match="closed"):
        queue.put(1)


@every_channel
def test_unread_tensors_end_with_their_channel(make):
    channel = make()
    channel.put(torch.ones(100))
    assert tensorlease.Domain().stats().held.bytes >= 400


@every_channel
def test_a_refused_object_leaks_nothing(make):
    channel = make()
    before = tensorlease.Domain().stats().held
    for refused in (threading.Lock(), torch.ones(1, requires_grad=True) * 2):
        with pytest.raises((TypeError, RuntimeError)):
            channel.put([torch.ones(3), np.ones(3), refused])
    assert tensorlease.Domain().stats().held == before


def test_twenty_thousand_tensors_under_a_low_descriptor_limit():
    def receive():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        queue = mp.Queue()
        child = start(lambda: [queue.put(torch.full((4,), n)) for n in range(20_000)])
        kept = [queue.get(timeout=WAIT_LIMIT) for _ in range(20_000)]
        finish(child)
        assert torch.equal(torch.stack(kept)[:, 3], torch.arange(20_000))

    run(receive)


@every_channel
@pytest.mark.parametrize("killed", [False, True])
def test_a_tensor_outlives_its_sender(make, killed):
    channel = make()
    child = start(lambda: (channel.put(torch.arange(1000)), killed and die()))
    finish(child, -signal.SIGKILL if killed else 0)
    tensorlease.Domain().trim()
    assert torch.equal(channel.get(), torch.arange(1000))


def test_killed_writers_and_readers_block_nobody():
    rng, queue, idle = random.Random(5), mp.Queue(4), mp.Queue()

    def write():
        for n in itertools.count():
            queue.put((bytes([n % 256]) * (1 << 20), torch.full((1 << 18,), n % 256.0)))

    def check(message):
        data, tensor = message
        assert data == data[:1] * (1 << 20) and (tensor == data[0]).all()

    for _ in range(15):
        writer, reader = start(write), start(idle.get)
        check(queue.get(timeout=WAIT_LIMIT))
        time.sleep(rng.random() / 500)
        kill(writer)
        kill(reader)
        with contextlib.suppress(Empty):
            while True:
                check(queue.get(timeout=0.01))
        assert through(queue, "on") == through(idle, "on") == "on"


def test_join_waits_for_task_done():
    queue, total = mp.JoinableQueue(), torch.zeros(1).share_memory_()

    def work():
        while True:
            amount = queue.get()
            time.sleep(0.005)
            total.add_(amount)
            queue.task_done()

    worker = start(work)
    for _ in range(10):
        queue.put(1)
    with pytest.raises(TypeError):
        queue.put(threading.Lock())
    queue.join()
    assert total.item() == 10
    with pytest.raises(ValueError, match="too many"):
        queue.task_done()
    kill(worker)


class KillsItsSender:
    def __reduce__(self):
        die()


def test_join_survives_deaths_in_put_get_and_join():
    queue = mp.JoinableQueue()
    queue.put(1)
    finish(start(queue.put, KillsItsSender()), -signal.SIGKILL)
    joiners = [start(queue.join), start(queue.join)]
    queue.get()
    kill(start(queue.get))
    kill(joiners[0])
    joiners[1].join(1.5)
    assert joiners[1].is_alive()
    queue.task_done()
    finish(joiners[1])


class KillsItsReceiver:
    def __reduce__(self):
        return die, ()


def test_join_gives_up_a_task_that_killed_its_receiver_beside_one_that_waits():
    queue = mp.JoinableQueue()
    queue.put(KillsItsReceiver())
    finish(start(queue.get), -signal.SIGKILL)
    waiting = start(queue.get)
    for _ in range(2):
        run(queue.join)
    kill(waiting)


def assert_join_waits_for_task_done(queue):
    joiner = start(queue.join)
    joiner.join(0.5)
    assert joiner.is_alive()
    queue.task_done()
    finish(joiner)


def test_join_still_waits_after_task_done_for_a_killed_receiver():
    queue = mp.JoinableQueue()
    queue.put(KillsItsReceiver())
    finish(start(queue.get), -signal.SIGKILL)
    queue.task_done()
    queue.put(1)
    queue.get()
    assert_join_waits_for_task_done(queue)


def test_join_returns_although_the_queue_has_a_task_again_when_it_looks():
    queue = mp.JoinableQueue()
    queue.put(1)

    def join():
        time.sleep = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
        queue.join()

    joiner = start(join)
    wait_until(lambda: os.waitid(os.P_PID, joiner.pid, os.WSTOPPED | os.WNOHANG))
    queue.get()
    queue.task_done()
    queue.put(2)
    os.kill(joiner.pid, signal.SIGCONT)
    finish(joiner)


def pass_gate(gate):
    gate[0] = True
    wait_until(gate[1].item)


class SlowToSend:
    def __init__(self, gate):
        self.gate = gate

    def __reduce__(self):
        pass_gate(self.gate)
        return int, ()


class SlowToReceive(SlowToSend):
    def __reduce__(self):
        return pass_gate, (self.gate,)


@pytest.mark.parametrize("kind", [SlowToSend, SlowToReceive])
def test_join_waits_for_a_stopped_process_inside_put_or_get_though_a_task_was_lost(kind):
    queue, gate = mp.JoinableQueue(), torch.zeros(2, dtype=torch.bool).share_memory_()
    finish(start(queue.put, KillsItsSender()), -signal.SIGKILL)
    children = [start(queue.put, kind(gate)), start(queue.get)]
    wait_until(gate[0].item)
    slow = children[kind is SlowToReceive]
    os.kill(slow.pid, signal.SIGSTOP)
    joiner = start(queue.join)
    joiner.join(1.5)
    gate[1] = True
    os.kill(slow.pid, signal.SIGCONT)
    for child in children:
        finish(child)
    assert joiner.is_alive()
    queue.task_done()
    finish(joiner)


def test_a_task_that_cannot_be_unpickled_waits_for_task_done():
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    queue = mp.JoinableQueue()
    queue.put(Unreadable())
    with pytest.raises(ValueError, match="no number"):
        queue.get()
    assert_join_waits_for_task_done(queue)


def test_a_joinable_queues_get_keeps_its_timeout():
    queue, begun = mp.JoinableQueue(), time.monotonic()
    for arguments in (False,), (False, WAIT_LIMIT), (True, -1), (True, 0.25):
        with pytest.raises(Empty):
            queue.get(*arguments)
    assert 0.25 <= time.monotonic() - begun < WAIT_LIMIT


def test_a_tasks_error_ends_a_chunked_imap_but_not_a_plain_one():
    with mp.get_context("fork").Pool(1) as pool:
        for chunk, rest in (1, [4, 5, 6]), (2, []):
            results = pool.imap(int, "12x456", chunk)
            assert (next(results), next(results)) == (1, 2)
            with pytest.raises(ValueError, match="'x'"):
                next(results)
            assert list(results) == rest
        with pytest.raises(mp.TimeoutError):
            pool.imap(time.sleep, [WAIT_LIMIT]).next(0.01)


SMALL_SHM = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
SMALL_SHM += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]


def test_a_tensor_larger_than_dev_shm():
    if subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    output = run_script(
        """
        import os, torch, tensorlease.multiprocessing as mp
        torch.set_num_threads(1)
        mp.set_start_method("fork")

        def attempt(environment):
            os.environ.update(environment)
            queue = mp.Queue()
            try:
                queue.put(torch.ones(25_000_000))
            except MemoryError as error:
                print(error)
                return
            child = mp.Process(target=lambda: print("received", queue.get().count_nonzero().item()))
            child.start()
            child.join()

        for environment in ({}, {"TENSORLEASE_BACKING": "shm"}):
            process = mp.Process(target=attempt, args=(environment,))
            process.start()
            process.join()
        """,
        prefix=SMALL_SHM,
    )
    delivered, refused = output.splitlines()
    assert delivered == "received 25000000"
    assert "100000000 bytes" in refused and "/dev/shm has" in refused
