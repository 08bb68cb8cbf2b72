# SPDX-License-Identifier: Apache-2.0
"""Takes PIL images apart into pixels and metadata, and rebuilds them.

Pillow's own pickle copies the pixels several times, and loses a palette's alpha, edited EXIF data
and most attributes. Pillow is optional, so it is imported only when an image is met.
"""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from tensorlease._serialization.transport import Reduction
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


def reduce(image: Any, wrap_pixels: Callable[[bytes], object]) -> Reduction:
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
        name: _without_files(value, files)
        for name, value in vars(image).items()
        if name not in _basic_attributes()
    }
    if type(image) is _pillow().Image and attributes == {"_exif": None}:
        return _rebuild, arguments
    if attributes.get("is_animated", may_be_animated):
        attributes["seek"] = functools.partial(_seek, image.tell())
    return _rebuild, (*arguments, type(image), attributes)


class _FileDropper(pickle.Pickler):
    """Pickles None in place of each file, but keeps the `BytesIO`s that are not among `files`."""

    def __init__(self, output: io.BytesIO, files: tuple[object, ...]) -> None:
        super().__init__(output)
        self._files = files

    def reducer_override(self, obj: object) -> Any:
        is_file = issubclass(type(obj), io.IOBase) and type(obj) is not io.BytesIO
        if is_file or any(obj is file for file in self._files):
            return type(None), ()
        return NotImplemented


def _without_files(value: object, files: tuple[object, ...]) -> object:
    """Returns a copy of an attribute, or None for what cannot be pickled, such as a decoder."""
    if value is None or type(value) in (bool, int, str, bytes):
        return value
    output = io.BytesIO()
    try:
        _FileDropper(output, files).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return pickle.loads(output.getvalue())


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
    attributes: dict[str, object] | None = None,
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
        state = vars(image) | (attributes or {})
        image = object.__new__(kind)
        vars(image).update(state)
    if is_planar:
        pending.append(planes.PendingPixels(pillow, image, buffer, size))
    return image
