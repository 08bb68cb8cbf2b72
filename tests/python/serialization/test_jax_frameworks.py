# SPDX-License-Identifier: Apache-2.0
"""JAX arrays cross in shared memory, and delivered arrays enter JAX without a copy.

JAX's pickle is the control. JAX starts threads, warns at each fork and runs in each garbage
collection, so only a worker of this module imports it, and the tests run in that worker.
"""

import collections
import contextlib
import copyreg
import dataclasses
import gc
import inspect
import multiprocessing
import pickle
import subprocess
import sys
import uuid
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, run_script, through
from test_examples import CONSUMER, PRODUCER, needs_programs
from test_ml_dtypes_frameworks import TYPED, as_cpp_sees

import tensorlease
import tensorlease.multiprocessing as mp
import tensorlease.torch

DTYPES = ["bool", "int8", "uint16", "int32", "float16", "float32", "complex64", *TYPED]
WIDE_DTYPES = ["int64", "uint64", "float64", "complex128"]
LARGE = 1 << 18
BODIES = {}
jax = jnp = None


def import_jax():
    global jax, jnp
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    gc.freeze()


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), import_jax) as executor:
        yield executor
        for child in multiprocessing.active_children():
            child.kill()


@pytest.fixture
def no_child_is_left():
    """Takes the place of the common fixture, which would end the worker after each test."""


def run_body(name, parameters):
    domain = tensorlease.Domain(f"test-{uuid.uuid4().hex}")
    try:
        BODIES[name](domain, domain.queue("queue"), **parameters)
    except pytest.fail.Exception as error:  # This class cannot be pickled.
        raise AssertionError(str(error)) from error
    for entry in domain.catalog().names():
        domain.catalog().remove(entry)
    # JAX lets go of an array's memory in the collection after the one that frees the array.
    gc.collect()
    domain.check_no_leaks()


def in_worker(body):
    """Makes a test that runs `body` in the worker, with a new domain and a queue in it."""
    BODIES[body.__name__] = body

    def test(worker, **parameters):
        worker.submit(run_body, body.__name__, parameters).result(WAIT_LIMIT)

    names = ["worker", *list(inspect.signature(body).parameters)[2:]]
    test.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    return test


@dataclasses.dataclass
class Batch:
    images: object


Pair = collections.namedtuple("Pair", "left right")


def numbers(dtype, *shape):
    return (np.arange(np.prod(shape, dtype=int)) % 7 + 1).astype(dtype).reshape(shape)


def describe(array):
    facts = type(array), array.dtype, array.shape, array.weak_type, array.committed
    return *facts, array.sharding, np.asarray(array).tobytes()


def by_pickle(obj):
    return pickle.loads(pickle.dumps(obj))


def assert_enters_jax(delivered, expected):
    array = tensorlease.from_dlpack(delivered).jax()
    address = delivered.ctypes.data if type(delivered) is np.ndarray else delivered.data_ptr()
    assert isinstance(array, jax.Array) and array.unsafe_buffer_pointer() == address
    assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
    assert np.asarray(array).tobytes() == expected.tobytes()


def samples():
    """Returns arrays that JAX can keep in shared memory, and arrays that it cannot."""
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    shardings = [jax.NamedSharding(mesh, jax.P(axis)) for axis in ("x", None)]
    return [
        *(jax.device_put(numbers(dtype, 2, 3)) for dtype in DTYPES),
        *(jax.device_put(numbers(dtype, LARGE)) for dtype in ("float32", "bfloat16")),
        *(jnp.asarray(1.5), jnp.asarray(3), jnp.full(LARGE, 2.0), jax.device_put(np.float32(1))),
        *(jax.device_put(numbers("float32", 4, 6), to) for to in (jax.devices()[1], *shardings)),
        jnp.from_dlpack(torch.arange(24.0).reshape(4, 6).T, copy=False),
    ], [
        jax.device_put(numbers("float32", 0, 3)),
        jax.device_put(numbers("int4", 5)),
    ]


def test_jax_is_not_imported_unasked():
    run_script("""
        import sys, numpy, tensorlease
        queue = tensorlease.Domain().queue("queue")
        queue.put({"array": numpy.ones(3), "pickled": {1}})
        assert tensorlease.is_shared(tensorlease.from_dlpack(queue.get()["array"]).numpy())
        assert not {"jax", "jaxlib", "ml_dtypes"} & set(sys.modules)
    """)


@pytest.mark.parametrize("kind", ["queue", "topic", "catalog", "cache"])
@in_worker
def test_an_array_arrives_as_its_pickle_does_but_in_shared_memory(domain, queue, kind):
    def deliver(obj):
        if kind == "queue":
            return through(queue, obj)
        if kind == "topic":
            topic = domain.topic("topic")
            with topic.subscribe() as subscription:
                topic.put(obj)
                return subscription.get(timeout=WAIT_LIMIT)
        if kind == "catalog":
            domain.catalog().publish("entry", obj)
            return domain.catalog().get("entry").value
        cache = domain.cache("cache", 64 << 20)
        assert cache.put("key", obj)
        value = cache.get("key")
        cache.clear()
        return value

    shared, others = samples()
    sent = shared + others
    for received in [deliver(array) for array in sent], deliver(sent * 2)[: len(sent)]:
        assert list(map(describe, received)) == list(map(describe, by_pickle(sent)))
        assert all(map(tensorlease.is_shared, received[: len(shared)]))
    assert not any(map(tensorlease.is_shared, sent))


@in_worker
def test_arrays_are_found_at_any_depth(domain, queue):
    array, key = jnp.arange(6), jax.random.key(7)
    many = [jax.device_put(np.int32(index)) for index in range(200)]
    got = through(queue, {"a": [Batch(array), Pair(array, key)], "many": many})
    batch, pair = got["a"]
    assert batch.images is pair.left and describe(pair.left) == describe(array)
    assert pair.right.dtype == key.dtype and pair.right == key
    assert [int(each) for each in got["many"]] == list(range(200))
    assert all(map(tensorlease.is_shared, [pair.left, *got["many"]]))
    assert (through(queue, jnp.asarray(2.0)) * jnp.ones(1, "float16")).dtype == "float16"


@in_worker
def test_an_array_is_copied_once_and_then_never(domain, queue):
    queue.put(jax.device_put(numbers("float32", LARGE)))
    assert domain.stats().held.bytes == 4 * LARGE
    got = queue.get_nowait()
    assert through(queue, {"x": got})["x"].unsafe_buffer_pointer() == got.unsafe_buffer_pointer()
    tensor = domain.zeros(3, "bfloat16")
    assert through(queue, tensor.jax()).unsafe_buffer_pointer() == tensor.data_ptr()


@in_worker
def test_a_receiver_imports_jax_and_its_arrays_outlive_it(domain, queue):
    queue.put({"x": jnp.full(LARGE, 3, "bfloat16")})
    script = """
import os, sys, tensorlease
queue = tensorlease.Domain.join(sys.argv[1]).queue("queue")
x = queue.get_nowait()["x"]
assert tensorlease.is_shared(x)
queue.put([x, x + 1])
os.kill(os.getpid(), 9)
"""
    ended = subprocess.run([sys.executable, "-c", script, domain.name], timeout=WAIT_LIMIT)
    assert ended.returncode == -9
    same, new = queue.get_nowait()
    assert (
        same.dtype == "bfloat16" and (np.asarray(same) == 3).all() and (np.asarray(new) == 4).all()
    )


@pytest.mark.parametrize("transposed", [False, True])
@in_worker
def test_memory_is_held_while_jax_computes_on_it(domain, queue, transposed):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jnp.maximum(y * 0.5, x), x * 0))
    ones = np.ones((512, 512), np.float32)
    slow(ones).block_until_ready()
    got = through(queue, ones.T if transposed else ones)
    address, array = got.ctypes.data, tensorlease.from_dlpack(got).jax()
    del got
    gc.collect()
    assert domain.stats().held.bytes == ones.nbytes and array.unsafe_buffer_pointer() == address
    result = slow(array)
    del array
    gc.collect()
    domain.empty(ones.shape, np.float32).fill(9)
    assert (np.asarray(result) == 1).all()


@in_worker
def test_donation_leaves_shared_memory_alone(domain, queue):
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    zeros = np.zeros((256, 256), np.float32)
    catalog = domain.catalog()
    catalog.publish("entry", [jnp.asarray(zeros), zeros, zeros.T, torch.zeros(256, 256)])
    for index, value in enumerate(catalog.get("entry").value):
        array = tensorlease.from_dlpack(value).jax() if index else value
        reference = jax.new_ref(array)
        reference[...] += 1
        assert (np.asarray(reference[...]) == 1).all()
        assert (np.asarray(increment(array)) == 1).all()
    assert not any(np.asarray(value).any() for value in catalog.get("entry").value)


@in_worker
def test_a_sent_array_can_be_donated_and_a_deleted_one_raises(domain, queue):
    array = jnp.zeros(LARGE)
    queue.put(array)
    jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()
    assert array.is_deleted() and not np.asarray(queue.get_nowait()).any()
    with pytest.raises(RuntimeError, match="has been deleted"):
        queue.put(array)
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jax.jit(queue.put)(1.0)
    assert queue.empty()


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@in_worker
def test_64_bits_are_never_narrowed_silently(domain, queue, dtype):
    sent = numbers(dtype, 5)
    with jax.enable_x64(True):
        array = jax.device_put(sent)
        assert describe(through(queue, array)) == describe(array) and array.dtype == dtype
        assert_enters_jax(through(queue, sent), sent)
        weak = jnp.asarray(sent[0].item())
    for each in array, weak:
        # Newer versions of JAX unpickle a weak array without narrowing it.
        is_kept = each is weak and by_pickle(each).dtype == each.dtype
        warning = pytest.warns(RuntimeWarning, match=f"from {each.dtype} .* jax_enable_x64")
        with contextlib.nullcontext() if is_kept else warning:
            got = through(queue, each)
        assert describe(got) == describe(by_pickle(each))
        assert describe(through(queue._in_place(), each)) == describe(got)
    with pytest.raises(tensorlease.InvalidArgumentError, match=f"from {dtype} .* jax_enable_x64"):
        tensorlease.from_dlpack(domain.copy(sent)).jax()


@in_worker
def test_cpp_finds_an_array_under_each_of_its_keys(domain, queue):
    arrays = {dtype: jax.device_put(numbers(dtype, 2, 3)) for dtype in DTYPES}
    expected = {**arrays, "again": arrays["int8"]}
    earlier = [np.ones(1) for _ in range(70)] + list(arrays.values())
    unnamed = {"nested": earlier, 1: jnp.ones(1), "\ud800": jnp.ones(1), "i": jnp.ones(2, "int4")}
    for got in (
        as_cpp_sees(queue, unnamed | expected),
        as_cpp_sees(queue, collections.OrderedDict(unnamed | expected)),
        through(queue, tensorlease.Message(expected)),
    ):
        assert got.keys() == expected.keys()
        for name, array in expected.items():
            assert got[name].dtype == array.dtype.name
            assert describe(got[name].jax()) == describe(array)
    with pytest.raises(TypeError, match="needs pickling"):
        queue.put(tensorlease.Message({"key": jax.random.key(0)}))


@needs_programs
@in_worker
def test_jax_and_cpp_feed_each_other(domain, queue):
    batches = domain.queue("batches", capacity=8, senders=1)
    with subprocess.Popen([PRODUCER, domain.name]) as producer:
        try:
            for step in range(20):
                images = batches.get(timeout=WAIT_LIMIT)["images"]
                assert_enters_jax(images, np.full((64, 3, 32, 32), step, np.float32))
        finally:
            producer.kill()
    other = tensorlease.Domain(f"{domain.name}-back")
    batches = other.queue("batches", capacity=8, senders=1)
    batches.put({"step": 1, "images": jnp.full((2, 2), 5.0)})
    batches.finish_sending()
    output = subprocess.check_output([CONSUMER, other.name], timeout=WAIT_LIMIT)
    assert output == b"16 bytes of 5\n"


@pytest.mark.parametrize("dtype", DTYPES)
@in_worker
def test_a_delivered_array_enters_jax(domain, queue, dtype):
    sent = [numbers(dtype, *shape) for shape in [(), (1,), (3, 1, 5), (LARGE,)]]
    sent += [numbers(dtype, 4, 6).T, numbers(dtype, 2, 3, 4).transpose(1, 2, 0)]
    sent += [numbers(dtype, 9, 6)[1::2, 1:], *(numbers(dtype, 3) for _ in range(100))]
    catalog = domain.catalog()
    catalog.publish("arrays", sent)
    catalog.publish("tensors", tensorlease.Message({str(i): x for i, x in enumerate(sent)}))
    read_only = catalog.get("arrays").value, catalog.get("tensors").value.values()
    for delivered in through(queue, sent), *read_only:
        for got, expected in zip(delivered, sent, strict=True):
            assert_enters_jax(got, expected)
    assert domain.empty((2, 0), dtype).jax().shape == (2, 0)


@in_worker
def test_the_arrays_of_a_huge_message_are_aligned_for_jax(domain, queue):
    sent = [numbers("uint8", 1) for _ in range(4096)] + [numbers("uint8", 33) for _ in range(9)]
    assert all(got.ctypes.data % 64 == 0 for got in through(queue, sent))


@pytest.mark.parametrize("policy", [None, "_in_place", "_by_snapshot"])
@in_worker
def test_a_delivered_torch_tensor_enters_jax(domain, queue, policy):
    images = torch.arange(120.0).reshape(2, 3, 4, 5)
    sent = [torch.ones(3), images.to(memory_format=torch.channels_last), torch.ones(LARGE)]
    sent += [torch.ones(5, dtype=torch.bfloat16), torch.ones(3, dtype=torch.bool)]
    for got in through(getattr(queue, policy)() if policy else queue, sent):
        name = str(got.dtype).removeprefix("torch.")
        assert_enters_jax(got, got.float().numpy().astype(name))


@in_worker
def test_jax_itself_views_a_large_numpy_array_of_the_drop_ins(domain, queue):
    for channel in queue._in_place(), queue._by_snapshot():
        got = through(channel, numbers("float32", 16 << 10))
        assert jax.device_put(got).unsafe_buffer_pointer() == got.ctypes.data


@in_worker
def test_published_weights_enter_jax(domain, queue):
    state = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)).state_dict()
    tensorlease.torch.publish_state_dict(domain.catalog(), "model", state)
    for name, tensor in domain.catalog().get("model").value.items():
        assert_enters_jax(tensor, state[name].numpy())


@in_worker
def test_jax_computes_right_on_a_transposed_array(domain, queue):
    sent = numbers("float32", 4, 4).T
    array = tensorlease.from_dlpack(through(queue, sent)).jax()
    function = jax.jit(lambda x: (x @ x + jnp.arange(4)).reshape(-1))
    assert function(array).tolist() == function(sent.copy()).tolist()


@in_worker
def test_a_tensor_stays_on_the_first_cpu_and_is_no_tracer(domain, queue):
    tensor, made = domain.zeros(3, "float32"), []
    with jax.default_device(jax.devices()[1]):
        jax.jit(lambda: made.append(tensor.jax()))()
        assert through(queue, made[0]).devices() == {jax.devices()[1]}
    assert made[0].unsafe_buffer_pointer() == tensor.data_ptr() and not made[0].committed
    assert made[0].devices() == {jax.devices()[0]}


@in_worker
def test_what_jax_cannot_view_is_refused(domain, queue):
    matrix = domain.copy(numbers("float32", 16, 16))
    for view, cause in [
        (matrix[:, :8], r"strides \(16, 1\)"),
        (matrix[::-1], r"strides \(-16, 1\)"),
        (np.broadcast_to(matrix[0], (2, 16)), r"strides \(0, 1\)"),
        (matrix[0, 1:], "starts 4 bytes after a multiple of 64"),
    ]:
        with pytest.raises(tensorlease.InvalidArgumentError, match=cause):
            tensorlease.from_dlpack(view).jax()
        assert_enters_jax(domain.copy(view), view)
    with pytest.raises(BufferError, match="float4_e2m1fn"):
        domain.zeros(4, "float4_e2m1fn").jax()
    copying = mock.patch.object(jax, "device_put", lambda view: jnp.array(view, copy=True))
    with copying, pytest.raises(BufferError, match="copied"):
        tensorlease.from_dlpack(matrix).jax()


@in_worker
def test_an_array_on_another_kind_of_device_is_left_to_its_pickle(domain, queue):
    array = jnp.ones(LARGE)
    with mock.patch.object(type(array), "devices", lambda _: [SimpleNamespace(platform="gpu")]):
        queue.put(array)
    got = queue.get_nowait()
    assert describe(got) == describe(array) and not tensorlease.is_shared(got)


@in_worker
def test_a_programs_own_reducer_is_used(domain, queue):
    array = jnp.ones(3)
    with mock.patch.dict(copyreg.dispatch_table, {type(array): lambda _: (str, ("reduced",))}):
        for channel in queue, queue._in_place(), queue._by_snapshot():
            assert through(channel, array) == "reduced"
    with mock.patch.dict(copyreg.dispatch_table, {np.ndarray: lambda _: (str, ("reduced",))}):
        assert describe(through(queue._in_place(), array)) == describe(array)


@in_worker
def test_the_drop_ins_give_what_pickle_gives(domain, queue):
    sent = [array for group in samples() for array in group]
    expected = list(map(describe, by_pickle(sent)))
    near, far = mp.Pipe()
    near.send(sent[:3])
    assert list(map(describe, far.recv())) == expected[:3]
    for channel in mp.Queue(), queue._by_snapshot():
        assert list(map(describe, through(channel, sent))) == expected
    dataset = tensorlease.torch.CachedDataset([{"all": sent, "first": sent[0]}])
    for _ in range(2):
        assert list(map(describe, dataset[0]["all"])) == expected
    # The receiver of a standard queue may not have this package.
    assert b"tensorlease" not in bytes(ForkingPickler.dumps(sent))
    # As with stock, the array is a value even if it lies in a domain.
    tensor = domain.zeros(LARGE, "float32")
    got = through(queue._in_place(), tensor.jax())
    tensor.numpy().fill(1)
    assert not np.asarray(got).any()


def test_forked_workers_feed_a_program_that_ends_with_its_arrays_alive():
    output = run_script(
        """
        import jax, numpy, torch, tensorlease.torch

        def collate(rows):
            return {"x": jax.device_put(numpy.stack(rows)), "weak": jax.numpy.asarray(1.0)}

        rows = [numpy.full(50_000, index, "float32") for index in range(4)]
        options = dict(batch_size=2, num_workers=1, collate_fn=collate, timeout=60)
        options["multiprocessing_context"] = "fork"
        # Both loaders fork before this process starts JAX's threads.
        classes = torch.utils.data.DataLoader, tensorlease.torch.DataLoader
        for iterator in [iter(loader(rows, **options)) for loader in classes]:
            kept = list(iterator)
            print([(type(b["x"]), b["x"][:, -1].tolist(), b["weak"].aval) for b in kept])
        kept += [tensorlease.Domain().zeros((4, 4), "float32").jax()]
        kept += [tensorlease.from_dlpack(tensorlease.Domain().zeros((4, 4), numpy.int8).T).jax()]
        """,
        JAX_PLATFORMS="cpu",
    )
    stock, ours = output.splitlines()
    assert ours == stock and "[2.0, 3.0]" in ours
