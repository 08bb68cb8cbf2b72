# SPDX-License-Identifier: Apache-2.0
"""Starts forked processes that do not outlive the benchmark."""

import ctypes
import multiprocessing
import os
import signal
import warnings

TIMEOUT = 120

fork = multiprocessing.get_context("fork")


def end_with_parent(stop=signal.SIGKILL):
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, stop)


def answer_from(connection, timeout=TIMEOUT):
    if not connection.poll(timeout):
        raise TimeoutError(f"a process of the benchmark gave no answer in {timeout} s")
    return connection.recv()


class Worker:
    """A worker is a process that calls the functions it is sent, until the `with` block ends."""

    def __init__(self, make_subject):
        self._requests, theirs = fork.Pipe()
        self._process = fork.Process(target=self._serve, args=(make_subject, theirs))
        self._process.start()
        theirs.close()

    @staticmethod
    def _serve(make_subject, requests):
        # In its own process group, the worker can be stopped together with its descendants.
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        end_with_parent(signal.SIGTERM)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        subject = make_subject()
        while request := requests.recv():
            function, args = request
            requests.send(function(subject, *args))

    def begin(self, function, *args):
        """Has the process call `function(subject, *args)`."""
        self._requests.send((function, args))

    def result(self, timeout=TIMEOUT):
        return answer_from(self._requests, timeout)

    def call(self, function, *args):
        self.begin(function, *args)
        return self.result()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if failure is None:
                self._requests.send(None)
                self._process.join(TIMEOUT)
        finally:
            if self._process.is_alive():
                self._stop()

    def _stop(self):
        try:
            os.killpg(self._process.pid, signal.SIGTERM)
        except ProcessLookupError:  # The worker has no process group yet.
            self._process.terminate()
        self._process.join(10)
        self._process.kill()
        self._process.join()


def call_all(workers, function, *args):
    """Has all the workers make the call at once, and returns their results."""
    for worker in workers:
        worker.begin(function, *args)
    return [worker.result() for worker in workers]


def _itself(subject):
    return subject


def in_new_process(trial, *args, timeout=TIMEOUT):
    """Returns `trial(*args)`, so that no trial inherits another's memory or sharing strategy."""
    with Worker(lambda: trial(*args)) as worker:
        worker.begin(_itself)
        return worker.result(timeout)
