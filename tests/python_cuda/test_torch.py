# SPDX-License-Identifier: Apache-2.0
"""Tests what arrives when torch's CUDA tensors are sent. Run this file through `with-gpu`."""

import pytest
from on_torch import (
    IN_PLACE,
    OURS,
    SIZE,
    Cue,
    alone,
    fill,
    filled,
    get,
    needs_arithmetic,
    routes,
    together,
    torch,
    upload,
    values,
)
from support import WAIT_LIMIT, run_script

import tensorlease

pytestmark = pytest.mark.filterwarnings("default")


@routes("native", *IN_PLACE)
def test_types_shapes_and_values_arrive(new_queue):
    queue, table = new_queue(), torch.arange(24.0).view(4, 6)

    def produce():
        tensor = upload(table)
        others = [upload(table.to(dtype)) for dtype in (torch.bfloat16, torch.bool, torch.cfloat)]
        empty = torch.empty(0, 3, device="cuda")
        queue.put([tensor.t(), tensor[1:3], torch.nn.Parameter(tensor), empty, *others])

    def consume():
        transposed, rows, parameter, empty, *others = received = get(queue)
        assert all(tensor.is_cuda for tensor in received)
        assert transposed.stride() == (1, 6) and transposed.t().cpu().equal(table)
        assert rows.cpu().equal(table[1:3])
        assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
        assert parameter.detach().cpu().equal(table) and empty.shape == (0, 3)
        for tensor, dtype in zip(others, (torch.bfloat16, torch.bool, torch.cfloat), strict=True):
            assert tensor.dtype == dtype and tensor.cpu().equal(table.to(dtype))

    together(produce, consume)


@routes(*IN_PLACE)
def test_two_dtypes_in_one_block_are_shared_in_place(new_queue):
    queue, written = new_queue(), Cue()

    def produce():
        halves, longs = filled(1, dtype=torch.float16), filled(2, dtype=torch.int64)
        assert len(torch.cuda.memory_snapshot()) == 1
        queue.put(halves)
        queue.put(longs)
        written.wait()
        assert (values(halves), values(longs)) == ({3}, {4})

    def consume():
        halves, longs = get(queue), get(queue)
        assert (halves.dtype, longs.dtype) == (torch.float16, torch.int64)
        assert (values(halves), values(longs)) == ({1}, {2})
        fill(halves, 3)
        fill(longs, 4)
        torch.cuda.synchronize()
        written.give()

    together(produce, consume)


@routes("drop_in", "drop_in-expandable", "stock")
def test_views_of_one_storage_stay_views_whatever_their_dtypes(new_queue):
    queue = new_queue()

    def produce():
        whole = filled(0)
        queue.put((whole, whole[2:4], whole.view(torch.uint8)))

    def consume():
        whole, part, as_bytes = get(queue)
        assert part.storage_offset() == 2 and as_bytes.data_ptr() == whole.data_ptr()
        assert part.untyped_storage()._cdata == whole.untyped_storage()._cdata
        fill(part, 0x01010101)
        assert whole[:5].tolist() == [0, 0, 0x01010101, 0x01010101, 0]
        assert as_bytes[7:17].tolist() == [0, *[1] * 8, 0]

    together(produce, consume)


@routes("drop_in", "drop_in-expandable", "stock")
def test_a_tensor_that_spans_many_pages_of_a_segment_arrives_whole(new_queue):
    queue, count = new_queue(), 12 << 20

    def produce():
        before = filled(0, 3 << 20)
        queue.put((before, upload(torch.arange(count, dtype=torch.int32))))

    def consume():
        assert get(queue)[1].cpu().equal(torch.arange(count, dtype=torch.int32))

    together(produce, consume)


@routes("native")
def test_a_native_queue_copies_a_private_tensor_but_not_a_pool_tensor(new_queue):
    queue, written = new_queue(), Cue()

    def produce():
        private, pooled = filled(1), fill(queue.domain.empty(SIZE, torch.int32, device="cuda"), 1)
        queue.put((private, pooled))
        written.wait()
        assert (values(private), values(pooled)) == ({1}, {2})

    def consume():
        for tensor in get(queue):
            assert tensorlease.is_shared(tensor) and values(tensor) == {1}
            fill(tensor, 2)
        torch.cuda.synchronize()
        written.give()

    together(produce, consume)


@routes(*OURS)
def test_a_tensor_is_forwarded_and_sent_back_without_a_copy(new_queue):
    first, second, back = new_queue(), new_queue(), new_queue()

    def produce():
        is_native = isinstance(first, tensorlease.Queue)
        tensor = first.domain.copy(filled(1)) if is_native else filled(1)
        first.put(tensor)
        returned = get(back)
        assert returned.data_ptr() == tensor.data_ptr() and values(tensor) == {3}
        assert is_native or returned.untyped_storage()._cdata == tensor.untyped_storage()._cdata

    def add_one(source, target, expected):
        tensor = get(source)
        assert values(tensor) == {expected}
        target.put(fill(tensor, expected + 1))

    together(produce, lambda: add_one(first, second, 1), lambda: add_one(second, back, 2))


@routes("stock")
def test_the_control_is_stock_torch_which_cannot_forward(new_queue):
    queue = new_queue()

    def forward():
        with pytest.raises(RuntimeError, match="received from another process"):
            queue.put(get(queue))

    together(lambda: queue.put(filled(1)), forward)


def test_spawn_and_a_pool_take_and_return_tensors(tmp_path):
    (tmp_path / "tasks.py").write_text(
        "import torch\n"
        "def overwrite(value, tensor):\n"
        "    assert tensor.is_cuda\n"
        "    return tensor.copy_(torch.full((4,), value + 1))\n"
        "def overwrite_and_wait(value, tensor):\n"
        "    overwrite(value, tensor)\n"
        "    torch.cuda.synchronize()\n"
    )
    script = f"""
        import sys, torch, tensorlease.multiprocessing as mp
        sys.path.insert(0, sys.argv[1])
        import tasks

        first, second = torch.full((4,), 9).cuda(), torch.full((4,), 9).cuda()
        with mp.get_context("spawn").Pool(1) as pool:
            task = pool.apply_async(tasks.overwrite, (4, second))
            mp.spawn(tasks.overwrite_and_wait, (first,))
            returned = task.get({WAIT_LIMIT})
            print(first.tolist(), second.tolist(), returned.data_ptr() == second.data_ptr())
    """
    output = run_script(script, str(tmp_path), PYTHONWARNINGS="ignore")
    assert output == "[1, 1, 1, 1] [5, 5, 5, 5] True\n"


@needs_arithmetic
@routes("native", "drop_in")
def test_kernels_compute_on_strided_views_of_a_received_tensor(new_queue):
    there, back, table = new_queue(), new_queue(), torch.arange(24.0).view(4, 6)

    def produce():
        there.put((upload(table) * 2).t()[1::2])
        assert get(back).cpu().equal((table * 2).t()[1::2] + 1)

    def consume():
        view = get(there)
        assert view.sum().item() == (table * 2).t()[1::2].sum().item()
        back.put(view.add_(1))

    together(produce, consume)


@routes("native")
def test_a_copy_moves_a_tensor_between_the_host_and_the_pool(new_queue):
    domain, numbers = new_queue().domain, torch.arange(SIZE)

    def copy_both_ways():
        on_gpu = domain.copy(numbers, device="cuda")
        on_host = domain.copy(on_gpu, device="cpu")
        assert on_gpu.is_cuda and on_gpu.cpu().equal(numbers)
        assert on_host.is_cpu and tensorlease.is_shared(on_host) and on_host.equal(numbers)

    alone(copy_both_ways)


@routes("drop_in")
def test_a_storage_that_is_known_arrives_again_with_any_dtype(new_queue):
    queue = new_queue()
    names = "bool uint16 uint64 bfloat16 float8_e4m3fn float8_e5m2 complex32 complex128"
    dtypes = [getattr(torch, name) for name in names.split()]

    def produce():
        queue.put(whole := filled(0))
        for dtype in dtypes:
            queue.put(whole.view(dtype)[3:9:2])

    def consume():
        whole = get(queue)
        for dtype in dtypes:
            view = get(queue)
            assert (view.dtype, view.shape, view.stride()) == (dtype, (3,), (2,))
            assert view.data_ptr() == whole.data_ptr() + 3 * dtype.itemsize
            assert view.untyped_storage()._cdata == whole.untyped_storage()._cdata

    together(produce, consume)
