# SPDX-License-Identifier: Apache-2.0
"""A worker's exception reaches the main process with its message, whatever its class is like."""

import loading
import pytest
from loading import Mapped
from torch.utils import data

from tensorlease.torch import DataLoader

pytestmark = loading.more_workers_than_cores


class TwoArgumentsError(Exception):
    def __init__(self, text, code):
        super().__init__(text)


class MessageAttributeError(Exception):
    message = "torch passes this class a keyword that it does not take"


def error_of_second_batch(fail, make=DataLoader):
    batches = iter(make(Mapped(lambda index: fail() if index == 1 else index, 3), num_workers=1))
    assert next(batches) == 0
    with pytest.raises(Exception, match=r"(?s)Caught \w+ in DataLoader worker.*: .?bad shard") as e:
        next(batches)
    assert list(batches) == [2]
    batches._shutdown_workers()
    return e.value


def raising(kind, *args):
    def fail():
        raise kind("bad shard", *args)

    return fail


@pytest.mark.parametrize("fail", [raising(KeyError), raising(TwoArgumentsError, 7)])
def test_an_error_that_torch_can_deliver_is_the_same(fail):
    ours, stock = error_of_second_batch(fail), error_of_second_batch(fail, data.DataLoader)
    assert (type(ours), str(ours)) == (type(stock), str(stock))


@pytest.mark.usefixtures("forking")
def test_a_local_class_that_a_forked_worker_inherits_is_kept():
    class LocalError(Exception):
        pass

    assert type(error_of_second_batch(raising(LocalError))) is LocalError


@pytest.mark.parametrize(("base", "wanted"), [(OSError, OSError), (Exception, RuntimeError)])
@pytest.mark.parametrize("can_be_pickled", [False, True])
def test_a_class_that_only_the_worker_has_keeps_its_name_and_its_base(base, wanted, can_be_pickled):
    def fail():
        kind = type("ShardError", (base,), {"__module__": __name__})
        if can_be_pickled:
            globals()["ShardError"] = kind
        raise kind("bad shard")

    error = error_of_second_batch(fail)
    assert isinstance(error, wanted) and type(error).__name__ == "ShardError"


def test_a_class_that_cannot_be_constructed_gives_a_runtime_error():
    assert type(error_of_second_batch(raising(MessageAttributeError))) is RuntimeError
