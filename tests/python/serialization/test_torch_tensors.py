# SPDX-License-Identifier: Apache-2.0
"""Sends every kind of torch tensor through every transport."""

import pickle
import warnings

import pytest
import torch
from support import WAIT_LIMIT, finish, run, run_script, start, through

import tensorlease.multiprocessing as mp
from tensorlease._torch import patches, storages

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(beta state|prototype stage|experimental|deprecated|implicitly disabled)"
)


class Tagged(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


@pytest.fixture(params=["native", "queue", "pipe"])
def send(request):
    """Gives a function that returns an object after its round trip through another process."""
    if request.param == "pipe":
        here, there = mp.Pipe()
        put, get = here.send, lambda: here.poll(WAIT_LIMIT) and here.recv()
        echo = lambda: there.send(there.recv())  # noqa: E731
    else:
        queue = mp.Queue() if request.param == "queue" else request.getfixturevalue("queue")
        put, get = queue.put, lambda: queue.get(timeout=WAIT_LIMIT)
        echo = lambda: queue.put(get())  # noqa: E731

    def send(obj):
        put(obj)
        if storages.can_swap:
            run(echo)
            return get()
        # This torch has to share a storage with views itself, which needs the sender alive.
        echoed, received = mp.Semaphore(0), mp.Semaphore(0)
        child = start(lambda: (echo(), echoed.release(), received.acquire(timeout=WAIT_LIMIT)))
        assert echoed.acquire(timeout=WAIT_LIMIT)
        got = get()
        received.release()
        finish(child)
        return got

    return send


def test_shapes_and_dtypes(send):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    channels_last = base.contiguous(memory_format=torch.channels_last)
    sent = [base[0, 0].t(), base[1, 1, 1].expand(3, 5), channels_last, base[1, 2, 3, 4]]
    sent += [torch.empty(0, 4), base[:, :0], torch._efficientzerotensor(3)]
    for got, tensor in zip(send(sent), sent, strict=True):
        assert torch.equal(got, tensor)

    names = "bfloat16 float16 bool complex32 complex128 uint16 uint64 float8_e5m2 float8_e4m3fn"
    names += " float8_e8m0fnu float4_e2m1fn_x2 bits8 bits16 uint4"
    raw = (torch.arange(32) % 2).to(torch.uint8)
    sent = [
        raw.clone().view(getattr(torch, name)) for name in names.split() if hasattr(torch, name)
    ]
    for got, tensor in zip(send(sent), sent, strict=True):
        assert got.dtype == tensor.dtype and torch.equal(got.view(torch.uint8), raw)


def test_conjugate_and_negated_views_keep_their_sign(send):
    z = torch.tensor([1 + 2j])
    conjugate, imaginary = send([z.conj(), z.conj().imag])
    assert (conjugate.item(), imaginary.item()) == (1 - 2j, -2)
    leaf = send(z.conj().requires_grad_())
    assert leaf.item() == 1 - 2j and leaf.requires_grad and leaf.is_leaf


def test_quantized(send):
    values = torch.rand(2, 3)
    scales, zero_points = torch.tensor([0.1, 0.02]), torch.tensor([0, 3])
    sent = [
        torch.quantize_per_tensor(values, 0.1, 3, torch.qint8),
        torch.quantize_per_channel(values, scales, zero_points, 0, torch.quint8),
    ]
    for got, tensor in zip(send(sent), sent, strict=True):
        assert got.qscheme() == tensor.qscheme()
        assert torch.equal(got.dequantize(), tensor.dequantize())


def test_sparse(send):
    dense = torch.eye(4)
    repeated = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,))
    sent = [dense.to_sparse(), repeated, dense.to_sparse_csr(), dense.to_sparse_csc()]
    sent += [dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))]
    sent += [dense.to_sparse().requires_grad_(), dense.to_sparse_csr().requires_grad_()]
    received = send(sent)
    for got, tensor in zip(received, sent, strict=True):
        assert (got.layout, got.requires_grad) == (tensor.layout, tensor.requires_grad)
        assert got.is_leaf and torch.equal(got.to_dense(), tensor.to_dense())
    assert received[0].is_coalesced() and not received[1].is_coalesced()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested(send, layout):
    parts = [torch.rand(2, 3), torch.rand(4, 3)]
    got = send(torch.nested.nested_tensor(parts, layout=layout))
    assert got.is_nested and got.layout == layout
    assert all(map(torch.equal, got.unbind(), parts))


def test_meta_and_inference(send):
    with torch.inference_mode():
        inferred = torch.ones(2)
    meta, got = send([torch.empty(4, 6, device="meta")[1:].t(), inferred])
    assert meta.is_meta and (meta.shape, meta.stride(), meta.storage_offset()) == (
        (6, 3),
        (1, 6),
        6,
    )
    assert not got.is_inference() and got.tolist() == [1, 1]


def test_leaves_and_parameters(send):
    leaf = torch.ones(2, requires_grad=True)
    leaf.sum().backward()
    counter = torch.nn.Parameter(torch.tensor([3]), requires_grad=False)
    got_leaf, parameter, got_counter = send([leaf, torch.nn.Parameter(torch.ones(2)), counter])
    assert got_leaf.requires_grad and got_leaf.is_leaf and got_leaf.grad is None
    assert type(parameter) is type(got_counter) is torch.nn.Parameter
    assert parameter.requires_grad and not got_counter.requires_grad and got_counter.item() == 3


def test_subclasses_keep_their_type_and_attributes(send):
    tagged, weight = torch.ones(2).as_subclass(Tagged), Weight(torch.ones(2))
    tagged.tag, tagged.itself, weight.tag = "a", tagged, "b"
    got_tagged, got_weight = send([tagged, weight])
    del tagged.itself
    assert (type(got_tagged), got_tagged.tag, got_tagged.tolist()) == (Tagged, "a", [1, 1])
    assert got_tagged.itself is got_tagged and got_tagged.is_shared()
    assert (type(got_weight), got_weight.tag, got_weight.requires_grad) == (Weight, "b", True)


def test_a_model_trains_after_crossing(send):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    got, batch = send(model), torch.rand(4, 3)
    assert torch.equal(got(batch), model(batch))
    got(batch).sum().backward()
    torch.optim.SGD(got.parameters(), lr=0.1).step()


def test_bare_storages(send):
    storage = torch.arange(4, dtype=torch.uint8).untyped_storage()
    got, empty = send([storage, torch.UntypedStorage()])
    assert got.tolist() == [0, 1, 2, 3] and got.is_shared() and empty.nbytes() == 0
    with pytest.raises(RuntimeError, match="meta storage"):
        send(torch.UntypedStorage(3, device="meta"))


def test_what_cannot_cross_is_refused_at_the_call(send):
    with pytest.raises(RuntimeError, match="non-leaf"):
        send([torch.ones(2), torch.ones(2, requires_grad=True) * 2])
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        send([torch.ones(2), lambda: None])
    if torch.backends.mkldnn.is_available():
        with pytest.raises(RuntimeError, match="mkldnn"):
            send(torch.ones(2).to_mkldnn())
    assert send("next") == "next"


def test_hooks_are_dropped_with_a_warning(queue):
    leaf = torch.ones(2, requires_grad=True)
    leaf.register_hook(print)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert not through(queue, leaf)._backward_hooks
    assert "hook" in str(seen[0].message)


@pytest.mark.parametrize("resize", ["resize_", "resize_as_"])
def test_a_refused_resize_leaves_the_tensor_as_it_was(send, resize):
    tensor = send(torch.ones(4))
    with pytest.raises(RuntimeError, match="not resizable"):
        getattr(tensor, resize)(100_000 if resize == "resize_" else torch.empty(100_000))
    assert tensor.tolist() == [1] * 4
    assert tensor.resize_(2, 1).tolist() == [[1], [1]]
    assert torch.ones(2).resize_(50).shape == (50,)


@pytest.mark.parametrize(
    "view",
    [
        lambda tensor: tensor.as_subclass(Tagged),
        lambda tensor: tensor.view(torch.complex64).conj(),
        lambda tensor: tensor.view(torch.float8_e5m2),
        lambda tensor: tensor.view(torch.bits8),
    ],
    ids=["subclass", "conjugate", "float8", "bits8"],
)
def test_a_refused_resize_keeps_the_shape_of_any_view(domain, view):
    tensor = view(domain.zeros(4, torch.float32))
    shape = tensor.shape
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(100_000)
    assert tensor.shape == shape


def test_a_private_tensor_is_resized_under_functionalize():
    resized = torch.func.functionalize(lambda x: x.new_empty(0).resize_(3).fill_(1))(torch.ones(2))
    assert resized.tolist() == [1, 1, 1]


def test_the_patches_import_nothing_so_they_work_while_python_exits():
    script = """
        import sys, torch, tensorlease.torch

        class Late:
            def __del__(self, ones=torch.ones, out=sys.stdout):
                out.write(f"{ones(2).resize_(1).tolist()}\\n")
                out.flush()

        late = Late()
    """
    assert run_script(script) == "[1.0]\n"


class TestWithoutSwappingStorages:
    """Torch 2.10 cannot move a storage that has several views."""

    @pytest.fixture(autouse=True)
    def old_torch(self, monkeypatch):
        monkeypatch.setattr(storages, "can_swap", False)
        monkeypatch.setattr(torch.UntypedStorage, "_swap_data_ptr_", None, raising=False)
        monkeypatch.setattr(torch.Tensor, "share_memory_", torch.Tensor.share_memory_)
        monkeypatch.setattr(
            patches, "TENSOR_SHARE_MEMORY", patches.Patch("torch:Tensor", "share_memory_")
        )
        storages.move_into_default_domain()

    @staticmethod
    def add_one_in_a_child(tensor):
        queue = mp.Queue()
        queue.put(tensor)
        run(lambda: queue.get(timeout=WAIT_LIMIT).detach().add_(1))

    @pytest.mark.parametrize("wrap", [lambda x: x, torch.nn.Parameter])
    def test_a_lone_tensor_moves_to_the_domain(self, wrap):
        tensor = wrap(torch.zeros(3))
        self.add_one_in_a_child(tensor)
        assert tensor.tolist() == [1] * 3 and storages.is_in_domain(tensor.untyped_storage())

    def test_a_tensor_with_views_is_shared_by_torch(self):
        tensor = torch.zeros(3)
        view = tensor[1:]
        self.add_one_in_a_child(view)
        assert tensor.tolist() == [0, 1, 1] and tensor.is_shared()
        assert not storages.is_in_domain(tensor.untyped_storage())

    def test_a_storage_object_that_the_program_holds_follows_its_tensor(self):
        tensor = torch.zeros(2, dtype=torch.uint8)
        storage = tensor.untyped_storage()
        self.add_one_in_a_child(tensor)
        assert tensor.tolist() == storage.tolist() == [1, 1]

    def test_a_model_is_shared(self):
        model = torch.nn.Linear(2, 2).share_memory()
        assert storages.is_in_domain(model.weight.untyped_storage())


@pytest.mark.parametrize("dtype", [torch.uint4, torch.int4, torch.bits8], ids=str)
def test_a_copy_refuses_a_dtype_that_it_would_change(domain, dtype):
    tensor = torch.zeros(4, dtype=torch.uint8).view(dtype)
    with pytest.raises(BufferError, match=f"cannot describe {dtype}"):
        domain.copy(tensor)


@pytest.mark.parametrize("has_domain", [True, False])
def test_a_standard_queue_outlives_its_sender_under_the_file_system_strategy(has_domain):
    """Without a domain, torch delivers the tensor through the manager that the parent started."""
    script = """
        import multiprocessing, sys, torch, tensorlease, tensorlease.multiprocessing as mp
        mp.set_sharing_strategy("file_system")
        first = torch.ones(1)
        if sys.argv[1] == "True":
            first.share_memory_()
        else:
            first.untyped_storage()._share_filename_cpu_()
        context = multiprocessing.get_context("fork")
        queue = context.Queue()
        child = context.Process(target=lambda: queue.put(torch.arange(3)))
        child.start()
        child.join(60)
        got = queue.get(timeout=60)
        print(got.tolist(), tensorlease.is_shared(got))
    """
    assert run_script(script, str(has_domain)) == f"[0, 1, 2] {has_domain}\n"
