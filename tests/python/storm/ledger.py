# SPDX-License-Identifier: Apache-2.0
"""Holds the actors' records, which are outside tensorlease and survive the death of any actor."""

import collections
import mmap
import os
import tempfile

import numpy as np

FAULTS = "corrupt", "repeated", "lost", "leaked", "wedged", "miscounted", "crashed"
MOST_MESSAGES = 1 << 26


def shared_words(count, code="q"):
    """Returns zeroed integers that forked processes share. Each must have only one writer."""
    return memoryview(mmap.mmap(-1, count * np.dtype(code).itemsize)).cast(code)


class Faults:
    """Lists the faults that were found. Any forked process can add to the list."""

    def __init__(self):
        self._file, path = tempfile.mkstemp()
        os.close(self._file)
        self._file = os.open(path, os.O_RDWR | os.O_APPEND)
        os.unlink(path)

    def add(self, kind, text):
        assert kind in FAULTS
        os.write(self._file, f"{kind}: {text}\0".encode())

    def read(self):
        return os.pread(self._file, os.fstat(self._file).st_size, 0).decode().split("\0")[:-1]

    def count(self):
        return collections.Counter(text.partition(":")[0] for text in self.read())


class Stream:
    """Records the outcome of one sender's sends, and how often each receiver got a message."""

    # A message stays UNKNOWN if its sender was killed while sending it.
    UNKNOWN, SENT, REFUSED = range(3)

    def __init__(self, receivers):
        self._count = shared_words(1)
        self.outcomes = shared_words(MOST_MESSAGES, "B")
        self.receipts = [shared_words(MOST_MESSAGES, "B") for _ in range(receivers)]

    def take_serial(self):
        self._count[0] += 1
        return self._count[0] - 1

    def _totals(self):
        count = self._count[0]
        return np.array(self.outcomes[:count]), sum(np.array(one[:count]) for one in self.receipts)

    def missing(self):
        """Returns the serial numbers of the messages that were sent and not received."""
        outcomes, receipts = self._totals()
        return np.flatnonzero((outcomes == self.SENT) & (receipts == 0)).tolist()

    def surplus(self):
        """Returns the serial numbers of messages that came twice, or although their send raised."""
        outcomes, receipts = self._totals()
        return np.flatnonzero(receipts > (outcomes != self.REFUSED)).tolist()
