# SPDX-License-Identifier: Apache-2.0
"""Runs ranks as forked children, and simulates hosts with network namespaces.

Nothing listens outside those namespaces or loopback.
"""

import contextlib
import ctypes
import datetime
import os
import signal
import subprocess
import sys
import uuid

import torch
import torch.distributed as dist
from support import WAIT_LIMIT, finish, start

_libc = ctypes.CDLL(None, use_errno=True)
_SET_PARENT_DEATH_SIGNAL = 1


def _end_with_parent():
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def start_ranks(folder, *bodies, hosts=None):
    """Starts each body as a rank of a Gloo group, over loopback or on `hosts[rank]`."""
    # Unlike a TCP store, a file store listens on no port.
    path = str(folder / f"store-{uuid.uuid4().hex}")

    def main(rank):
        if hosts:
            hosts[rank].enter()
        _end_with_parent()
        os.environ["GLOO_SOCKET_IFNAME"] = Host.INTERFACE if hosts else "lo"
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(path),
            rank=rank,
            world_size=len(bodies),
            timeout=datetime.timedelta(seconds=WAIT_LIMIT),
        )
        # A rank must not end while the others still connect. `dist.barrier` would start CUDA.
        dist.all_reduce(torch.zeros(1))
        bodies[rank]()

    return [start(main, rank) for rank in range(len(bodies))]


def finish_all(children):
    for child in children:
        finish(child)


def run_ranks(folder, *bodies, hosts=None):
    finish_all(start_ranks(folder, *bodies, hosts=hosts))


class NoNamespacesError(Exception):
    pass


class Host:
    """A simulated host is a network namespace with its own /dev/shm.

    The namespace has no name. A helper process keeps it alive until the helper's input closes, so
    the namespace ends with the test's process.
    """

    INTERFACE = "wire"

    def __init__(self, stack, address, launcher, as_user):
        self.address, self._kinds = address, ["user"] * as_user + ["net", "mnt"]
        script = "mount -t tmpfs shm /dev/shm && echo ready && exec cat"
        self._helper = subprocess.Popen(
            [*launcher, "--net", "--mount", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(self._helper)
        stack.callback(self._helper.kill)
        if (answer := self._helper.stdout.readline().strip()) != "ready":
            raise NoNamespacesError(answer)
        self.pid = self._helper.pid
        user = ["--user", "--preserve-credentials"] * as_user
        self.inside = ["nsenter", f"--target={self.pid}", *user, "--net", "--mount"]

    def ip(self, *commands):
        result = subprocess.run(
            [*self.inside, "ip", "-batch", "-"],
            input="\n".join(commands),
            env=os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"},
            capture_output=True,
            text=True,
            timeout=WAIT_LIMIT,
        )
        if result.returncode != 0:
            raise NoNamespacesError(result.stderr.strip())

    def enter(self):
        """Moves this process, which must have one thread, to the host."""
        for kind in self._kinds:
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                assert _libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())

    def unplug(self):
        """Takes the link down, so that packets are dropped and no peer is told."""
        self.ip(f"link set {self.INTERFACE} down")


def _make_hosts(stack, as_user):
    first = Host(stack, "192.0.2.1", ["unshare", *["--map-root-user"] * as_user], as_user)
    second = Host(stack, "192.0.2.2", [*first.inside, "unshare"], as_user)
    wire = Host.INTERFACE
    first.ip(f"link add {wire} type veth peer name {wire} netns {second.pid}")
    for host in first, second:
        host.ip(
            f"address add {host.address}/24 dev {wire}", f"link set {wire} up", "link set lo up"
        )
    return first, second


@contextlib.contextmanager
def two_hosts():
    """Makes two hosts that are joined only by a veth pair, in a user namespace if necessary."""
    refusals = []
    for as_user in (False, True):
        with contextlib.ExitStack() as stack:
            try:
                hosts = _make_hosts(stack, as_user)
            except (NoNamespacesError, FileNotFoundError) as error:
                refusals.append(str(error))
                continue
            yield hosts
            return
    raise NoNamespacesError("; in a user namespace: ".join(refusals))


def torchrun(hosts, script, *arguments):
    """Runs a script with one rank on each host, and returns what each printed."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": Host.INTERFACE, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with contextlib.ExitStack() as stack:
        agents = []
        for number, host in enumerate(hosts):
            command = [
                *host.inside,
                # torchrun's workers start their own sessions, but they cannot leave a pid
                # namespace, so they end with it.
                *("unshare", "--pid", "--kill-child"),
                *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}"),
                *(f"--node-rank={number}", f"--master-addr={hosts[0].address}", script, *arguments),
            ]
            agent = subprocess.Popen(
                command,
                env=environment,
                stdout=subprocess.PIPE,
                text=True,
                preexec_fn=_end_with_parent,
            )
            agents.append(stack.enter_context(agent))
            stack.callback(agent.kill)
        outputs = [agent.communicate(timeout=2 * WAIT_LIMIT)[0] for agent in agents]
        assert [agent.returncode for agent in agents] == [0] * len(agents)
    return outputs
