# SPDX-License-Identifier: Apache-2.0
"""Writes a random program that works on stock torch, and whose results there depend on no race.

The name of a variable tells where its value came from, which `differences` needs to know:

- `batches` went through a loader.
- `snapshots` are private tensors that a loader's worker sent and kept. Nothing writes to them.
- `x` is any other value.
"""

import dataclasses
import itertools
import multiprocessing
import random
import re

from differential import expressions

SPAWN_PERIOD = 40
"""One seed in this many starts processes by spawning, which takes seconds."""
DEFAULT_METHOD = multiprocessing.get_all_start_methods()[0]


@dataclasses.dataclass
class Channel:
    name: str
    send: str
    receive: str
    has_feeder: bool
    unread: str | None = None
    """The variable whose value is in the channel."""


@dataclasses.dataclass
class Pool:
    name: str
    is_executor: bool
    workers: int
    kept: str


@dataclasses.dataclass
class Loader:
    name: str
    result: str
    """The kind of variable that receives its batches."""
    may_break: bool
    may_pause: bool
    is_persistent: bool
    iterator: str | None = None


@dataclasses.dataclass
class Process:
    name: str
    parent: "Process | None" = None
    values: list[str] = dataclasses.field(default_factory=list)
    channels: list[Channel] = dataclasses.field(default_factory=list)
    pools: list[Pool] = dataclasses.field(default_factory=list)
    loaders: list[Loader] = dataclasses.field(default_factory=list)


def program(seed):
    return _Writer(seed).write()


def _kind(*variables):
    """Returns the kind of variable for a value that is made from these variables."""
    return "batches" if any(name.startswith("batches") for name in variables) else "x"


class _Writer:
    def __init__(self, seed):
        self.rng, self.numbers, self.lines = random.Random(seed), itertools.count(1), []
        self.method = self.rng.choice(["fork", "fork", "forkserver"])
        self.spawns_left = 0
        if seed % SPAWN_PERIOD == 0:
            self.method, self.spawns_left = "spawn", 2
        self.main = Process("main")
        self.processes, self.small = [self.main], set()

    def write(self):
        rng = self.rng
        common = {self.make: 2, self.change: 5, self.derive: 2, self.fork: 1, self.drop: 1}
        channels = {self.start: 1, self.transfer: 7, self.post: 2, self.stop: 0.3}
        pools = {self.open_pool: 0.5, self.call_pool: 5}
        loaders = {self.open_loader: 2, self.run_loader: 5, self.use_loaders_in_turn: 0.1}
        themes = rng.sample([channels, pools, loaders], rng.choice([1, 1, 2, 3]))
        weights = common | {action: w for theme in themes for action, w in theme.items()}
        if channels not in themes and self.method == "fork" and self.chance(0.15):
            self.step(self.main, "mp.set_sharing_strategy('file_system')")
        self.make(self.main)
        if channels in themes:
            for _ in range(rng.randint(1, 3)):
                self.open_channel()
            self.start(self.main)
        for action in rng.choices(list(weights), list(weights.values()), k=rng.randint(8, 16)):
            action(rng.choice([self.main, *self.processes]))
        self.drain()
        # A last write in each process shows all the memory that is shared.
        for process in self.processes:
            self.step(process, f"write([{', '.join(process.values)}], {self.number()})")
        self.step(self.main, "result = draws()")
        return "\n".join(self.lines)

    def step(self, process, statement):
        self.lines.append(f"{process.name}: {statement}")

    def name(self, kind):
        return f"{kind}{next(self.numbers)}"

    def number(self):
        return self.rng.randrange(1, 100)

    def chance(self, probability):
        return self.rng.random() < probability

    def new_variable(self, process, kind="x"):
        name = self.name(kind)
        if kind != "snapshots":
            process.values.append(name)
        return name

    def pick(self, process):
        """Returns one of the process's values, and prefers the latest."""
        if not process.values:
            return self.make(process)
        return self.rng.choice(process.values + process.values[-2:] * 2)

    def start_method(self, process):
        # Only the main process can use its fork server.
        if process is not self.main:
            return "fork"
        if self.method != "spawn":
            return self.method
        self.spawns_left -= 1
        return "spawn" if self.spawns_left >= 0 else "fork"

    # Values.

    def make(self, process):
        small = self.chance(0.3)
        expression = re.sub(r"\bi\b", str(self.number()), expressions.value(self.rng, small=small))
        name = self.new_variable(process)
        self.step(process, f"{name} = {expression}")
        if small:
            self.small.add(name)
        return name

    def change(self, process):
        name = self.pick(process)
        self.step(process, f"write({name}, {self.number()})")

    def derive(self, process):
        first, second = self.pick(process), self.pick(process)
        view = f"view({first}, {self.number()})"
        forms = view, f"convert({first})", f"share({first})", f"({view}, {second})"
        expression = self.rng.choice(forms)
        kind = _kind(first, second) if second in expression else _kind(first)
        self.step(process, f"{self.new_variable(process, kind)} = {expression}")

    def fork(self, process):
        name = self.pick(process)
        expression = f"write(x, {self.number()})"
        if self.chance(0.7):
            self.step(process, f"{self.name(_kind(name))} = in_fork({expression!r}, {name})")
        else:
            arguments = f"evaluate_in_rank, ({expression!r}, {name})"
            method = self.start_method(process)
            self.step(process, f"mp.start_processes({arguments}, start_method={method!r})")

    def drop(self, process):
        name = self.pick(process)
        process.values.remove(name)
        self.step(process, f"del {name}")

    # Processes and channels.

    def open_channel(self):
        name, context = self.name("channel"), f"mp.get_context({self.method!r})"
        kinds = ["Queue()", "Queue(2)", "JoinableQueue()", "SimpleQueue()", "Pipe()", "Pipe(False)"]
        if self.chance(0.1):
            context = f"multiprocessing.get_context({self.method!r})"
        elif self.chance(0.05):
            self.step(self.main, f"manager_of_{name} = mp.get_context('fork').Manager()")
            context, kinds = f"manager_of_{name}", ["Queue()"]
        kind = self.rng.choice(kinds)
        self.step(self.main, f"{name} = {context}.{kind}")
        if kind.startswith("Pipe"):
            channel = Channel(name, f"{name}[1].send", f"{name}[0].recv", False)
        else:
            channel = Channel(name, f"{name}.put", f"{name}.get", kind != "SimpleQueue()")
        self.main.channels.append(channel)

    def start(self, parent):
        if len(self.processes) == 4:
            return
        values = sorted({self.pick(parent) for _ in range(self.rng.randrange(4))})
        child = Process(self.name("child"), parent, values, parent.channels)
        names = [*values, *(channel.name for channel in child.channels)]
        arguments = ", ".join(f"{name}={name}" for name in names)
        self.step(parent, f"start({child.name!r}, {self.start_method(parent)!r}, {arguments})")
        self.processes.append(child)

    def stop(self, process):
        if process is self.main or any(other.parent is process for other in self.processes):
            return
        # Stock torch loses an unread tensor when its sender exits.
        self.drain()
        self.processes.remove(process)
        self.step(process, "exit")
        self.step(process.parent, f"{self.name('result')} = join({process.name!r})")

    def receive(self, channel, receiver):
        name = self.new_variable(receiver, _kind(channel.unread))
        channel.unread = None
        return f"{name} = {channel.receive}()"

    def drain(self, channels=None):
        for channel in channels or self.main.channels:
            if channel.unread:
                receiver = self.rng.choice(self.processes)
                self.step(receiver, self.receive(channel, receiver))

    def free_channel(self):
        channel = self.rng.choice(self.main.channels)
        self.drain([channel])
        return channel

    def transfer(self, sender):
        """Sends a value while another process receives it."""
        if receivers := [process for process in self.processes if process is not sender]:
            channel, receiver = self.free_channel(), self.rng.choice(receivers)
            channel.unread = self.pick(sender) if self.chance(0.7) else self.make(sender)
            sending = f"{channel.send}({channel.unread})"
            self.step(sender, f"{sending} & {receiver.name}: {self.receive(channel, receiver)}")

    def post(self, sender):
        """Sends a value that stays in the channel while other steps run."""
        channel, name = self.free_channel(), self.pick(sender)
        if channel.has_feeder:
            self.step(sender, f"{channel.send}({name}); wait_for_message({channel.name})")
        elif name in self.small:
            self.step(sender, f"{channel.send}({name})")
        else:
            return
        channel.unread = name

    # Pools.

    def open_pool(self, process):
        method = self.start_method(process)
        workers = 1 if method == "spawn" else self.rng.randint(1, 2)
        pool = Pool(self.name("pool"), self.chance(0.3), workers, self.pick(process))
        context, setup = f"mp.get_context({method!r})", f"keep, ({pool.kept},)"
        if pool.is_executor:
            # An executor starts its workers when it has tasks, so it gets only one.
            pool.workers = 1
            creation = f"ProcessPoolExecutor(1, {context}, {setup}); {pool.name}.submit(int)"
        else:
            creation = f"{context}.Pool({workers}, {setup}); {pool.name}.apply_async(int)"
        wait = "result" if pool.is_executor else "get"
        self.step(process, f"{pool.name} = {creation}.{wait}()")
        process.pools.append(pool)

    def call_pool(self, process):
        if not process.pools:
            self.open_pool(process)
        rng, pool = self.rng, self.rng.choice(process.pools)
        first, second = self.pick(process), self.pick(process)
        kind = _kind(first, second, pool.kept)
        if self.chance(0.5):
            tasks = [f"write(x, {self.number()})", "x, seen(x)", "view(x, 3)", "fail(KeyError(1))"]
            if pool.workers == 1:
                tasks += ["keep(x)", "kept", "seen(kept)", f"seen(write(kept, {self.number()}))"]
                tasks += [f"keep({expressions.value(rng)})"]
                if kind == "batches":
                    pool.kept = kind
            task = f"Task({rng.choice(tasks)!r})"
            calls = [
                f"apply({task}, ({first},))",
                f"apply_async({task}, (), {{'x': {first}}}).get()",
            ]
            call = f"submit({task}, {first}).result()" if pool.is_executor else rng.choice(calls)
            expression = f"attempt(lambda: {pool.name}.{call})"
        else:
            # These tasks may run at the same time, so they do not write.
            task = f"Task({rng.choice(['x', expressions.value(rng), expressions.value(rng)])!r})"
            chunks = f"chunksize={rng.randint(1, 3)}"
            calls = [f"map({task}, [{first}, {second}, {first}], {chunks})"]
            if not pool.is_executor:
                calls += [f"imap({task}, [{first}, {second}], {chunks})"]
                calls += [f"imap_unordered({task}, [{first}])"]
                calls += [f"starmap({task}, [({first}, 1), ({second}, 2), (None, 3)], {chunks})"]
            expression = f"list({pool.name}.{rng.choice(calls)})"
        self.step(process, f"{self.new_variable(process, kind)} = {expression}")

    # Loaders.

    def open_loader(self, process):
        rng, method = self.rng, self.start_method(process)
        loader = Loader(self.name("loader"), "batches", True, True, self.chance(0.5))
        loader.is_persistent |= method == "spawn"
        workers = 1 if method == "spawn" else rng.randint(1, 2)
        collates = self.chance(0.45)
        style = rng.choices(["new", "random", "kept", "written"], (5, 2, 2, 2))[0]
        if style == "new":
            sample, kept = expressions.value(rng, stackable=collates), None
            if self.chance(0.15):
                sample = f"fail(KeyError(i)) if i == 1 else {sample}"
        elif style == "random":
            sample, kept = "i, draws(), worker(), x.random(2)", "np.random.default_rng(0)"
        else:
            # The workers read memory that later steps may write, so they must not run ahead.
            kept, collates, loader.may_pause = self.pick(process), False, False
            sample = rng.choice(["x", "view(x, i)", "seen(x)"])
            if style == "written":
                sample, workers, loader.may_break = "copies(write(x, i))", 1, False
            elif sample != "seen(x)" and method == "fork":
                if self.chance(0.6):
                    self.step(process, f"share({kept})")
                else:
                    loader.result = "snapshots"

        dataset = rng.choice(["Samples", "Samples", "SamplesInBulk", "Stream"])
        options = self.batching(collates) | {"num_workers": workers}
        if dataset != "Stream" and self.chance(0.5):
            sampler = "data.WeightedRandomSampler([1, 3], 5)"
            options |= rng.choice([{"shuffle": True}, {"sampler": sampler}, {"sampler": [1, 1, 0]}])
        if loader.is_persistent:
            options["persistent_workers"] = True
        if self.chance(0.2):
            options["prefetch_factor"] = rng.choice([1, 3])
        if self.chance(0.2):
            options["generator"] = f"torch.Generator().manual_seed({self.number()})"
        if self.chance(0.2):
            options["worker_init_fn"] = "initialize_worker"
        if method != DEFAULT_METHOD or process is not self.main or self.chance(0.3):
            context = rng.choice([repr(method), f"mp.get_context({method!r})"])
            options["multiprocessing_context"] = context
        arguments = [f"{dataset}({rng.randint(2, 5)}, {sample!r}, {kept})"]
        arguments += [f"{name}={value}" for name, value in options.items()]
        self.step(process, f"{loader.name} = DataLoader({', '.join(arguments)})")
        process.loaders.append(loader)
        self.run_loader(process, loader)

    def batching(self, collates):
        """Returns a loader's options for making batches, with or without default collation."""
        if not collates and self.chance(0.6):
            return {"batch_size": None, "collate_fn": "Task('x')"}
        options = {"batch_size": self.rng.randint(1, 3), "drop_last": self.chance(0.2)}
        if not collates:
            return options | {"collate_fn": "list"}
        if self.chance(0.2):
            return {"batch_size": None}
        functions = "write(data.default_collate(x), 7)", "view(data.default_collate(x), 5), x"
        if self.chance(0.3):
            options["collate_fn"] = f"Task({self.rng.choice(functions)!r})"
        return options

    def run_loader(self, process, loader=None):
        if not process.loaders:
            self.open_loader(process)
            return
        loader = loader or self.rng.choice(process.loaders)
        if loader.may_pause and not loader.iterator and self.chance(0.25):
            loader.iterator = self.name("iterator")
            self.step(process, f"{loader.iterator} = iter({loader.name})")
        if loader.iterator and self.chance(0.8):
            source = f"{loader.iterator}, {self.rng.randint(1, 2)}"
        else:
            source = loader.name + (", 1" if loader.may_break and self.chance(0.35) else "")
            if loader.is_persistent:
                # A new epoch takes over the iterator of persistent workers.
                loader.iterator = None
        self.step(process, f"{self.new_variable(process, loader.result)} = take({source})")

    def use_loaders_in_turn(self, process):
        name, count = self.name("loaders"), self.rng.randint(5, 8)
        dataset = "Samples(2, 'draws(), x.random()', np.random.default_rng(n))"
        options = "num_workers=1, persistent_workers=True, multiprocessing_context='fork'"
        self.step(process, f"{name} = [DataLoader({dataset}, {options}) for n in range({count})]")
        for _ in range(3):
            self.step(process, f"{self.name('batches')} = [take(each) for each in {name}]")
