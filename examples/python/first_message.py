# SPDX-License-Identifier: Apache-2.0
"""A child process fills a batch in shared memory, and its parent reads the same memory."""

import multiprocessing

import torch

import tensorlease


def produce(queue):
    images = queue.domain.empty((64, 3, 224, 224), torch.float32)
    queue.put({"images": images.fill_(1)})  # The 38.5 MB are not copied.


if __name__ == "__main__":
    queue = tensorlease.Domain().queue("batches")
    multiprocessing.Process(target=produce, args=(queue,)).start()
    print(queue.get(timeout=60)["images"].mean())
