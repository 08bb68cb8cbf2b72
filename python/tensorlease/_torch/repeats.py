# SPDX-License-Identifier: Apache-2.0
"""Notices a large private storage of which a loader takes one snapshot after another.

Torch copies such a storage once, and then sends references. So a storage that does not change is
shared in place here too: a table that every batch carries, or a volume that crops are viewed in. A
buffer that a worker refills is never shared, because that would change the batches already sent.
"""

import ctypes
import math
import zlib

import torch

from tensorlease._native import Domain
from tensorlease._torch import storages
from tensorlease._torch.tensors import Storage

# The attribute of this name has a storage's `_History`.
_HISTORY = "_tensorlease_history"

# A whole storage counts as repeated only if it comes back within this many costly messages. A
# cached sample comes back in every epoch, which is no reason to share it.
_RECENT_MESSAGES = 8
# A storage that has changed must then be the same in this many further messages.
_QUIET_MESSAGES = 16

# These are the last message that had a costly snapshot, and the number of such messages.
_last_message: object = None
_message_count = 0


class _History:
    """What is known of the earlier snapshots of one storage."""

    def __init__(self, fingerprint: object) -> None:
        self.message_number, self.fingerprint = _message_count, fingerprint
        self.wasted = 0
        self.checksum: int | None = None
        self.messages_to_wait: float = 0


def _checksum(storage: Storage) -> int:
    return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def _is_worth_sharing(tensor: torch.Tensor, history: _History, fingerprint: object) -> bool:
    """This is asked once for each further message that has the storage."""
    storage = tensor.untyped_storage()
    history.messages_to_wait -= 1
    if fingerprint != history.fingerprint:
        history.fingerprint, history.checksum = fingerprint, None
        history.messages_to_wait = max(history.messages_to_wait, _QUIET_MESSAGES)
    if history.messages_to_wait > 0 or 4 * history.wasted < storage.nbytes():
        return False
    # A storage is fixed in size if numpy has its bytes too. Torch does not count numpy's writes.
    if storage.resizable() and not tensor.is_inference():
        return True
    earlier, history.checksum = history.checksum, _checksum(storage)
    if earlier not in (None, history.checksum):
        history.messages_to_wait = math.inf
    return earlier == history.checksum


def _record(tensor: torch.Tensor, wasted: int, sample: int, message: object) -> bool:
    """Records a snapshot that is about to be taken. Returns True if sharing would be better."""
    global _last_message, _message_count
    if message is not _last_message:
        _last_message, _message_count = message, _message_count + 1
    storage = tensor.untyped_storage()
    # Torch counts most writes to a tensor, and the sample shows most others.
    fingerprint = tensor.is_inference() or tensor._version, sample
    history: _History | None = vars(storage).get(_HISTORY)
    if history is None:
        history = vars(storage)[_HISTORY] = _History(fingerprint)
    elif (age := _message_count - history.message_number) > 0:
        if wasted == storage.nbytes() and age > _RECENT_MESSAGES:
            history.wasted = 0
        history.message_number = _message_count
        if _is_worth_sharing(tensor, history, fingerprint):
            return True
    history.wasted += wasted
    return False


def wants_snapshot(
    tensor: torch.Tensor, domain: Domain, wasted: int, sample: int, message: object
) -> bool:
    """Returns False if a plain tensor must be left to torch. The native module calls this.

    `wasted` is the number of bytes that sharing would save for each message like this one, and
    `sample` is a hash of some of the storage's bytes. The call may move the storage into `domain`,
    and no snapshot is needed then.
    """
    if tensor.untyped_storage().is_shared():
        return not storages.is_sent_by_torch(tensor.untyped_storage())
    if wasted == 0 or not _record(tensor, wasted, sample, message):
        return True
    if storages.share_storage_of(tensor, domain):
        return True
    tensor.untyped_storage().share_memory_()
    return False
