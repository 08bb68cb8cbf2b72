# SPDX-License-Identifier: Apache-2.0
"""The types of the frames that the two ends of a connection exchange.

The ends take turns. Each end answers within one heartbeat, so silence means that the peer is lost.
"""

import enum


class FrameType(enum.IntEnum):
    # The sender sends these. After a BUSY it sends only IDLE.
    IDLE = enum.auto()
    MESSAGE = enum.auto()
    REMOVED = enum.auto()
    END = enum.auto()
    # The receiver answers with these.
    READY = enum.auto()
    BUSY = enum.auto()
    LEFT = enum.auto()
    # Either end may send this, with the reason as its body.
    FAILED = enum.auto()
    # Before its first use of NCCL, the sender asks with this. The answer's body is the GPU's UUID.
    WHICH_GPU = enum.auto()
