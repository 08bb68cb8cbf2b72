# SPDX-License-Identifier: Apache-2.0
"""Stores a large RGB image as three planes, and reads only the part that a transform needs.

Pillow merges planes faster than it pads interleaved pixels to its own four bytes. Most transforms
begin with a crop, so the whole image is merged only when something else asks for it.
"""

import threading
import weakref
from types import MethodType
from typing import Any

from tensorlease._signals import signal_safe

# For a smaller image, putting the copy off takes longer than making it.
_FEWEST_PIXELS = 128 * 128


def suits(mode: str, size: tuple[int, int]) -> bool:
    return mode == "RGB" and size[0] * size[1] >= _FEWEST_PIXELS


def split(image: Any) -> bytes:
    """Returns the planes and a spare row, since Pillow maps even a crop's last row in full."""
    return b"".join([*(image.tobytes("raw", band) for band in "RGB"), bytes(image.width)])


def _restore_methods(image: Any) -> None:
    for name in "load", "crop", "frombytes":
        vars(image).pop(name, None)


class PendingPixels:
    """Stands for the pixels of an image until their first use, which copies them from the planes.

    Pillow calls `load` before it uses an image's pixels, because it opens files lazily. So a few
    methods are replaced on the instance until then, and the image keeps its exact class.
    """

    def __init__(self, pillow: Any, image: Any, planes: Any, size: tuple[int, int]) -> None:
        self._pillow, self._planes, self._size = pillow, planes, size
        self._image, self._filling = weakref.ref(image), threading.Lock()
        image.im, image._size = self, size
        # Like bound methods, these keep the image alive.
        image.load, image.crop = MethodType(self._load, image), MethodType(self._crop, image)
        image.frombytes = MethodType(self._frombytes, image)
        self._kept_image = image

    def finish(self) -> None:
        """Makes the image an ordinary one, unless nothing refers to it any more."""
        _restore_methods(self._kept_image)
        self._kept_image = None
        if (image := self._image()) is not None:
            self._fill(image)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fill(self._image()).im, name)

    def _load(self, image: Any) -> Any:
        return self._fill(image).load()

    def _frombytes(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        return self._fill(image).frombytes(*args, **kwargs)

    def _crop(self, image: Any, box: Any = None) -> Any:
        is_usual = type(image).crop is self._pillow.Image.crop and self._contains(box)
        if is_usual and self._is_pending(image):
            return image._new(self._merge(*box))
        return self._fill(image).crop(box)

    def _contains(self, box: Any) -> bool:
        if type(box) not in (tuple, list) or [*map(type, box)] != [int] * 4:
            return False
        left, top, right, bottom = box
        return bool(0 <= left < right <= self._size[0] and 0 <= top < bottom <= self._size[1])

    def _is_pending(self, image: Any) -> bool:
        """Closing the image, or giving it other pixels, also replaces this object."""
        return any(value is self for value in [*vars(image).values()])

    def _fill(self, image: Any) -> Any:
        # A second thread must not replace pixels on which the first has drawn.
        with signal_safe(self._filling):
            if self._is_pending(image):
                image.im = self._merge(0, 0, *self._size)
        _restore_methods(image)
        return image

    def _merge(self, left: int, top: int, right: int, bottom: int) -> Any:
        # `Image.frombuffer` and `Image.merge` wrap these calls, and would double a crop's time.
        core, (width, height) = self._pillow.core, self._size
        size, start, area = (right - left, bottom - top), top * width + left, width * height
        bands = [
            core.map_buffer(self._planes, size, "raw", offset, ("L", width, 1))
            for offset in (start, start + area, start + 2 * area)
        ]
        return core.merge("RGB", *bands)
