# SPDX-License-Identifier: Apache-2.0
"""The report of which drop-ins are in effect in this process, and of what is left to torch."""

import dataclasses

import torch

from tensorlease import _allocation, _fallbacks
from tensorlease._torch import drop_ins, patches
from tensorlease.torch._loader import loader


@dataclasses.dataclass(frozen=True, kw_only=True)
class Status:
    """What is in effect in one process. Printing it gives a report of a few lines.

    - `torch_version` is the version of torch.
    - `loader` says whether `tensorlease.torch.DataLoader` starts our workers.
    - `installed` says whether torch's own `DataLoader` does too, because of `install`.
    - `multiprocessing` says whether `tensorlease.multiprocessing` is imported and in effect.
    - `patches` names what tensorlease has replaced in torch and in the standard library.
    - `left_to_torch` maps each kind of thing that has been left to torch to the reason. The texts
      are for people, and may change.
    """

    torch_version: str
    loader: bool
    installed: bool
    multiprocessing: bool
    patches: tuple[str, ...]
    left_to_torch: dict[str, str]

    def __str__(self) -> str:
        parts = {
            drop_ins.LOADER: self.loader,
            "tensorlease.torch.install()": self.installed,
            drop_ins.MULTIPROCESSING: self.multiprocessing,
        }
        lines = [f"torch {self.torch_version}"]
        lines += [f"{name}: {'' if is_on else 'not '}in effect" for name, is_on in parts.items()]
        lines += [f"patched: {', '.join(self.patches) or 'nothing'}"]
        lines += [f"left to torch: {what}, since {why}" for what, why in self.left_to_torch.items()]
        return "\n".join(lines)


def status() -> Status:
    """Returns what is in effect in this process, and what it has left to torch so far and why.

    A worker has a status of its own, which its dataset or task can ask for.
    """
    _allocation.knows_torch(str(torch.__version__))
    return Status(
        torch_version=str(torch.__version__),
        loader=drop_ins.LOADER in drop_ins.active,
        installed=loader.is_installed(),
        multiprocessing=drop_ins.MULTIPROCESSING in drop_ins.active,
        patches=tuple(str(patch) for patch in patches.declared if patch.is_applied),
        left_to_torch=_fallbacks.reasons.copy(),
    )
