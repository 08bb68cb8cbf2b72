# SPDX-License-Identifier: Apache-2.0
"""Reads the batches of ../producer.cpp as torch tensors. Start the two programs in either order.

Usage: python consumer.py [DOMAIN]
"""

import sys

import torch

import tensorlease

domain = tensorlease.Domain(sys.argv[1] if len(sys.argv) > 1 else "example")
for message in domain.queue("batches", capacity=8, senders=1):  # This ends with the producer.
    images = torch.from_dlpack(message["images"])  # This is the memory that C++ wrote.
    print(f"images {tuple(images.shape)}, mean {images.mean():g}")
