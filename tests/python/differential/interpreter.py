# SPDX-License-Identifier: Apache-2.0
"""Runs programs in this process and its children, with the drop-ins that `DROP_INS` names.

Each line of the standard input is a program, as a JSON string. For each step, and then for the
program's end, a line of JSON goes to the descriptor that the first argument names. It has the
errors that the step raised, and the facts that the step changed.
"""

import contextlib
import faulthandler
import gc
import json
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.pool
import os
import random
import re
import signal
import sys
import traceback
import warnings
from concurrent.futures import Executor

import numpy as np
import torch

from differential import facts, vocabulary

DROP_INS = os.environ["DROP_INS"].split()
if not DROP_INS:
    # Any import of the package fails in the control and in its children.
    sys.modules["tensorlease"] = None
if "multiprocessing" in DROP_INS:
    import tensorlease.multiprocessing as mp
else:
    import torch.multiprocessing as mp
if "DataLoader" in DROP_INS:
    from tensorlease.torch import DataLoader
else:
    from torch.utils.data import DataLoader

OBSERVED = re.compile(r"(x|batches|snapshots|result)\d*")
"""The variables that are described after each step."""

ORPHAN_LIMIT = 300
"""A step that takes this many seconds has lost its caller, and the process group ends itself."""

# A drop-in that warns where stock torch is silent raises instead.
warnings.simplefilter("error", RuntimeWarning)
warnings.filterwarnings("ignore", "This DataLoader will create|The given NumPy array")
warnings.filterwarnings("ignore", ".*(in beta state|prototype stage|is experimental|is deprecated)")
torch.set_num_threads(1)
# A garbage collection need not walk the imports.
gc.freeze()


class Scope:
    """The variables of one of a program's processes."""

    def __init__(self, address, variables):
        self.address, self.children = address, {}
        names = {"mp": mp, "DataLoader": DataLoader, "start": self.start, "join": self.join}
        self.variables = vars(vocabulary) | names | variables
        self.facts = {}
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)

    def start(self, name, method, **variables):
        """Starts a process that has these variables."""
        arguments = self.address, name, variables
        self.children[name] = mp.get_context(method).Process(target=serve, args=arguments)
        self.children[name].start()

    def join(self, name):
        child = self.children.pop(name)
        child.join()
        return child.exitcode

    def execute(self, statement):
        """Runs the statement, and returns its error, if any."""
        try:
            if statement == "exit":
                self.close()
            else:
                exec(statement, self.variables)
        except Exception as error:
            # The log has the traceback even if the step then hangs in another process.
            traceback.print_exc()
            return f"`{statement}` raised {type(error).__name__}. "

    def changed_facts(self):
        """Returns the facts that have changed since the last call, with None for a lost path."""
        observed = {name: v for name, v in self.variables.items() if OBSERVED.fullmatch(name)}
        old, self.facts = self.facts, facts.describe(observed)
        changed = {path: found for path, found in self.facts.items() if old.get(path) != found}
        return changed | dict.fromkeys(old.keys() - self.facts.keys())

    def close(self):
        for value in self.variables.values():
            if isinstance(value, multiprocessing.pool.Pool):
                value.terminate()
            elif isinstance(value, Executor | multiprocessing.managers.BaseManager):
                value.shutdown()
        for child in self.children.values():
            child.join()
        self.variables.clear()
        gc.collect()


def serve(address, name, variables):
    """Runs the statements that the main process sends. JSON keeps the drop-ins off this path."""
    scope = Scope(address, variables)
    variables.clear()
    with multiprocessing.connection.Client(address) as connection:
        connection.send_bytes(name.encode())
        statement = None
        while statement != "exit":
            statement = connection.recv_bytes().decode()
            reply = scope.execute(statement) if statement else scope.changed_facts()
            connection.send_bytes(json.dumps(reply).encode())


class Run:
    """One run of a program, as its main process conducts it."""

    def __init__(self, listener):
        self.listener, self.connections = listener, {}
        self.main = Scope(listener.address, {})
        torch.multiprocessing.set_sharing_strategy("file_descriptor")

    def step(self, line):
        statements = dict(part.split(": ", 1) for part in line.split(" & "))
        local = statements.pop("main", None)
        for name, statement in statements.items():
            self.connections[name].send_bytes(statement.encode())
        errors = [self.main.execute(local)] if local else []
        for name, statement in statements.items():
            if any(errors):
                break  # The other statement may be waiting for the one that failed.
            errors.append(json.loads(self.connections[name].recv_bytes()))
            if statement == "exit":
                self.connections.pop(name).close()
        if any(errors):
            return {"error": "".join(filter(None, errors))}
        for _ in re.findall(r": start\(", line):
            connection = self.listener.accept()
            self.connections[connection.recv_bytes().decode()] = connection
        return {"changes": self.changed_facts()}

    def changed_facts(self):
        for connection in self.connections.values():
            connection.send_bytes(b"")
        changes = {"main": self.main.changed_facts()}
        changes |= {name: json.loads(each.recv_bytes()) for name, each in self.connections.items()}
        return {f"{name}: {path}": new for name in changes for path, new in changes[name].items()}

    def finish(self):
        """Ends the processes, of which the youngest goes first."""
        for name in [*reversed(self.connections), "main"]:
            if "error" in (outcome := self.step(f"{name}: exit")):
                return outcome
        return {"changes": {}}


def main():
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(os.getpid(), signal.SIGTERM))
    if "install" in DROP_INS:
        import tensorlease.torch

        tensorlease.torch.install()
    # The fork server imports torch once for all its children.
    multiprocessing.set_forkserver_preload(["differential.interpreter"])
    with (
        open(int(sys.argv[1]), "w", buffering=1) as output,
        contextlib.closing(multiprocessing.connection.Listener()) as listener,
    ):
        for program in map(json.loads, iter(sys.stdin.readline, "")):
            run = Run(listener)
            for line in [*program.splitlines(), None]:
                signal.alarm(ORPHAN_LIMIT)
                outcome = run.step(line) if line else run.finish()
                print(json.dumps(outcome), file=output)
                if "error" in outcome:
                    # The caller kills this process and its children, whose state is unknown.
                    signal.pause()
            signal.alarm(0)
