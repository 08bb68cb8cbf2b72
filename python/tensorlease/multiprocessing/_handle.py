# SPDX-License-Identifier: Apache-2.0
"""The closing that queues and pipe ends have in common."""

import sys
from collections.abc import Callable
from typing import Any

from tensorlease._serialization import cross_domain


class ChannelHandle:
    """A process's handle to a channel. It is closed explicitly or when it is garbage collected."""

    _channel: Any = None
    """The native queue of a queue, or the ticket scope of a pipe. It is None once closed."""

    def close(self) -> None:
        """Ends this process's use of the queue. Other processes can go on using the queue."""
        if self._channel is not None:
            domain, name = self._channel.domain, self._channel.name
            self._channel = None
            cross_domain.channel_dropped(domain, name)

    # As in the standard library, the finalizer does not call a `close` that a program overrides.
    _finalize = close

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self._finalize()
