# SPDX-License-Identifier: Apache-2.0
"""The program of test_warm_workers.py. It prints what its workers see, as JSON.

Its arguments are the start method and a folder. The folder has a stand-in for the library timm,
a module of the program's own with the name of the library tokenizers, and a module for the fork
server's preload list.
"""

import atexit
import gzip
import json
import multiprocessing.forkserver
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import timm
import tokenizers
import torch
from support import WAIT_LIMIT, wait_until

from tensorlease.torch import DataLoader, status

METHOD, FOLDER = sys.argv[1], Path(sys.argv[2])
TOP_LEVEL = {"pid": os.getpid(), "draws": [random.random(), np.random.rand(), torch.rand(1).item()]}

if __name__ == "__mp_main__" and (FOLDER / "meet").exists():
    # Neither worker reads its dataset until both have come this far.
    (FOLDER / "meet" / str(os.getpid())).touch()
    wait_until(lambda: len(os.listdir(FOLDER / "meet")) == 2)


def surroundings():
    lines = Path("/proc/self/status").read_text().splitlines()
    return {
        "environment": dict(os.environ),
        "directory": os.getcwd(),
        "path": sys.path,
        "argv": sys.argv,
        "method": multiprocessing.get_start_method(),
        "process": type(multiprocessing.current_process()).__name__,
        "parent": multiprocessing.parent_process().pid,
        "streams": [os.readlink(f"/proc/self/fd/{fd}") for fd in range(3)],
        "status": [line for line in lines if line.startswith(("SigBlk", "SigIgn", "Umask"))],
        "sigchld": str(signal.getsignal(signal.SIGCHLD)),
        "preloaded": "preloaded" in sys.modules,
        "imported_with": timm.VALUE,
    }


class Probe:
    def __init__(self):
        self.version, self.padding = 0, bytes(1 << 20)
        # Under spawn, these are more descriptors than one message can carry.
        self.pipes = [multiprocessing.Pipe() for _ in range(130 if METHOD == "spawn" else 1)]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.pipes[-1][1].send(index)
        return {
            "surroundings": surroundings(),
            "version": self.version,
            "pid": os.getpid(),
            "server": os.getppid(),
            "top_level": TOP_LEVEL,
            "importers": [tokenizers.PID, timm.PID],
        }


class Careless:
    """It leaves its files and its last words to the exit of the interpreter."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        global WRITER
        # Only a native destructor writes this file.
        WRITER = torch._C.PyTorchFileWriter(str(FOLDER / "native.zip"))
        sys.kept = self
        self.file = gzip.open(FOLDER / "log.gz", "wt")  # noqa: SIM115
        self.file.write("sample ")
        atexit.register(self.file.write, "atexit ")
        return index

    def __del__(self):
        if hasattr(self, "file"):
            self.file.write("del")


def epoch(dataset, workers=2):
    return list(DataLoader(dataset, None, num_workers=workers, multiprocessing_context=METHOD))


def main():
    multiprocessing.set_forkserver_preload(["preloaded"])
    if METHOD == "forkserver":
        multiprocessing.forkserver.ensure_running()
    dataset, report = Probe(), {}
    (FOLDER / "meet").mkdir()
    report["first"] = epoch(dataset)
    (FOLDER / "meet").rename(FOLDER / "met")
    report["descriptors"] = [len(os.listdir("/proc/self/fd"))]
    report["piped"] = sorted(dataset.pipes[-1][0].recv() for _ in range(2))

    dataset.version = 1
    os.chdir(FOLDER)
    sys.path.append("added")
    sys.argv.append("added")
    with (FOLDER / "errors").open("w") as errors:
        os.dup2(errors.fileno(), 2)
    report["second"] = epoch(dataset)
    epoch(Careless(), 1)
    report["descriptors"].append(len(os.listdir("/proc/self/fd")))

    # Under spawn, the next workers need another server.
    os.putenv("VALUE", "changed")
    os.umask(0o77)
    stock = torch.utils.data.DataLoader(
        dataset, None, num_workers=1, multiprocessing_context=METHOD
    )
    stock_batches = iter(stock)
    report["third"] = epoch(dataset)
    # The end of the epoch ends torch's worker, which would outlive a killed program.
    report["stock"], _ = stock_batches
    report["left_to_torch"] = status().left_to_torch
    print(json.dumps(report), flush=True)
    time.sleep(WAIT_LIMIT)


if __name__ == "__main__":
    main()
