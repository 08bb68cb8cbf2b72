# SPDX-License-Identifier: Apache-2.0
"""Pickles of handles, which go by name and so load whenever a domain of that name is alive."""

import pickle

import tensorlease


def values():
    """The objects whose pickles are pinned, by name. They keep their domain alive."""
    domain = tensorlease.Domain("pinned-handles", backing="memfd", capacity=1 << 24)
    return {
        "Domain": domain,
        "Queue": domain.queue("queue"),
        "Topic": domain.topic("topic"),
        "Catalog": domain.catalog(),
        "Cache": domain.cache("cache"),
        "Scope": domain.scope("scope"),
        "ServedLoader": tensorlease.ServedLoader(domain, "batches", timeout=30),
        "serve": tensorlease.serve,
    }


def extract():
    for name, value in values().items():
        yield f"{name} {pickle.dumps(value, 4)!r}"
