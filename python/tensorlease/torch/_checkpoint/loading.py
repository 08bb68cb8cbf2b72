# SPDX-License-Identifier: Apache-2.0
"""Turns a snapshot or a file back into a state."""

import contextlib
import ctypes
import errno
import io
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tensorlease._checkpoints import folder
from tensorlease._checkpoints.memory import Snapshot
from tensorlease._torch import compat
from tensorlease._torch.tensors import Storage

_BYTES_IN_A_READ = 1 << 20
_ERRORS_OF_ZIPFILE = (
    zipfile.BadZipFile,
    EOFError,
    LookupError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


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


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """No checksum covers an archive's headers, and zipfile has many errors for a damaged one."""
    try:
        yield
    except _ERRORS_OF_ZIPFILE as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # That is a seek's error.
            raise
        raise OSError(
            f"the checkpoint {str(path)!r} is damaged ({error!r}); remove it to load the one before"
        ) from error


def from_file(path: Path) -> Any:
    """Returns the state in a file. Unlike `torch.load`, this checks every record's checksum."""

    def find(name: str) -> zipfile.ZipInfo:
        # A file that `torch.save` has written again has its records under the file's own name.
        header = archive.getinfo(f"{archive.filelist[0].filename.partition('/')[0]}/{name}")
        is_stored = header.compress_type == zipfile.ZIP_STORED
        if not (is_stored and header.file_size == header.compress_size <= file_size):
            raise zipfile.BadZipFile(f"the header of {header.filename!r} is wrong")
        return header

    def chunks_of(header: zipfile.ZipInfo) -> Iterator[bytes]:
        with _reporting_damage(path), archive.open(header) as record:
            while chunk := record.read(_BYTES_IN_A_READ):
                yield chunk

    def fetch(number: int, location: str) -> Any:
        with _reporting_damage(path):
            header = find(folder.STORAGE_RECORD.format(number))
        storage, filled = _empty(header.file_size), 0
        for chunk in chunks_of(header):
            ctypes.memmove(storage.data_ptr() + filled, chunk, len(chunk))
            filled += len(chunk)
        return _to_device(storage, location)

    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        with _reporting_damage(path):
            archive = zipfile.ZipFile(file)
            pickled = archive.read(find(folder.PICKLE_RECORD))
        return _Unpickler(pickled, fetch).load()
