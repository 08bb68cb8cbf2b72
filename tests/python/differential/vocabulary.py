# SPDX-License-Identifier: Apache-2.0
"""Defines the names that a program can use, apart from those that the interpreter adds."""

import collections
import copy
import copyreg
import dataclasses
import inspect  # noqa: F401
import itertools
import math
import multiprocessing.connection
import os
import pickle
import random
import resource  # noqa: F401
import signal
import sys
import tempfile
import threading
import time
import warnings  # noqa: F401
from concurrent.futures import ProcessPoolExecutor  # noqa: F401
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
from support import WAIT_LIMIT
from torch.utils import data

from differential import facts

# Values.

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    content: object
    label: str = "record"


class TaggedTensor(torch.Tensor):
    """A subclass that pickles in torch's ordinary way."""


class TaggedArray(np.ndarray):
    """A subclass whose attribute numpy's pickling drops."""


class TaggedParameter(torch.nn.Parameter):
    """A subclass of a class that has a registered reducer."""


class RegisteredTensor(torch.Tensor):
    """A subclass with a registered reducer."""


class RegisteredArray(np.ndarray):
    """A subclass with a registered reducer."""


class Locked:
    """Only its reducer in `ForkingPickler` can pickle this class, and it counts its journeys."""

    def __init__(self, content, journeys=0):
        self.content, self.journeys, self._lock = content, journeys, threading.Lock()


class LockedForCopyreg(Locked):
    """This class has its reducer in `copyreg`."""


class NameOfPicklingThread:
    def __reduce__(self):
        return str, (threading.current_thread().name,)


class TwoArgumentError(Exception):
    """This exception can be pickled, but not unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def tagged(value, kind, tag="tag"):
    value = value.view(kind) if isinstance(value, np.ndarray) else value.as_subclass(kind)
    value.tag = tag
    return value


def _reduce_locked(locked):
    return type(locked), (locked.content, locked.journeys + 1)


def _reduce_registered(value):
    plain = np.asarray(value) if isinstance(value, np.ndarray) else value.as_subclass(torch.Tensor)
    return tagged, (plain, type(value), "reduced")


ForkingPickler.register(Locked, _reduce_locked)
ForkingPickler.register(RegisteredTensor, _reduce_registered)
ForkingPickler.register(RegisteredArray, _reduce_registered)
copyreg.pickle(LockedForCopyreg, _reduce_locked)


def array(dtype, shape, first=0):
    return ((np.arange(math.prod(shape)) + first) % 101).reshape(shape).astype(dtype)


def tensor(dtype, shape, first=0):
    return torch.from_numpy(array("i8", shape, first)).to(getattr(torch, dtype), copy=True)


def read_only(value):
    value.flags.writeable = False
    return value


def unaligned(value):
    if value.dtype.hasobject:
        return value
    result = np.ndarray(value.shape, value.dtype, bytearray(value.nbytes + 1), 1)
    result[...] = value
    return result


def broadcast(value):
    return np.broadcast_to(value, (2, *value.shape))


def windows(value):
    return np.lib.stride_tricks.sliding_window_view(value, min(2, len(value)), 0)


def in_file(value):
    """Returns a copy of the array in a shared mapping of a file."""
    with tempfile.NamedTemporaryFile(delete=False) as file:
        mapped = np.memmap(file, value.dtype, "w+", shape=value.shape)
    mapped[...] = value
    return mapped


def with_gradient(value):
    value = value.detach().requires_grad_()
    value.grad = torch.ones_like(value)
    return value


def inference(value):
    with torch.inference_mode():
        return value.clone()


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model.append(torch.nn.Linear(3, 3))[2].weight = model[0].weight
    return model


def draws():
    """Returns a number from each global generator."""
    return torch.rand(()).item(), np.random.rand(), random.random()


# What a program does with values.


def _is_dense(value):
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and value.is_cpu and not value.is_nested
    return isinstance(value, np.ndarray)


def _leaves(value):
    return [leaf for _, leaf in facts.walk(value) if _is_dense(leaf)]


def write(value, number):
    """Changes three elements of each array and tensor in `value`, in place, and returns `value`."""
    tensors = [leaf for _, leaf in facts.walk(value) if isinstance(leaf, torch.Tensor)]
    parts = [t.values() for t in tensors if t.is_cpu and not _is_dense(t)]
    for leaf in _leaves([value, parts]):
        if 0 in leaf.shape or (isinstance(leaf, np.ndarray) and not leaf.flags.writeable):
            continue
        for position in 0, -1, number:
            index = tuple(position % size for size in leaf.shape)
            if isinstance(leaf, np.ndarray):
                np.asarray(leaf)[index] = array(leaf.dtype, (1,), number)[0]
            else:
                with torch.inference_mode():
                    leaf[index] = torch.tensor(number).to(leaf.dtype)
    return value


def view(value, number):
    """Returns a view of one of the arrays and tensors in `value`."""
    leaves = _leaves(value) or [torch.zeros(3)]
    leaf = leaves[number % len(leaves)]
    leaf = leaf.detach() if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
    if leaf.ndim == 0:
        return leaf[None]
    return (leaf[1:], leaf[..., ::2], leaf.swapaxes(0, -1), leaf[:1], leaf[...])[number % 5]


def convert(value):
    """Returns a tensor on the memory of each array in `value`, and the reverse, where possible."""
    converted = []
    for leaf in _leaves(value):
        if type(leaf) is np.ndarray:
            is_plain = leaf.dtype.isnative and leaf.dtype.char in "?bBhilefdF"
            if is_plain and leaf.flags.carray and min(leaf.strides, default=0) >= 0:
                converted.append(torch.from_numpy(leaf))
        # Stock torch frees the memory under the array of a private tensor when it shares it.
        elif type(leaf) is torch.Tensor and leaf.is_shared() and leaf.dtype in _NUMPY_DTYPES:
            converted.append(leaf.detach().numpy())
    return converted


_NUMPY_DTYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool


def share(value):
    """Calls `share_memory_` on each tensor in `value`, and returns `value`."""
    for _, leaf in facts.walk(value):
        is_dense_tensor = isinstance(leaf, torch.Tensor) and _is_dense(leaf)
        if is_dense_tensor or isinstance(leaf, torch.UntypedStorage):
            leaf.share_memory_()
    return value


def copies(value):
    """Returns a copy of each array and tensor in `value`."""
    return [
        np.array(leaf) if isinstance(leaf, np.ndarray) else leaf.detach().clone()
        for leaf in _leaves(value)
    ]


def seen(value):
    """Returns the facts about `value` as they are here and now."""
    return facts.describe({"it": value})


def evaluate(expression, x=None, i=0):
    return eval(expression, globals() | {"x": x, "i": i})


def evaluate_in_rank(rank, expression, x):
    evaluate(expression, x, rank)


def attempt(function, *arguments):
    """Returns the function's result, or the exception that it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        # A copy has no traceback, which would keep a loader's iterator alive.
        return copy.copy(error)


def outcome(function, *arguments):
    """Says what the call returns or raises."""
    result = attempt(function, *arguments)
    return f"raises {type(result).__name__}" if isinstance(result, Exception) else str(result)


def outcome_or_hang(function, *arguments):
    """As `outcome`, for a call that hangs on stock torch, where it gets only a second."""
    outcomes = []
    thread = threading.Thread(target=lambda: outcomes.append(outcome(function, *arguments)))
    thread.daemon = True
    thread.start()
    thread.join(WAIT_LIMIT / 2 if sys.modules.get("tensorlease") else 1)
    return outcomes[0] if outcomes else "hangs"


def exit_code(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def fail(error):
    raise error


def in_fork(expression, x):
    """Evaluates the expression in a child of `os.fork`, and returns the facts about its result."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(writer, "wb") as file:
                pickle.dump(seen(evaluate(expression, x)), file)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as file:
        result = pickle.load(file)
    os.waitpid(child, 0)
    return result


# Queues and pools.


def through(queue, value):
    queue.put(value)
    return queue.get()


def wait_for_message(queue):
    """Returns once the feeder thread of a stock queue has pickled the message."""
    while queue.empty():
        time.sleep(0.001)


kept = None
"""The value that a pool's worker keeps between tasks."""


def keep(value):
    global kept
    kept = value
    return value


class Task:
    """A function of `x` that can be pickled."""

    def __init__(self, expression):
        self.expression = expression

    def __call__(self, x=None, i=0):
        return evaluate(self.expression, x, i)


# Loaders.


class Samples(data.Dataset):
    """Sample `i` is the expression's value. The dataset keeps `x`."""

    first = 0

    def __init__(self, length, expression, x=None):
        self.length, self.expression, self.x = length, expression, x

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return evaluate(self.expression, self.x, self.first + index)


class SamplesInBulk(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class Stream(data.IterableDataset):
    """As `Samples`, but each later worker has one sample fewer."""

    def __init__(self, length, expression, x=None):
        self.samples = Samples(length, expression, x)

    def __iter__(self):
        indices = range(data.get_worker_info().id, len(self.samples))
        return map(self.samples.__getitem__, indices)


def worker():
    info = data.get_worker_info()
    return info.id, info.num_workers, str(info.seed), torch.get_num_threads()


def initialize_worker(number):
    np.random.seed(number)
    data.get_worker_info().dataset.first = 10 * number


def signal_worker(iterator, number):
    """Sends a signal to the iterator's first worker, and leaves time for the effects."""
    process = iterator._workers[0]
    os.kill(process.pid, number)
    if number == signal.SIGKILL:
        multiprocessing.connection.wait([process.sentinel])
    time.sleep(0.5)


def ignore_sigterm(_number):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def take(batches, count=None):
    """Returns the next batches, with an exception in place of each that fails."""
    iterator = iter(batches)
    results = (attempt(next, iterator) for _ in itertools.islice(itertools.count(), count))
    return list(itertools.takewhile(lambda batch: not isinstance(batch, StopIteration), results))
