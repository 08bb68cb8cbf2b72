# SPDX-License-Identifier: Apache-2.0
"""The drop-ins give way to stock if they are disabled, or if torch's private names do not fit."""

import json

import pytest
from programs import run_program
from support import run_script

import tensorlease.multiprocessing
import tensorlease.torch

LOADER, MULTIPROCESSING = "tensorlease.torch.DataLoader", "tensorlease.multiprocessing"

# This part records all that a patch could change, without asking the package what it patches.
BEFORE = """
    import gc, inspect, json, multiprocessing, os, sys, textwrap, warnings
    import multiprocessing.pool, multiprocessing.queues
    import torch
    from multiprocessing.reduction import ForkingPickler
    from torch.utils.data import _utils, dataloader

    Iterator = dataloader._MultiProcessingDataLoaderIter

    def state():
        owners = torch.Tensor, torch.UntypedStorage, dataloader.DataLoader, ForkingPickler
        tables = *map(vars, owners), ForkingPickler._extra_reducers
        tables += (_utils.collate.default_collate_fn_map,)
        is_ours = lambda key: getattr(key, "__module__", "").startswith("tensorlease")
        is_cache = lambda key: key == "__slotnames__"
        return [{k: v for k, v in t.items() if not is_ours(k) and not is_cache(k)} for t in tables]

    def edit(owner, old, new):
        "Replaces text in the source of each method of a class, as a new version of torch might."
        for name, method in list(vars(owner).items()):
            if inspect.isfunction(method) and old in (source := inspect.getsource(method)):
                source = textwrap.dedent(source).replace(old, new)
                source = source.replace("super()", f"super({owner.__name__}, self)")
                made = {}
                exec(source, vars(sys.modules[owner.__module__]), made)
                delattr(owner, name)
                setattr(owner, *made.popitem())
"""

# This part uses the names and arguments that only we have, and reports whose objects it got.
USE = """
    def use(before):
        import tensorlease.multiprocessing as mp
        from tensorlease.torch import DataLoader, install, set_max_idle_pools, status, uninstall
        import tensorlease

        set_max_idle_pools(set_max_idle_pools(8))
        install()
        loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True, restart_workers=1)
        iterators = iter(loader), iter(torch.utils.data.DataLoader(range(2), 2, num_workers=1))
        batches = [*iterators[0], *loader, *iterators[1]]
        assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]] * 2 + [[0, 1]]

        class Counting(mp.Queue):
            pass

        queues = [mp.Queue[int](1, ctx=mp.get_context()), mp.JoinableQueue(), mp.SimpleQueue()]
        assert isinstance(queues[1], mp.Queue) and not isinstance(queues[2], mp.Queue)
        assert type(Counting()) is Counting and not isinstance(queues[0], Counting)
        received = []
        for queue in *queues, Counting(2):
            queue.put(torch.ones(2))
            received.append(queue.get())
        with mp.Pool(1, context=mp.get_context("fork")) as pool:
            assert isinstance(pool, mp.Pool) and pool.map_async(abs, [-1]).get(60) == [1]
        made = *queues, pool, mp.Pipe()[0], mp.get_context(), mp.get_context().Queue()
        report = {
            "loader": [type(each) is not Iterator for each in iterators],
            "multiprocessing": [
                *map(tensorlease.is_shared, received),
                *(type(each).__module__.startswith("tensorlease") for each in made),
            ],
            "is_patched": state() != before,
            "status": vars(status()),
            "names": mp.__all__ + tensorlease.torch.__all__,
        }
        uninstall()
        return report
"""


def check(report, stock):
    """Checks that just the drop-ins in `stock` have given way, and that `status` agrees."""
    status = report["status"]
    assert set(report["loader"]) == {status["loader"]} == {LOADER not in stock}
    assert status["installed"] == status["loader"]
    assert set(report["multiprocessing"]) == {status["multiprocessing"]}
    assert status["multiprocessing"] == (MULTIPROCESSING not in stock)
    assert report["is_patched"] == bool(status["patches"]) == (len(stock) < 2)
    assert {LOADER, MULTIPROCESSING} & set(status["left_to_torch"]) == set(stock)
    assert report["names"] == tensorlease.multiprocessing.__all__ + tensorlease.torch.__all__


@pytest.mark.parametrize("value", ["0", "1"])
def test_the_variable_turns_every_drop_in_into_stock(tmp_path, value):
    main = "if __name__ == '__main__': print(json.dumps(use(state())))"
    output, errors = run_program(tmp_path, BEFORE, USE, main, TENSORLEASE_DISABLE=value)
    assert errors == ""
    check(report := json.loads(output), [LOADER, MULTIPROCESSING] if value == "1" else [])
    assert ("TENSORLEASE_DISABLE" in str(report["status"])) == (value == "1")


def test_a_bad_value_of_the_variable_is_refused():
    script = """
        import sys, pytest
        sys.modules["torch"] = None
        with pytest.raises(ValueError, match="TENSORLEASE_DISABLE is 'no', but must be 0 or 1"):
            import tensorlease.multiprocessing
    """
    run_script(script, TENSORLEASE_DISABLE="no")


def test_the_rest_of_the_package_works_while_the_drop_ins_are_disabled(tmp_path):
    program = """
        import torch, tensorlease
        from tensorlease.torch import DataLoader, load_state_dict, publish_state_dict

        def collate(items):
            return tensorlease.Domain().empty(len(items), torch.int64).copy_(torch.tensor(items))

        if __name__ == "__main__":
            domain = tensorlease.Domain()
            source, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
            publish_state_dict(domain.catalog(), "model", source)
            load_state_dict(domain.catalog(), "model", target)
            assert torch.equal(source.weight, target.weight)
            assert tensorlease.is_shared(target.weight.data)

            items = tensorlease.SharedList(range(4))
            loader = DataLoader(items, 2, num_workers=2, collate_fn=collate)
            assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    """
    assert run_program(tmp_path, program, TENSORLEASE_DISABLE="1") == ("", "")


# Each change leaves torch working. It comes with the name to report and the drop-ins that need it.
CHANGES = {
    "del torch._C._storage_Use_Count": ("_storage_Use_Count is missing", LOADER, MULTIPROCESSING),
    "torch._C._storage_Use_Count = lambda storage, weak: 2": (
        "_storage_Use_Count behaves differently",
        LOADER,
        MULTIPROCESSING,
    ),
    "del torch._utils._set_obj_state": ("_set_obj_state is missing", LOADER, MULTIPROCESSING),
    "del dataloader._MultiProcessingDataLoaderIter; Iterator.__name__ = 'Iterator'\n"
    "dataloader.Iterator = Iterator\n"
    "edit(dataloader.DataLoader, '_MultiProcessingDataLoaderIter', 'Iterator')": (
        "_MultiProcessingDataLoaderIter is missing",
        LOADER,
    ),
    "edit(dataloader.DataLoader, '_get_iterator', '_make_iterator')": (
        "_get_iterator is missing",
        LOADER,
    ),
    "edit(Iterator, '_rcvd_idx', '_received')": ("_rcvd_idx is missing", LOADER),
    "edit(Iterator, '_try_get_data', '_poll')": ("_try_get_data is missing", LOADER),
    "edit(Iterator, 'first_iter=False', 'first_iter=False, epoch=0')": (
        "_reset has other parameters",
        LOADER,
    ),
    "stock = _utils.pin_memory.pin_memory\n"
    "_utils.pin_memory.pin_memory = lambda data, device, stream: stock(data)": (
        "pin_memory has other parameters",
        LOADER,
    ),
    # Neither a name that only the weights need nor a profiler's wrapper stops a drop-in.
    "del torch.nn.Module._load_from_state_dict": (None,),
    "stock = Iterator._reset\nIterator._reset = lambda *args, **kwargs: stock(*args, **kwargs)": (
        None,
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Makes each change in a child of its own, which is forked before the package is imported."""
    main = """
        multiprocessing.set_start_method("fork")  # The workers must have the changes too.
        gc.freeze()  # Each child would otherwise collect all of torch as it exits.
        for change in json.loads(sys.argv[1]):
            if os.fork() == 0:
                exec(change)
                before = state()
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", RuntimeWarning)
                    import tensorlease.multiprocessing, tensorlease.torch
                    at_import = len(caught)
                    report = use(before)
                texts = [str(each.message) for each in caught if each.category is RuntimeWarning]
                print(json.dumps([report, at_import, texts]), flush=True)
                sys.exit()
            assert os.wait()[1] == 0, change
    """
    folder, changes = tmp_path_factory.mktemp("changes"), json.dumps(list(CHANGES))
    output, _ = run_program(folder, BEFORE, USE, main, arguments=[changes])
    return dict(zip(CHANGES, map(json.loads, output.splitlines()), strict=True))


@pytest.mark.parametrize("change", CHANGES, ids=range(len(CHANGES)))
def test_a_torch_that_does_not_fit_gives_one_warning_and_stock(outcomes, change):
    (reason, *stock), (report, at_import, warnings) = CHANGES[change], outcomes[change]
    check(report, stock)
    assert at_import == len(warnings) == bool(stock)
    for drop_in in stock:
        assert drop_in in warnings[0] and reason in warnings[0]
        assert reason in report["status"]["left_to_torch"][drop_in]


def test_spawned_workers_do_not_repeat_the_warning(tmp_path):
    program = """
        import torch
        del torch._C._storage_Use_Count
        from tensorlease.torch import DataLoader

        if __name__ == "__main__":
            loader = DataLoader(range(2), 2, num_workers=1, multiprocessing_context="spawn")
            print(next(iter(loader)).tolist())
    """
    output, errors = run_program(tmp_path, program)
    assert output == "[0, 1]\n"
    assert errors.count("RuntimeWarning: falling back on stock") == 1
    assert errors.startswith(f"{tmp_path / 'program.py'}:4:")
