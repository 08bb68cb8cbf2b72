# SPDX-License-Identifier: Apache-2.0
"""Takes PIL images apart into pixels and metadata, and rebuilds them.

Pillow's own pickle copies the pixels several times, and loses a palette's alpha, edited EXIF data
and most attributes. Pillow is optional, so it is imported only when an image is met.
"""

import functools
import importlib
import io
import mmap
import pickle
import sys
from collections.abc import Callable
from typing import Any

from tensorlease._serialization import pickling
from tensorlease.torch._cache import planes


def is_image(obj: object) -> bool:
    kind = getattr(sys.modules.get("PIL.Image"), "Image", None)
    return kind is not None and issubclass(type(obj), kind)


@functools.cache
def _pillow() -> Any:
    return importlib.import_module("PIL.Image")


@functools.cache
def _basic_attributes() -> frozenset[str]:
    """Returns the names of the attributes that `_rebuild` sets."""
    return frozenset(vars(_pillow().Image())) - {"_exif"}


def reduce(image: Any, wrap_pixels: Callable[[bytes], object]) -> tuple[Any, ...]:
    """Reduces an image to its current frame.

    The result of `wrap_pixels` must unpickle as a buffer and a list. The image may add its
    `PendingPixels` to that list, whose owner must then finish them.
    """
    files = getattr(image, "fp", None), getattr(image, "_fp", None)
    # A GIF counts its frames by reading on, which would undo changes to a loaded image.
    may_be_animated = image.format == "GIF"
    if may_be_animated and getattr(image, "tile", None):
        may_be_animated, _ = image.is_animated, image.n_frames
    # This decodes a lazily opened file, which may change the image's mode, size and info.
    image.load()
    mode, size = image.mode, image.size
    pixels = wrap_pixels(planes.split(image) if planes.suits(mode, size) else image.tobytes())
    palette = None
    if mode in ("P", "PA") and (colors := image.getpalette(None)):
        palette = bytes(colors), image.im.getpalettemode()
    arguments = pixels, mode, size, palette, image.info

    attributes = {
        name: _portable_attribute(image, name, files)
        for name in vars(image)
        if name not in _basic_attributes()
    }
    if type(image) is _pillow().Image and attributes == {"_exif": None}:
        return _rebuild, arguments
    if attributes.get("is_animated", may_be_animated):
        attributes["seek"] = functools.partial(_seek, image.tell())
    # The attributes are set last, so that they may refer to the image.
    return pickling.with_attributes((_rebuild, (*arguments, type(image))), attributes)


class _FileDropper(pickle.Pickler):
    """Copies a value without the files and buffers from which an image was decoded.

    The copy has the same images as the value, and the `BytesIO`s that are not among `files`.
    """

    def __init__(self, files: tuple[object, ...], pixels_type: type) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output)
        self._files, self._dropped_types = files, (io.IOBase, mmap.mmap, pixels_type)
        self._images: list[object] = []

    def persistent_id(self, obj: object) -> int | None:
        if not is_image(obj):
            return None
        self._images.append(obj)
        return len(self._images) - 1

    def reducer_override(self, obj: object) -> Any:
        is_dropped = issubclass(type(obj), self._dropped_types) and type(obj) is not io.BytesIO
        if is_dropped or any(obj is file for file in self._files):
            return type(None), ()
        return NotImplemented

    def copy(self, value: object) -> object:
        self.dump(value)
        return _ImageFinder(self._output.getvalue(), self._images).load()


class _ImageFinder(pickle.Unpickler):
    def __init__(self, data: bytes, images: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._images = images

    def persistent_load(self, pid: int) -> object:
        return self._images[pid]


def _portable_attribute(image: Any, name: str, files: tuple[object, ...]) -> object:
    """Returns a copy of an attribute without files. This raises what pickle does."""
    value = vars(image)[name]
    if value is None or type(value) in (bool, int, str, bytes):
        return value
    try:
        return _FileDropper(files, type(image.im)).copy(value)
    except TypeError:
        # The plug-in that opened a file keeps its native decoder in a private attribute.
        if image.format is not None and name.startswith("_"):
            return None
        raise


def _seek(cached_frame: int, frame: int) -> None:
    if frame != cached_frame:
        raise ValueError(
            f"cannot seek to frame {frame} of an image from a CachedDataset, which keeps only "
            f"frame {cached_frame}; have the dataset return a list of the frames"
        )


def _rebuild(
    pixels: tuple[Any, list[planes.PendingPixels]],
    mode: str,
    size: tuple[int, int],
    palette: tuple[bytes, str] | None,
    info: dict[Any, Any],
    kind: Any = None,
) -> Any:
    """Returns an image that never writes to the buffer of `pixels`."""
    pillow, (buffer, pending) = _pillow(), pixels
    is_planar = planes.suits(mode, size)
    image = pillow.new(mode, (0, 0) if is_planar else size, None)
    if not is_planar and 0 not in size:
        image.frombytes(buffer)
    if palette is not None:
        image.putpalette(*palette)
    image.info = info
    if kind is not None:
        state = vars(image)
        image = object.__new__(kind)
        vars(image).update(state)
    if is_planar:
        pending.append(planes.PendingPixels(pillow, image, buffer, size))
    return image
