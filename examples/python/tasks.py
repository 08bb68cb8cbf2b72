# SPDX-License-Identifier: Apache-2.0
"""Two workers share out ten tasks. One is killed in the middle of a task, and none is lost."""

import multiprocessing
import os
import signal

import numpy as np

import tensorlease


def work(tasks, results, is_doomed):
    try:
        while True:
            with tasks.take() as task:  # The queue keeps the task until this block ends.
                if is_doomed:
                    os.kill(os.getpid(), signal.SIGKILL)
                results.put((task["id"], int(task["values"].sum())))
    except tensorlease.ClosedError:
        return  # The queue is closed, and every task is finished.


if __name__ == "__main__":
    domain = tensorlease.Domain()
    tasks, results = domain.queue("tasks", max_attempts=3), domain.queue("results")
    for number in range(10):
        tasks.put({"id": number, "values": np.full(1000, number)})
    tasks.close()
    for is_doomed in True, False:
        worker = multiprocessing.Process(target=work, args=(tasks, results, is_doomed))
        worker.start()
        worker.join()
    print(sum(dict(results.get(timeout=60) for _ in range(10)).values()))
