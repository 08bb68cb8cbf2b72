# SPDX-License-Identifier: Apache-2.0
"""Kills senders in the middle of their work, and checks that nothing is damaged or leaked."""

import itertools
import multiprocessing
import os
import random

import numpy as np

import tensorlease


def send_until_killed(queue):
    for number in itertools.count():
        array = queue.domain.empty(random.randint(1, 100_000), np.int64)
        array[:] = number
        queue.put(array)


def receive_and_kill(queue):
    sender = multiprocessing.Process(target=send_until_killed, args=(queue,), daemon=True)
    sender.start()
    last_before_kill = random.randrange(100)
    for number, array in enumerate(queue):  # The stream ends once the sender is dead.
        assert (array == number).all(), "a message was damaged, lost or repeated"
        if number == last_before_kill:
            sender.kill()
    sender.join()


if __name__ == "__main__":
    domain = tensorlease.Domain(f"kill-senders-{os.getpid()}")
    for trial in range(10):
        receive_and_kill(domain.queue(f"trial-{trial}", senders=1, temporary=True))
    domain.check_no_leaks()  # This raises LeakError, with the holders, if memory is still held.
    print("10 senders were killed, and nothing was damaged or leaked.")
