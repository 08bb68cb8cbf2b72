# SPDX-License-Identifier: Apache-2.0
"""The record of what this process has left to torch, which `tensorlease.torch.status` reports."""

reasons: dict[str, str] = {}
"""The first reason that was given for each thing that was left to torch."""


def leave_to_torch(what: str, why: str) -> None:
    """Records that torch or the standard library handles `what`, a kind of thing, and why.

    `what` is one of a fixed set of phrases, so that the record stays small. The call is cheap, and
    is safe in any thread, in a finalizer and under a signal handler.
    """
    reasons.setdefault(what, why)
