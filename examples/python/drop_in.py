# SPDX-License-Identifier: Apache-2.0
"""A torch.multiprocessing program in which only the import has changed."""

import torch

import tensorlease.multiprocessing as mp  # This replaces torch.multiprocessing.


def produce(queue):
    for step in range(3):
        queue.put(torch.full((64, 256), step))


if __name__ == "__main__":
    queue = mp.Queue()
    producer = mp.Process(target=produce, args=(queue,))
    producer.start()
    producer.join()  # Unlike torch's, these messages outlive their sender.
    print([queue.get(timeout=60).max().item() for _ in range(3)])
