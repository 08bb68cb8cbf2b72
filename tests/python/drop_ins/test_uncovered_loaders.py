# SPDX-License-Identifier: Apache-2.0
"""A loader that `install` cannot cover gets one warning, and a loader that it covers gets none."""

import warnings

import pytest
from support import run
from torch.utils.data import DataLoader, dataloader

from tensorlease.torch import install, status


class TorchsIterator(DataLoader):
    def _get_iterator(self):
        return dataloader._MultiProcessingDataLoaderIter(self)


class TorchsIteratorAtOnce(DataLoader):
    def __iter__(self):
        return dataloader._MultiProcessingDataLoaderIter(self)


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return iter(self.dataset)


class OwnLoop(DataLoader):
    def __iter__(self):
        yield from self.dataset


class Wrapping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class WrappingLater(DataLoader):
    def _get_iterator(self):
        yield from super()._get_iterator()


class Repeating(DataLoader):
    def __iter__(self):
        return self.start()

    def start(self):
        return super().__iter__()


UNCOVERED = [TorchsIterator, TorchsIteratorAtOnce, OwnIterator, OwnLoop]


@pytest.mark.parametrize("kind", [*UNCOVERED, DataLoader, Wrapping, WrappingLater, Repeating])
def test_only_a_loader_that_is_left_out_is_reported_and_only_once(kind):
    def check():
        install()
        with warnings.catch_warnings(record=True, action="always") as caught:
            if kind in (OwnIterator, OwnLoop):
                assert list(kind(range(2), None)) == [0, 1] and not caught
            for _ in range(2):
                assert list(kind(range(2), None, num_workers=1)) == [0, 1]
        caught = [each for each in caught if each.category is RuntimeWarning]
        assert len(caught) == (kind in UNCOVERED) == (f".{kind.__name__}, since" in str(status()))
        for each in caught:
            assert kind.__name__ in str(each.message) and each.filename == __file__

    run(check)
