# SPDX-License-Identifier: Apache-2.0
"""Turns a snapshot or a file back into a state."""

import ctypes
import io
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tensorlease._checkpoints import folder
from tensorlease._checkpoints.memory import Snapshot
from tensorlease._torch import compat
from tensorlease._torch.tensors import Storage

_BYTES_IN_A_READ = 1 << 20


def _empty(size: int) -> Storage:
    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def _to_device(storage: Storage, location: str) -> Any:
    return torch.serialization.default_restore_location(storage, location)  # type: ignore[no-untyped-call]


class _Unpickler(pickle.Unpickler):
    """Unpickles as `torch.load` does. `fetch` returns a storage by its number and its device."""

    def __init__(self, data: bytes, fetch: Callable[[int, str], Storage]) -> None:
        super().__init__(io.BytesIO(data))
        self._fetch = fetch
        self._dtypes = {name: dtype for dtype, name in compat.storage_names().items()}
        self._storages: dict[str, Any] = {}

    def persistent_load(self, storage_id: Any) -> Any:
        _, kind, number, location, _ = storage_id
        if number not in self._storages:
            self._storages[number] = torch.TypedStorage(  # type: ignore[no-untyped-call]
                wrap_storage=self._fetch(int(number), location),
                dtype=self._dtypes.get(kind.__name__, torch.uint8),
                _internal=True,
            )
        return self._storages[number]

    def load(self) -> Any:
        state = super().load()
        compat.validate_sparse_tensors()  # Torch keeps each sparse tensor alive until this call.
        return state


def from_snapshot(snapshot: Snapshot, *, is_private: bool = True) -> Any:
    """Returns a copy on the original devices, or else a state whose tensors view the snapshot."""
    *ranges, pickled = snapshot.ranges()
    whole = snapshot.data.torch().untyped_storage()

    def fetch(number: int, location: str) -> Any:
        where = ranges[number]
        storage = whole[where] if where.stop > where.start else _empty(0)
        if not is_private:
            return storage
        return storage.clone() if location == "cpu" else _to_device(storage, location)

    return _Unpickler(bytes(memoryview(snapshot.data)[pickled]), fetch).load()  # type: ignore[arg-type]


def from_file(path: Path) -> Any:
    """Returns the state in a file. Unlike `torch.load`, this checks every record's checksum."""

    def fetch(number: int, location: str) -> Any:
        header = archive.getinfo(folder.STORAGE_RECORD.format(number))
        storage, filled = _empty(header.file_size), 0
        with archive.open(header) as record:
            while chunk := record.read(_BYTES_IN_A_READ):
                ctypes.memmove(storage.data_ptr() + filled, chunk, len(chunk))
                filled += len(chunk)
        return _to_device(storage, location)

    try:
        with zipfile.ZipFile(path) as archive:
            return _Unpickler(archive.read(folder.PICKLE_RECORD), fetch).load()
    except zipfile.BadZipFile as error:
        raise OSError(
            f"the checkpoint {str(path)!r} is damaged ({error}); remove it to load the one before"
        ) from error
