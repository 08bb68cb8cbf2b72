# SPDX-License-Identifier: Apache-2.0
"""Tensors shared between processes without copying.

Importing this package starts no thread, and imports none of torch, numpy and asyncio.

PYTEST_DONT_REWRITE keeps pytest from warning if the package was imported before its plugin.
"""

from tensorlease import _allocation as _allocation  # This adds `Domain.allocating`.
from tensorlease import _callbacks as _callbacks  # This completes the native module.
from tensorlease._arrays import is_shared
from tensorlease._errors import (
    ClosedError,
    DeadlineError,
    DeviceError,
    DomainError,
    Error,
    InvalidArgumentError,
    LeakError,
    LimitError,
    NotExportableError,
    OutOfMemoryError,
    ProducerGoneError,
    ServerError,
    TaskError,
    TicketError,
)
from tensorlease._messages import CatalogEntry, Message
from tensorlease._native import (
    Cache,
    Catalog,
    Domain,
    Queue,
    Scope,
    Subscription,
    Task,
    Tensor,
    Topic,
    __version__,
    from_dlpack,
)
from tensorlease._serving.client import ServedLoader
from tensorlease._serving.server import serve
from tensorlease._shared_list import SharedList
from tensorlease._stats import (
    CacheStats,
    EntryStats,
    MemberStats,
    QueueStats,
    ScopeStats,
    Stats,
    SubscriberStats,
    TopicStats,
    Usage,
)
from tensorlease._transfers import redeem
from tensorlease._waiting import coroutines as _coroutines  # This adds the calls for asyncio.
from tensorlease._waiting.several import wait

# These imports are for their effects, which a lazy import of Python 3.15 would put off until a use.
_ = _allocation, _callbacks, _coroutines, redeem
del _

__all__ = [
    "Cache",
    "CacheStats",
    "Catalog",
    "CatalogEntry",
    "ClosedError",
    "DeadlineError",
    "DeviceError",
    "Domain",
    "DomainError",
    "EntryStats",
    "Error",
    "InvalidArgumentError",
    "LeakError",
    "LimitError",
    "MemberStats",
    "Message",
    "NotExportableError",
    "OutOfMemoryError",
    "ProducerGoneError",
    "Queue",
    "QueueStats",
    "Scope",
    "ScopeStats",
    "ServedLoader",
    "ServerError",
    "SharedList",
    "Stats",
    "SubscriberStats",
    "Subscription",
    "Task",
    "TaskError",
    "Tensor",
    "TicketError",
    "Topic",
    "TopicStats",
    "Usage",
    "__version__",
    "from_dlpack",
    "is_shared",
    "redeem",
    "serve",
    "wait",
]
