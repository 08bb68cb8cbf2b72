# SPDX-License-Identifier: Apache-2.0
"""Times Ray's object store, which carries numpy arrays without a copy, to and from one actor."""

import collections
import contextlib
import sys
import time

import local_ray
import torch
from links import DEPTH


class _Receiver:
    def echo(self, references):
        import ray

        ray.get(references[0])
        return references

    def take(self, message):
        return float((message[-1] if isinstance(message, list) else message).flat[-1])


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
        back = ray.get(reference)
    seconds = time.monotonic() - began
    assert (back == tensor.numpy()).all()
    return seconds / count


def time_stream(ray, receiver, make, count):
    pending = collections.deque()
    began = time.monotonic()
    for number in range(count):
        made = make(torch.empty, number)
        message = [t.numpy() for t in made] if isinstance(made, list) else made.numpy()
        pending.append((number, receiver.take.remote(ray.put(message))))
        while len(pending) > (DEPTH if number < count - 1 else 0):
            expected, answer = pending.popleft()
            assert ray.get(answer) == expected
    return (time.monotonic() - began) / count
