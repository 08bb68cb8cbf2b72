# SPDX-License-Identifier: Apache-2.0
"""Checks `_torch/patches.py`, which declares our changes to torch and the standard library."""

import ast

import package_source as source
import pytest
import torch
from support import run_script

import tensorlease.torch

# This script compares the state of everything that has a patch before and after each moment.
MOMENTS = """
    import tensorlease, torch
    from tensorlease._torch import compat, patches

    groups = {name: value for name, value in vars(patches).items() if name.isupper()}
    groups = {name: each if type(each) is tuple else (each,) for name, each in groups.items()}
    for name in "CUDA_RELEASES", "CUDA_IPC_COLLECT", "CAPTURE_ENDS":
        groups[name] = [patch for patch in groups[name] if patch.has_target()]
    groups = {name: group for name, group in groups.items() if group}
    owners = [compat.require(patch.owner) for group in groups.values() for patch in group]

    def state():
        tables = (owner if type(owner) is dict else vars(owner) for owner in owners)
        # The package also registers reducers for classes of its own, which is no patch.
        is_ours = lambda key: getattr(key, "__module__", "").startswith("tensorlease")
        return [{k: id(v) for k, v in table.items() if not is_ours(k)} for table in tables]

    def applied():
        return {name for name, group in groups.items() if all(patch.is_applied for patch in group)}

    def check(action, names):
        before, applied_before = state(), applied()
        action()
        assert applied() - applied_before == set(names.split()), applied() - applied_before
        assert state() != before
        for name in names.split():
            for patch in groups[name]:
                patch.revert()
        assert state() == before, names
        checked.update(names.split())

    def import_multiprocessing():
        storages.can_swap = False
        import tensorlease.multiprocessing

    checked, domain = set(), tensorlease.Domain()
    assert not applied()
    check(
        lambda: domain.copy(torch.ones(1)),
        "STORAGE_IS_SHARED STORAGE_SHARE_MEMORY STORAGE_REDUCER TENSOR_RESIZE TENSOR_RESIZE_AS "
        "CAPTURE_BEGIN CAPTURE_ENDS",
    )
    import tensorlease.torch
    from tensorlease._torch import cuda, guard, storages
    from tensorlease.torch._loader import collate, fetch_timing, stateful_worker

    assert not applied()
    check(import_multiprocessing, "PICKLER_OVERRIDE TENSOR_DLPACK TENSOR_SHARE_MEMORY")
    if "CUDA_IPC_COLLECT" in groups:
        check(cuda.share_the_gpu_with_torch, "CUDA_RELEASES CUDA_IPC_COLLECT")
    on_gpu = type("OnGpu", (torch.Tensor,), {"is_cuda": True})
    check(lambda: cuda.prepare_to_lend(torch.ones(1).as_subclass(on_gpu)), "TENSOR_RECORD_STREAM")
    install = tensorlease.torch.install
    check(
        lambda: (install(), install()),
        "LOADER_GET_ITERATOR LOADER_ITER LOADER_INIT LOADER_INIT_SUBCLASS ITERATOR_INIT "
        "STATEFUL_GET_ITERATOR LOADER_STATS",
    )
    check(lambda: stateful_worker._run(lambda *args: None, *range(4)), "STATEFUL_WORKER_STATE")
    check(lambda: fetch_timing.time_this_worker(domain, "absent", 0), "FETCHER_INIT")
    check(lambda: collate.collate_into(domain), "COLLATE_TENSORS")
    check(
        lambda: storages.share_through(domain),
        "STORAGE_NEW_SHARED TENSOR_DLPACK TENSOR_SHARE_MEMORY",
    )
    check(lambda: patches.WORKER_INFO.apply(object()), "WORKER_INFO")
    check(guard.keep_in_workers, "WORKER_SIGNAL_HANDLERS")
    assert checked == set(groups)
"""


def test_each_patch_is_applied_at_its_moment_and_can_be_reverted():
    run_script(MOMENTS)


def foreign_assignments(tree):
    """Yields each statement or call that changes an object of another library."""
    foreign = {name for name, path in source.imports(tree) if source.is_foreign(path)}
    # An alias of `compat` is a foreign object too, and so is another name for a foreign class.
    foreign |= {name for name, path in source.imports(tree) if "_torch.compat" in path}
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) if source.root_of(value) in foreign:
                foreign.add(name)
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(target, _, ast.Store() | ast.Del())
                | ast.Subscript(target, _, ast.Store() | ast.Del())
                | ast.Call(ast.Name("setattr" | "delattr"), [target, *_])
                | ast.Call(ast.Attribute(target, "update" | "setdefault"))
                # A reducer may be registered for a class of our own only.
                | ast.Call(ast.Attribute(_, "register" | "pickle"), [target, _])
            ) if source.root_of(target) in foreign:
                yield ast.unparse(node)


def test_no_other_module_changes_a_foreign_module_or_class():
    trees = source.modules("_torch/patches.py")
    found = {path: list(foreign_assignments(tree)) for path, tree in trees.items()}
    assert {path: changes for path, changes in found.items() if changes} == {}


@pytest.mark.parametrize(
    "text",
    [
        "import torch; torch.Tensor.resize_ = None",
        "import torch; Storage = torch.UntypedStorage; setattr(Storage, 'is_shared', None)",
        "from tensorlease._torch import compat; compat.collate_fn_map[int] = None",
        "import copyreg, torch; copyreg.pickle(torch.Tensor, None)",
    ],
)
def test_a_change_of_a_foreign_object_is_found(text):
    assert list(foreign_assignments(ast.parse(text)))


def test_uninstall_restores_torchs_own_methods_whatever_came_between(monkeypatch):
    loader = torch.utils.data.DataLoader
    stock = loader._get_iterator
    with monkeypatch.context() as hooks:
        hooks.setattr(loader, "_get_iterator", lambda self: stock(self))
        tensorlease.torch.install()
        ours = loader._get_iterator
        tensorlease.torch.uninstall()
        assert loader._get_iterator is stock
        hooks.setattr(loader, "_get_iterator", ours)
        tensorlease.torch.uninstall()
        assert loader._get_iterator is stock
