# SPDX-License-Identifier: Apache-2.0
"""Relays queues, topics and catalog entries between the hosts of a torch.distributed group."""

from tensorlease.distributed._outcome import RelayError
from tensorlease.distributed._relay import Relay, relay, watch

__all__ = ["Relay", "RelayError", "relay", "watch"]
