# SPDX-License-Identifier: Apache-2.0
"""Pickles that a program may have stored in a file, and that need no live domain."""

import pickle

import tensorlease
import tensorlease.distributed
import tensorlease.torch


def values():
    """The objects whose pickles are pinned, by name."""
    usage = tensorlease.Usage(1, 2)
    subscriber = tensorlease.SubscriberStats(1, 2)
    parts = (
        [tensorlease.MemberStats(1, 2, "command", *[usage] * 5)],
        [tensorlease.QueueStats("queue", 4, 1, 3, 2, False, usage, usage)],
        [tensorlease.ScopeStats("scope", 1, usage, usage)],
        [tensorlease.TopicStats("topic", "wait", 4, 1, 3, False, usage, usage, [subscriber])],
        [tensorlease.EntryStats("entry", 1, usage, usage)],
    )
    errors = [getattr(tensorlease, name) for name in tensorlease.__all__ if name.endswith("Error")]
    return {
        "Message": tensorlease.Message({"step": 1}, b"payload"),
        "CatalogEntry": tensorlease.CatalogEntry(1, "value"),
        "Stats": tensorlease.Stats("domain", "shm", 3, 2, 1, *[usage] * 5, *parts),
        # An instance would hold torch's private fields, so only the class is stored.
        "DataLoader": tensorlease.torch.DataLoader,
        **{cls.__name__: cls("text") for cls in (*errors, tensorlease.distributed.RelayError)},
    }


def extract():
    for name, value in values().items():
        yield f"{name} {pickle.dumps(value, 4)!r}"
