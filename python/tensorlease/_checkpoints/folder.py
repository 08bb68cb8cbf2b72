# SPDX-License-Identifier: Apache-2.0
"""The checkpoints in a folder, as FOLDER/NAME/SHARD/KEY.pt in the format of `torch.save`.

That format is a zip archive. Python's zipfile writes it here, so the writer needs neither torch nor
the classes of the trainer's objects.
"""

import contextlib
import fcntl
import os
import re
import struct
import sys
import urllib.parse
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from tensorlease._checkpoints.memory import ALIGNMENT, Snapshot
from tensorlease._checkpoints.names import Key, Shard

PICKLE_RECORD = "data.pkl"
STORAGE_RECORD = "data/{}"
_WHOLE, _PARTIAL = ".pt", ".partial"
# A record's header has a fixed part, the name, the padding with its own header, and 64-bit sizes.
_HEADER_BYTES = 30 + 4 + 20


def directory_of(folder: Path, name: str, shard: Shard) -> Path:
    return folder / re.sub(r"^\.", "%2E", urllib.parse.quote(name, safe="")) / str(shard)


def path_of(directory: Path, key: Key) -> Path:
    return directory / f"{key}{_WHOLE}"


def _names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def _keys_in(directory: Path, suffix: str) -> list[Key]:
    stems = (name.removesuffix(suffix) for name in _names_in(directory) if name.endswith(suffix))
    return sorted(filter(None, map(Key.parse, stems)))


def files_in(directory: Path) -> list[Key]:
    return _keys_in(directory, _WHOLE)


def partial_files_in(directory: Path) -> list[Path]:
    return [directory / f"{key}{_PARTIAL}" for key in _keys_in(directory, _PARTIAL)]


def files_of_sizes(
    directory: Path, is_wanted: Callable[[int], bool]
) -> Iterator[tuple[Shard, Key]]:
    """Yields the files that groups of some sizes have written under the same name."""
    for shard in filter(None, map(Shard.parse, _names_in(directory.parent))):
        if is_wanted(shard.size):
            yield from ((shard, key) for key in files_in(directory.parent / str(shard)))


@contextlib.contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def try_lock(directory: Path) -> Iterator[int | None]:
    """Yields a descriptor with the directory's lock, or None if a writer has that lock."""
    with _opened(directory) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_locked = False
        else:
            is_locked = True
        yield descriptor if is_locked else None


def _sync(directory: Path) -> None:
    with _opened(directory) as descriptor:
        os.fsync(descriptor)


def create(directory: Path) -> None:
    """Makes a directory and its parents, so that they survive a loss of power."""
    if not directory.is_dir():
        create(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync(directory.parent)


def write(directory: Path, key: Key, snapshot: Snapshot) -> None:
    partial = directory / f"{key}{_PARTIAL}"
    try:
        with partial.open("wb") as file:
            _write_archive(file, snapshot)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path_of(directory, key))
    finally:
        partial.unlink(missing_ok=True)
    _sync(directory)


def _write_archive(file: BinaryIO, snapshot: Snapshot) -> None:
    data = memoryview(snapshot.data)  # type: ignore[arg-type]
    *storages, pickled = snapshot.ranges()
    records = {
        PICKLE_RECORD: data[pickled],
        "byteorder": memoryview(sys.byteorder.encode()),
        **{STORAGE_RECORD.format(number): data[where] for number, where in enumerate(storages)},
        "version": memoryview(b"3\n"),
    }
    with zipfile.ZipFile(file, "w") as archive:
        for short_name, content in records.items():
            name = f"archive/{short_name}"
            # Torch pads each header with a field "FB", so that `mmap=True` gives aligned tensors.
            padding = -(file.tell() + _HEADER_BYTES + len(name)) % ALIGNMENT
            header = zipfile.ZipInfo(name)
            header.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(header, "w", force_zip64=True) as record:
                record.write(content)
