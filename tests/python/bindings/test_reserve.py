# SPDX-License-Identifier: Apache-2.0
"""Tests `Domain.reserve`."""

import numpy as np
import pytest

import tensorlease

MIB = 1 << 20


def committed(domain):
    stats = domain.stats()
    return stats.committed_bytes - stats.registry_bytes


def test_arrays_use_reserved_memory_and_a_trim_gives_it_back(domain):
    domain.reserve(np.int64(16 * MIB))
    assert (committed(domain), domain.stats().held.bytes) == (16 * MIB, 0)
    arrays = [domain.empty(size, "uint8") for size in (8 * MIB, 100, 300_000, 4 * MIB)]
    assert committed(domain) == 16 * MIB
    del arrays
    assert domain.trim() == 16 * MIB


@pytest.mark.parametrize(
    ("size", "error", "words"),
    [
        (-1, tensorlease.InvalidArgumentError, "size to reserve is -1"),
        (1e6, TypeError, "float"),
        ("1G", TypeError, "str"),
        (None, TypeError, None),
        (1 << 50, tensorlease.OutOfMemoryError, "cannot reserve .* more than the capacity"),
        (1 << 70, tensorlease.OutOfMemoryError, "cannot reserve .* more than the capacity"),
    ],
)
def test_a_bad_size_is_refused(domain, size, error, words):
    with pytest.raises(error, match=words):
        domain.reserve(size)
    assert committed(domain) == 0
