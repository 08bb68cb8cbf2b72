# SPDX-License-Identifier: Apache-2.0
"""Times Ray's object store, which carries numpy arrays without a copy, to and from one actor."""

import collections
import contextlib
import sys
import time

import local_ray
import pages
import torch
from links import DEPTH


class _Receiver:
    def echo(self, references):
        import ray

        pages.check(ray.get(references[0]), 1)
        return references

    def take(self, message, number):
        pages.check(message, number)


@contextlib.contextmanager
def actor():
    with local_ray.cluster() as ray:
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        yield ray, ray.remote(_Receiver).remote()


def time_round_trips(ray, receiver, tensor, count):
    reference = ray.put(tensor.numpy())
    began = time.monotonic()
    for _ in range(count):
        (reference,) = ray.get(receiver.echo.remote([reference]))
        pages.check(ray.get(reference), 1)
    return (time.monotonic() - began) / count


def time_stream(ray, receiver, make, count):
    pending = collections.deque()
    began = time.monotonic()
    for number in range(count):
        made = make(torch.empty, number)
        message = [t.numpy() for t in made] if isinstance(made, list) else made.numpy()
        pending.append(receiver.take.remote(ray.put(message), number))
        while len(pending) > (DEPTH if number < count - 1 else 0):
            ray.get(pending.popleft())
    return (time.monotonic() - began) / count
