# SPDX-License-Identifier: Apache-2.0
"""The send loop and the receive loop, which each serve one connection on a thread of their own."""

import contextlib
from collections.abc import Callable
from queue import Full

from tensorlease._errors import ClosedError
from tensorlease._native import Domain, _RawMessage
from tensorlease.distributed._channels import Channel, Reader, check_may_leave
from tensorlease.distributed._connection import PeerConnection, PeerLostError
from tensorlease.distributed._frames import FrameType
from tensorlease.distributed._outcome import ENDED, LEFT, Outcome, RelayError, describe_error


class StopRequest:
    """Tells a relay's loops to stop, with an error or cleanly. Only the first request counts."""

    is_requested = False
    error: str | None = None

    def request(self, error: str | None) -> None:
        if not self.is_requested:
            self.error, self.is_requested = error, True

    def check(self) -> None:
        if self.error is not None:
            raise RelayError(self.error)


def run(connection: PeerConnection, loop: Callable[[], Outcome]) -> Outcome:
    """Runs a loop, tells the peer if the loop fails, and closes the connection.

    Only the text of an error is kept, because its traceback would hold the message in transit.
    """
    with contextlib.closing(connection):
        try:
            return loop()
        except Exception as error:
            if not isinstance(error, PeerLostError):
                connection.send_final(FrameType.FAILED, describe_error(error))
            return Outcome(False, describe_error(error))


def _idle_until_written(
    message: _RawMessage,
    connection: PeerConnection,
    domain: Domain,
    heartbeat: float,
    stop: StopRequest,
) -> bool:
    """Keeps answering while a GPU still writes the message. Returns False if the receiver left."""
    seconds = heartbeat
    while not message.wait_for_gpu(seconds):
        stop.check()
        connection.send_control(FrameType.IDLE)
        if connection.receive(domain) is FrameType.LEFT:
            return False
        # Each wait is for a tensor's latest send. If the tensor is sent again and again, only a
        # wait that outlasts the GPU's backlog succeeds.
        seconds = min(seconds * 1.25, connection.timeout / 4)
    return True


def send(
    connection: PeerConnection, reader: Reader, domain: Domain, heartbeat: float, stop: StopRequest
) -> Outcome:
    """Sends what `reader` yields, until the stream ends or the receiver leaves."""
    answer: FrameType | _RawMessage = FrameType.READY
    while answer is not FrameType.LEFT:
        stop.check()
        item = next(reader) if answer is FrameType.READY else FrameType.IDLE
        if isinstance(item, _RawMessage):
            check_may_leave(item)
            if not _idle_until_written(item, connection, domain, heartbeat, stop):
                break
            connection.send(*item.split(domain))
        else:
            connection.send_control(item)
        is_last = item is FrameType.END
        del item
        answer = connection.receive(domain)
        if is_last:
            return ENDED
    return LEFT


def receive(
    connection: PeerConnection, channel: Channel, heartbeat: float, stop: StopRequest
) -> Outcome:
    """Delivers what arrives to `channel`, until the stream ends or this host leaves.

    This does not close the channel at the end, because the caller may have other connections.
    """
    held: FrameType | _RawMessage = FrameType.IDLE
    while True:
        if held is FrameType.IDLE:
            held = connection.receive(channel.domain)
        else:
            connection.receive(channel.domain)
        if held is FrameType.END:
            connection.send_final(FrameType.READY)
            return ENDED
        stop.check()
        try:
            channel.deliver(held, 0 if stop.is_requested else heartbeat)
            held = FrameType.IDLE
        except Full:
            pass
        except ClosedError:
            stop.request(None)
        if stop.is_requested:
            stop.check()
            connection.send_final(FrameType.LEFT)
            return LEFT
        connection.send_control(FrameType.READY if held is FrameType.IDLE else FrameType.BUSY)
