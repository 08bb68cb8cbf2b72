# SPDX-License-Identifier: Apache-2.0
"""Lists the differences from stock torch. Each has a row in docs/reference/differences.md."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable


@dataclasses.dataclass
class Difference:
    case: str
    """The first cell of the row in the manual."""
    program: str
    """A program that shows the difference in the text that it leaves in `result`."""
    stock: str
    ours: str
    covers: Callable[..., bool] | None = None
    """Tells, as `is_listed` does, whether a fact of a random program differs for this reason."""
    needs_movable_storages: bool = False
    """Before torch 2.12, the case is left to torch."""
    ends_with_python: tuple[int, int] | None = None
    """From this version of Python, stock does what we do."""

    def __post_init__(self):
        lines = inspect.cleandoc(self.program).splitlines()
        self.program = "\n".join(x if re.match(r"\w+: ", x) else f"main: {x}" for x in lines)


def is_listed(path, name, stock, ours):
    """Tells whether the fact `name` may differ between these two descriptions of `path`."""
    return any(each.covers(path, name, stock, ours) for each in DIFFERENCES if each.covers)


def _is_part_of_a_large_storage(path, name, stock, ours):
    if name == "is_shared" and re.match(r"child\d*: (batches|snapshots)", path):
        # The storage of an empty view is empty, and so is private once it has been sent on.
        return stock.get("storage size", 0) > 0 == ours.get("storage size")
    return (
        re.match(r"\w+: (batches|snapshots)", path)
        and name in ("storage offset", "storage size", "same storage as")
        and "storage size" in stock
        and (0 in stock["shape"] or stock["storage size"] > max(4096, 2 * ours["storage size"]))
    )


def _is_compacted(path, name, stock, ours):
    is_about_layout = name == "strides" or "contiguous" in name
    if not (re.match(r"\w+: (batches|snapshots)", path) and is_about_layout):
        return False
    if "storage size" not in stock or 0 in stock["shape"]:
        return False
    stock_span, our_span = (
        1 + sum((size - 1) * step for size, step in zip(x["shape"], x["strides"], strict=True))
        for x in (stock, ours)
    )
    stock_bytes = stock_span * ours["storage size"] / our_span
    return stock_bytes > 256 << 10 and stock_span > 2 * our_span


def _is_a_snapshot(path, name, _stock, _ours):
    return re.match(r"\w+: snapshots", path) and name == "same storage as"


DIFFERENCES = [
    # What stock torch does differently, and does not get wrong.
    Difference(
        "a program resizes the storage of a shared tensor",
        """
        storage = torch.ones(4).share_memory_().untyped_storage()
        result = outcome(lambda: storage.resize_(0).nbytes())
        """,
        stock="0",
        ours="raises RuntimeError",
    ),
    Difference(
        "`put` pickles its object",
        "result = through(mp.Queue(), NameOfPicklingThread())",
        stock="QueueFeederThread",
        ours="MainThread",
    ),
    Difference(
        "a program asks whether a loader of torch's class is an instance of `DataLoader`",
        """
        import sys
        imported = (sys.modules.get("tensorlease.torch") or torch.utils.data).DataLoader
        result = str(isinstance(torch.utils.data.DataLoader([]), imported))
        """,
        stock="True",
        ours="False",
    ),
    Difference(
        "`SimpleQueue.put` of more than a pipe holds, with no reader",
        """
        queue = mp.SimpleQueue()
        result = outcome_or_hang(queue.put, bytes(1 << 20))
        queue.get()
        """,
        stock="hangs",
        ours="None",
    ),
    Difference(
        "a worker returns a small view of a large private storage",
        """
        (batch,) = DataLoader(Samples(1, "torch.ones(1024, 1024)[2]"), None, num_workers=1)
        result = f"{batch.storage_offset()} {batch.untyped_storage().nbytes()}"
        """,
        stock="2048 4194304",
        ours="0 4096",
        covers=_is_part_of_a_large_storage,
    ),
    Difference(
        "a worker returns a private view that spans over 256 KiB and is mostly gaps",
        """
        (batch,) = DataLoader(Samples(1, "torch.ones(1024, 1024)[:, 2]"), None, num_workers=1)
        result = str(batch.stride())
        """,
        stock="(1024,)",
        ours="(1,)",
        covers=_is_compacted,
    ),
    Difference(
        "a worker returns a private tensor and keeps it",
        """
        dataset = Samples(1, "x", torch.zeros(1))
        options = dict(persistent_workers=True, multiprocessing_context="fork")
        loader = DataLoader(dataset, None, num_workers=1, **options)
        take(loader)[0].add_(1)
        result = str(take(loader)[0].item())
        """,
        stock="1.0",
        ours="0.0",
        covers=_is_a_snapshot,
    ),
    Difference(
        "a program looks at the `base` of a received numpy array of 64 KiB or more",
        """
        import numpy
        base = through(mp.Queue(), numpy.zeros(1 << 16)).base
        result = f"{type(base).__module__.partition('.')[0]} {memoryview(base).nbytes}"
        """,
        stock="numpy 524288" if sys.version_info >= (3, 14) else "builtins 524288",
        ours="tensorlease 524288",
    ),
    Difference(
        "a worker that was not forked asks for its parent",
        """
        dataset = Samples(1, "os.getppid()")
        loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
        result = str(take(loader) == [os.getpid()])
        """,
        stock="True",
        ours="False",
    ),
    Difference(
        "a loader with persistent workers is used again after many newer ones have replaced it",
        """
        dataset = Samples(1, "x.append(i) or len(x)", [])
        make = lambda: DataLoader(dataset, None, num_workers=1, persistent_workers=True)
        loaders = []
        for _ in range(6): loaders.append(make()); take(loaders[-1])
        result = outcome(take, loaders[0])
        """,
        stock="[2]",
        ours="raises RuntimeWarning",
    ),
    Difference(
        "a forked child uses a loader whose persistent workers have started",
        """
        loader = DataLoader(Samples(1, "os.getpid()"), None, num_workers=1, persistent_workers=True)
        start("child", "fork", loader=loader, first=take(loader))
        child: with warnings.catch_warnings(action="ignore"): result = str(take(loader) == first)
        """,
        stock="True",
        ours="False",
    ),
    Difference(
        "a program looks for the files of the `file_system` strategy",
        """
        mp.set_sharing_strategy("file_system")
        shared = torch.ones(1).share_memory_()
        result = str(any(x.startswith(f"torch_{os.getpid()}_") for x in os.listdir("/dev/shm")))
        """,
        stock="True",
        ours="False",
    ),
    Difference(
        "a program uses a queue's private buffer, thread or locks",
        "result = str([hasattr(mp.Queue(), name) for name in ('_buffer', '_thread', '_wlock')])",
        stock="[True, True, True]",
        ours="[False, False, False]",
    ),
    Difference(
        "a program inspects the iterator of a loader with persistent workers",
        """
        loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
        result = str(iter(loader) is loader._iterator)
        """,
        stock="True",
        ours="False",
    ),
    Difference(
        "`imap` has a `chunksize` over 1",
        """
        pool = mp.get_context("fork").Pool(1)
        result = str(inspect.isgenerator(pool.imap(abs, range(4), 2)))
        """,
        stock="True",
        ours="False",
    ),
    Difference(
        "`imap` draws tasks while the workers are busy",
        """
        pool, drawn = mp.get_context("fork").Pool(1), threading.Event()
        tasks = itertools.chain([bytes(1 << 14)] * 100, iter(drawn.set, None))
        pool.imap(Task("time.sleep(600)"), tasks)
        result = outcome_or_hang(drawn.wait)
        """,
        stock="hangs",
        ours="True",
    ),
    # Where stock torch gives a wrong value.
    Difference(
        "a worker collates samples of different dtypes",
        """
        samples = [torch.tensor(1, dtype=torch.uint8), torch.tensor(300)]
        result = str(take(DataLoader(samples, 2, num_workers=1))[0].tolist())
        """,
        stock="[1, 44]",
        ours="[1, 300]",
    ),
    Difference(
        "`z.conj()` or `z.conj().imag` is sent",
        """
        z = torch.tensor([1 + 2j])
        result = str([x.item() for x in through(mp.Queue(), [z.conj(), z.conj().imag])])
        """,
        stock="[(1+2j), 2.0]",
        ours="[(1-2j), -2.0]",
    ),
    Difference(
        "a quantized tensor is sent",
        """
        sent = torch.quantize_per_tensor(torch.ones(1), 0.5, 0, torch.qint8)
        result = outcome(lambda: through(mp.Queue(), sent).dequantize().item())
        """,
        stock="raises RuntimeError",
        ours="1.0",
    ),
    Difference(
        "a sparse leaf that needs gradients is sent",
        """
        sent = torch.eye(2).to_sparse().requires_grad_()
        result = str(through(mp.Queue(), sent).requires_grad)
        """,
        stock="False",
        ours="True",
    ),
    Difference(
        "a subclass of `Parameter` is sent",
        "result = type(through(mp.Queue(), TaggedParameter(torch.ones(1)))).__name__",
        stock="Parameter",
        ours="TaggedParameter",
    ),
    # Where stock torch fails, hangs or leaks.
    Difference(
        "a subclass of `Tensor` with a dtype such as `uint16` or `float8_e4m3fn` is sent",
        """
        sent = tagged(tensor("uint16", (2,)), TaggedTensor)
        result = outcome(lambda: through(mp.Queue(), sent).tolist())
        """,
        stock="raises AttributeError",
        ours="[0, 1]",
    ),
    Difference(
        "`resize_` grows a shared tensor",
        """
        start("child", "fork", shared=torch.ones(1).share_memory_())
        child: result = str(exit_code(lambda: outcome(shared.resize_, 1 << 20)))
        """,
        stock="-11",
        ours="0",
    ),
    Difference(
        "the array from a tensor's `numpy()` is read after the tensor is shared",
        """
        def read(sent): values = sent.numpy(); sent.share_memory_(); values.sum()
        result = str(exit_code(lambda: read(torch.empty(80 << 20, dtype=torch.uint8))))
        """,
        stock="-11",
        ours="0",
        needs_movable_storages=True,
    ),
    Difference(
        "a sender exits before its tensor is received",
        """
        queue = mp.get_context("fork").Queue()
        start("child", "fork", queue=queue)
        child: queue.put(torch.ones(1))
        child: exit
        join("child")
        received = attempt(queue.get)
        result = "raises OSError" if isinstance(received, OSError) else str(received.item())
        """,
        stock="raises OSError",
        ours="1.0",
    ),
    Difference(
        "a process keeps more received tensors than it may open files",
        """
        queue = mp.SimpleQueue()
        start("child", "fork", queue=queue)
        child: resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40,) * 2)
        main: [queue.put(torch.ones(1)) for _ in range(80)]
        child: result = str(isinstance(attempt(lambda: [queue.get() for _ in range(80)]), list))
        """,
        stock="False",
        ours="True",
    ),
    Difference(
        "`Queue.put` of an object that cannot be pickled",
        "result = outcome(mp.Queue().put, threading.Lock())",
        stock="None",
        ours="raises TypeError",
    ),
    Difference(
        "`get` has a timeout, and a `block` that is not an integer",
        "result = outcome(mp.Queue().get, None, 0)",
        stock="raises TypeError",
        ours="raises Empty",
        ends_with_python=(3, 12),
    ),
    Difference(
        "a queue is sent to a process that is already running",
        "result = outcome(lambda: through(mp.SimpleQueue(), mp.Queue()).empty())",
        stock="raises RuntimeError",
        ours="True",
    ),
    Difference(
        "a process is killed while it waits in `get`",
        """
        queue = mp.get_context("fork").Queue()
        def wait(): threading.Timer(0.5, os.kill, (os.getpid(), 9)).start(); queue.get()
        exit_code(wait)
        result = outcome_or_hang(through, queue, 1)
        """,
        stock="hangs",
        ours="1",
    ),
    Difference(
        "a loader's worker is killed",
        """
        iterator = iter(DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
        result = outcome(signal_worker, iterator, signal.SIGKILL)
        """,
        stock="raises RuntimeError",
        ours="None",
    ),
    Difference(
        "Ctrl-C reaches a loader's workers, and the program goes on",
        """
        loader = DataLoader(range(2), None, num_workers=1, persistent_workers=True)
        take(loader); signal_worker(loader._iterator, signal.SIGINT)
        result = outcome(list, loader)
        """,
        stock="raises RuntimeError",
        ours="[0, 1]",
    ),
    Difference(
        "a process ends while its loader's workers ignore SIGTERM",
        """
        loader = DataLoader(range(9), num_workers=1, worker_init_fn=ignore_sigterm)
        result = outcome_or_hang(exit_code, lambda: next(keep(iter(loader))))
        """,
        stock="hangs",
        ours="0",
    ),
    Difference(
        "a dataset raises an exception whose class is defined in a function",
        """
        dataset = Samples(1, "fail(type('Local', (KeyError,), {})())")
        result = outcome_or_hang(list, DataLoader(dataset, num_workers=1))
        """,
        stock="hangs",
        ours="raises Local",
    ),
    Difference(
        "a dataset raises an `ExceptionGroup`",
        """
        dataset = Samples(1, "fail(ExceptionGroup('group', [KeyError()]))")
        error = attempt(list, DataLoader(dataset, num_workers=1))
        result = str("ExceptionGroup: group" in str(error))
        """,
        stock="False",
        ours="True",
    ),
    Difference(
        "a worker returns a batch that cannot be pickled",
        """
        batches_to_come = iter(DataLoader(Samples(1, "threading.Lock()"), None, num_workers=1))
        result = outcome_or_hang(next, batches_to_come)
        """,
        stock="hangs",
        ours="raises TypeError",
    ),
    Difference(
        "a worker returns a batch that cannot be unpickled",
        """
        dataset = Samples(1, "TwoArgumentError(1, 2)")
        result = outcome(list, DataLoader(dataset, None, num_workers=1))
        """,
        stock="raises TypeError",
        ours="raises RuntimeError",
    ),
    Difference(
        "a pool's callback raises",
        """
        call = lambda pool: pool.apply_async(abs, (-1,), callback=lambda _: fail(KeyError())).get()
        result = outcome_or_hang(call, mp.get_context("fork").Pool(1))
        """,
        stock="hangs",
        ours="1",
    ),
    Difference(
        "a pool's worker is killed in a task",
        """
        task = Task("os.kill(os.getpid(), signal.SIGKILL)")
        result = outcome_or_hang(mp.get_context("fork").Pool(1).apply, task)
        """,
        stock="hangs",
        ours="raises ProcessError",
    ),
    Difference(
        "a task raises an exception that cannot be unpickled",
        """
        task = Task("fail(TwoArgumentError(1, 2))")
        result = outcome_or_hang(mp.get_context("fork").Pool(1).apply, task)
        """,
        stock="hangs",
        ours="raises ProcessError",
    ),
]
