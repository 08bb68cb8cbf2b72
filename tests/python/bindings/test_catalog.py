# SPDX-License-Identifier: Apache-2.0
"""Tests publishing, reading and waiting for the catalog's entries."""

import pickle
import signal

import numpy as np
import pytest
import torch
from support import WAIT_LIMIT, die, finish, run_script, start

import tensorlease


def test_readers_keep_the_version_that_they_hold(catalog):
    assert catalog.publish("w", {"a": torch.ones(3), "step": 1}) == 1
    version, old = catalog.get("w")
    assert catalog.publish("w", {"a": torch.zeros(3), "step": 2}) == 2
    assert (catalog.version("w"), catalog.get("w").value["step"]) == (2, 2)
    (stats,) = catalog.domain.stats().catalog
    assert (stats.name, stats.version, stats.held.bytes) == ("w", 2, 12)

    assert catalog.remove("w")
    assert ("w" in catalog, catalog.version("w"), catalog.names()) == (False, 0, [])
    with pytest.raises(KeyError, match="'w'"):
        catalog.get("w")
    assert (version, old["a"].tolist()) == (1, [1, 1, 1])


def test_shared_arrays_are_not_copied_and_arrive_read_only(catalog):
    own = catalog.domain.zeros(4, np.int32)
    catalog.publish("a", own)
    received = pickle.loads(pickle.dumps(catalog)).get("a").value
    assert received.ctypes.data == own.ctypes.data
    assert not received.flags.writeable


def test_an_unrelated_process_reads_what_a_killed_one_published(catalog):
    def publish():
        paths = (f"{index}.jpg" for index in range(10_000))
        catalog.publish("index", tensorlease.SharedList(paths, domain=catalog.domain))
        die()

    finish(start(publish), -signal.SIGKILL)
    source = """
        import sys, tensorlease
        domain = tensorlease.Domain.join(sys.argv[1])
        index = domain.catalog().get("index").value
        print(len(index), index[-1], domain.stats().held.bytes == index.nbytes)
    """
    for _ in range(2):
        assert run_script(source, catalog.domain.name) == "10000 9999.jpg True\n"


def test_a_shared_list_of_another_domain_is_copied_in(catalog):
    catalog.publish("index", tensorlease.SharedList("abc"))
    assert list(catalog.get("index").value) == ["a", "b", "c"]


def test_waiting_for_a_newer_version(catalog):
    def follow():
        version = 0
        for step in range(3):
            version, value = catalog.wait("w", newer_than=version, timeout=WAIT_LIMIT)
            assert value == step
            catalog.publish("seen", step)

    child = start(follow)
    for step in range(3):
        catalog.publish("w", step)
        assert catalog.wait("seen", step, WAIT_LIMIT).value == step
    finish(child)
    with pytest.raises(TimeoutError, match="'w' got no version above 3"):
        catalog.wait("w", 3, timeout=0)
    with pytest.raises(TimeoutError, match="nothing was published as 'x'"):
        catalog.wait("x", timeout=0.01)


def test_names_are_any_text_and_a_failure_changes_nothing(catalog):
    names = ["a/b", "\x1b[2J", "é", "\udcff"]
    for name in names:
        catalog.publish(name, None)
    assert sorted(catalog.names()) == sorted(names)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        catalog.publish("é", lambda: None)
    with pytest.raises(ValueError, match="1 to 200"):
        catalog.publish("", None)
    with pytest.raises(ValueError, match="version is -1"):
        catalog.wait("é", -1)
    assert catalog.get("é") == (1, None)
