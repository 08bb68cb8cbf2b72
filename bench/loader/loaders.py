# SPDX-License-Identifier: Apache-2.0
"""Makes the loaders that are compared. A side changes its process, so it needs one of its own."""

import contextlib
import ctypes
import multiprocessing
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import tensorlease.torch

WORKERS = 2
STRATEGIES = ("file_descriptor", "file_system")

# These are the families of sides.
OURS = "tensorlease"
STOCK = "torch"
TUNED = "torch, pages kept"
PRELOADED = "torch, preloaded by hand"
ALONE = "no workers"
ALONE_TUNED = "no workers, pages kept"
TORCH = (STOCK, TUNED)
NO_WORKERS = (ALONE, ALONE_TUNED)


@dataclass(frozen=True)
class Side:
    family: str
    """The sides of a family are one loader with different settings, and the best stands for all."""
    setting: str
    open: Callable
    """Takes a dataset and `DataLoader`'s options, and returns a context manager for a loader."""

    @property
    def name(self):
        return f"{self.family}, {self.setting}" if self.setting else self.family


def keep_pages():
    """Tells glibc never to give freed memory back, in this process and in those that it starts."""
    settings = {"TRIM_THRESHOLD_": (-1, 2**31 - 1), "MMAP_MAX_": (-4, 0), "ARENA_MAX": (-8, 1)}
    for name, (parameter, value) in settings.items():
        os.environ[f"MALLOC_{name}"] = str(value)
        if not ctypes.CDLL(None).mallopt(parameter, value):
            raise OSError(f"mallopt refused MALLOC_{name}={value}")


def _with_pages_kept(open_loader):
    def open_tuned(dataset, **options):
        keep_pages()
        return open_loader(dataset, **options)

    return open_tuned


def _open(kind, dataset, num_workers=WORKERS, **options):
    return contextlib.nullcontext(kind(dataset, num_workers=num_workers, **options))


def _open_stock(kind, strategy, dataset, **options):
    torch.multiprocessing.set_sharing_strategy(strategy)
    return _open(kind, dataset, **options)


def _open_installed(kind, dataset, **options):
    tensorlease.torch.install()
    return _open(kind, dataset, **options)


def _stock_sides(kind):
    sides = [Side(STOCK, name, partial(_open_stock, kind, name)) for name in STRATEGIES]
    return sides + [Side(TUNED, side.setting, _with_pages_kept(side.open)) for side in sides]


def ours():
    return Side(OURS, "", partial(_open, tensorlease.torch.DataLoader))


def stock():
    """Returns the side that has all of torch's default settings."""
    return _stock_sides(torch.utils.data.DataLoader)[0]


def ours_and_stock():
    return [ours(), *_stock_sides(torch.utils.data.DataLoader)]


def ours_and_untuned():
    return [side for side in ours_and_stock() if side.family != TUNED]


def ours_and_default():
    return [ours(), stock()]


def _open_preloaded(dataset, **options):
    multiprocessing.set_forkserver_preload(["torch"])
    return stock().open(dataset, **options)


def with_preloading():
    return [*ours_and_default(), Side(PRELOADED, "", _open_preloaded)]


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    installed = Side(OURS, "", partial(_open_installed, StatefulDataLoader))
    return [installed, *_stock_sides(StatefulDataLoader)]


def with_no_workers():
    alone = partial(_open, torch.utils.data.DataLoader, num_workers=0)
    tuned = _with_pages_kept(alone)
    return [*ours_and_stock(), Side(ALONE, "", alone), Side(ALONE_TUNED, "", tuned)]


@contextlib.contextmanager
def _open_spdl(get_loader, strategy, dataset, **options):
    keep_pages()
    torch.multiprocessing.set_sharing_strategy(strategy)
    loader = get_loader(dataset, num_workers=WORKERS, in_order=True, **options)
    try:
        with contextlib.closing(iter(loader)) as batches:
            yield batches
    finally:
        loader._shmem.unlink()


def _with_array(sample):
    image, label = sample
    return image.numpy(), label


def _use_one_thread(*_):
    torch.set_num_threads(1)


def _open_grain(grain, setting, dataset, batch_size, **_):
    keep_pages()
    # After a fork torch makes its thread pool anew, and fails if two threads do so at once.
    _use_one_thread()
    batches = grain.MapDataset.source(dataset).map(_with_array).batch(batch_size)
    if setting == "threads":
        batches = batches.to_iter_dataset(grain.ReadOptions(WORKERS, 2 * WORKERS))
    else:
        options = grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=2)
        batches = batches.to_iter_dataset(grain.ReadOptions(0, 0))
        batches = batches.mp_prefetch(options, _use_one_thread)
    return contextlib.closing(iter(batches))


def with_other_libraries():
    import grain
    from spdl.dataloader import get_pytorch_dataloader

    return [
        *ours_and_stock(),
        *(Side("SPDL", s, partial(_open_spdl, get_pytorch_dataloader, s)) for s in STRATEGIES),
        *(Side("Grain", s, partial(_open_grain, grain, s)) for s in ("threads", "processes")),
    ]
