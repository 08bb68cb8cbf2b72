# SPDX-License-Identifier: Apache-2.0
"""Tests `CachedDataset` with Pillow's images and torchvision's datasets and tensors."""

import dataclasses
import io
import pickle
import random
import re
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loading
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw, ImageOps, ImageSequence
from support import WAIT_LIMIT, run
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from tensorlease._torch import compat
from tensorlease.torch import CachedDataset, DataLoader
from tensorlease.torch._cache.planes import PendingPixels

pytestmark = loading.more_workers_than_cores

SMALL, LARGE = (13, 7), (301, 203)


@dataclasses.dataclass
class Photo:
    views: dict


def noise(mode, size=SMALL, seed=0):
    length = len(Image.new(mode, size).tobytes())
    return Image.frombytes(mode, size, random.Random(seed).randbytes(length))


def miss_and_hit(load):
    cached = CachedDataset(loading.Mapped(lambda _: load(), 1))
    results = cached[0], cached[0]
    assert cached.cache.stats().hits == 1
    return results


def test_pillow_has_the_private_members_that_are_declared():
    file = io.BytesIO()
    noise("L").save(file, "GIF")
    with Image.open(file) as image:
        assert [name for name in compat.PILLOW_MEMBERS.split() if not hasattr(image, name)] == []


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_comes_back_equal(mode):
    images = [noise(mode, SMALL), noise(mode, LARGE), Image.new(mode, (0, 3))]
    for result in miss_and_hit(lambda: images):
        assert result == images


def test_an_rgb_pixel_takes_three_bytes():
    cached = CachedDataset([noise("RGB", LARGE)])
    cached[0]
    assert 0 < cached.cache.stats().bytes - 3 * LARGE[0] * LARGE[1] < 5000


def test_an_image_is_stored_as_pixels_without_numpy(monkeypatch):
    image = noise("RGB", LARGE)
    monkeypatch.setitem(sys.modules, "numpy", None)
    assert miss_and_hit(lambda: image) == (image, image)


def test_palettes_transparency_exif_and_attributes_are_kept_at_any_depth():
    alpha, keyed = noise("P"), noise("P")
    alpha.putpalette(random.Random(1).randbytes(1024), "RGBA")
    keyed.putpalette(random.Random(2).randbytes(768))
    keyed.info["transparency"] = keyed.getpixel((0, 0))
    keyed.getexif()[ExifTags.Base.Orientation] = 6
    keyed.source = "camera"
    for result in miss_and_hit(lambda: Photo({"all": [alpha, keyed, alpha]})):
        first, second, third = result.views["all"]
        assert first is third and second.source == "camera"
        assert first.convert("RGBA") == alpha.copy().convert("RGBA")
        assert second.convert("RGBA") == keyed.copy().convert("RGBA")
        assert ImageOps.exif_transpose(second).size == SMALL[::-1]


def test_an_image_in_an_attribute_is_kept_like_any_other():
    photo, mask = noise("RGB", LARGE), noise("P")
    mask.putpalette(random.Random(1).randbytes(1024), "RGBA")
    photo.layers, mask.photo = {"mask": mask}, photo
    for result, same_mask in miss_and_hit(lambda: (photo, mask)):
        assert result == photo and result.layers["mask"] is same_mask and same_mask.photo is result
        assert same_mask.convert("RGBA") == mask.copy().convert("RGBA")


@pytest.mark.parametrize("value", [{"label": 3, "function": lambda: 0}, [threading.Lock()]])
@pytest.mark.parametrize(("kind", "name"), [(None, "meta"), (None, "_meta"), ("PNG", "meta")])
def test_an_attribute_that_cannot_be_pickled_is_refused(kind, name, value):
    image, file = noise("L"), io.BytesIO()
    if kind:
        image.save(file, kind)
        image = Image.open(file)
    setattr(image, name, value)
    with pytest.raises(TypeError, match="sample 0 of list, because it cannot be pickled"):
        CachedDataset([image])[0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP", "PPM"])
@pytest.mark.parametrize("is_on_disk", [True, False])
def test_a_lazily_opened_file_is_decoded_once(kind, is_on_disk, tmp_path):
    path, exif = tmp_path / "image", Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "maker"
    noise("RGB", LARGE).save(path, kind, exif=exif)
    opened = []

    def load():
        opened.append(Image.open(path if is_on_disk else io.BytesIO(path.read_bytes())))
        return opened[-1]

    with load() as expected:
        expected.load()
        for result in miss_and_hit(load):
            assert result == expected and result.format == kind
            assert result.filename == expected.filename and result.getexif() == expected.getexif()
            assert ImageOps.exif_transpose(result) == ImageOps.exif_transpose(expected)
            result.save(io.BytesIO(), kind)
            result.close()
    assert len(opened) == 2
    opened[1].close()


@pytest.mark.parametrize("kind", ["GIF", "PNG", "TIFF"])
def test_the_other_frames_of_an_animation_are_refused(kind):
    file = io.BytesIO()
    noise("L").save(file, kind, save_all=True, append_images=[noise("L", seed=1)])
    for result in miss_and_hit(lambda: Image.open(file)):
        assert result.convert("L").tobytes() == noise("L").tobytes()
        with pytest.raises(ValueError, match=r"cannot seek to frame 1 .* keeps only frame 0"):
            list(ImageSequence.Iterator(result))


def test_a_gif_of_one_frame_is_no_animation():
    file = io.BytesIO()
    noise("L").save(file, "GIF")
    for result in miss_and_hit(lambda: Image.open(file)):
        frames = list(ImageSequence.Iterator(result))
        assert (result.is_animated, result.n_frames, len(frames)) == (False, 1, 1)


def test_a_damaged_file_raises_pillows_error():
    file = io.BytesIO()
    noise("RGB", LARGE).save(file, "JPEG")
    with pytest.raises(OSError, match="truncated"):
        CachedDataset([Image.open(io.BytesIO(file.getvalue()[:2000]))])[0]


@pytest.mark.parametrize(("mode", "size"), [("RGB", SMALL), ("RGB", LARGE), ("L", LARGE)])
def test_drawing_on_an_image_changes_neither_the_cache_nor_the_dataset(mode, size):
    def draw(image):
        before = image.copy()
        image.load()[0, 0] = 0
        image.paste(0, (1, 1, 5, 5))
        image.info["drawn"] = True
        return before

    cached = CachedDataset([noise(mode, size)], draw)
    assert [cached[0], cached[0], cached[0], cached.dataset[0]] == [noise(mode, size)] * 4


def _overwrite(image):
    image.frombytes(bytes(3 * LARGE[0] * LARGE[1]))
    return image


def _draw_and_crop(image):
    crop = image.crop
    ImageDraw.Draw(image).line((0, 0, 9, 9), "red")
    return crop((0, 0, 9, 9))


def _paste_elsewhere(image):
    canvas = Image.new("RGB", SMALL)
    canvas.paste(image)
    return canvas


BOXES = (3, 5, 50, 60), (300, 202, *LARGE), (0, 0, *LARGE), (-2, 0, 9, 999), (0.6, 1, 9.5, 9), None
USES = {
    "crops": lambda image: [image.crop(box) for box in BOXES],
    "an empty crop": lambda image: image.crop((4, 4, 4, 9)),
    "a crop and the image": lambda image: (image.crop([1, 1, 9, 9]), image),
    "class": lambda image: (type(image), image.mode, image.size, image.info),
    "array": lambda image: np.asarray(image).tobytes(),
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "resize": lambda image: image.resize(SMALL),
    "alpha in place": lambda image: (image.putalpha(7), image),
    "thumbnail in place": lambda image: (image.thumbnail(SMALL), image),
    "core image": lambda image: image.im.getpixel((5, 5)),
    "overwrite": _overwrite,
    "draw and crop": _draw_and_crop,
    "paste elsewhere": _paste_elsewhere,
}


@pytest.mark.parametrize("use", USES)
def test_a_transform_cannot_tell_that_pixels_are_copied_late(use):
    image = noise("RGB", LARGE)
    image.info["dpi"] = 72, 72
    cached = CachedDataset([image], USES[use])
    assert [cached[0], cached[0], cached[0]] == [USES[use](image.copy())] * 3


def test_threads_that_draw_on_one_image_lose_nothing(monkeypatch):
    def merge_slowly(*arguments):
        time.sleep(next(delays))
        return merge(*arguments)

    def draw(image):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda x: image.paste(0, (x, 0, x + 1, 1)), (0, 1), timeout=WAIT_LIMIT))
        return image.getpixel((0, 0)), image.getpixel((1, 0))

    merge, delays = PendingPixels._merge, iter([0.05, 0.1])
    monkeypatch.setattr(PendingPixels, "_merge", merge_slowly)
    assert CachedDataset([noise("RGB", LARGE)], draw)[0] == ((0, 0, 0), (0, 0, 0))


def test_a_method_keeps_its_image_after_the_transform():
    crop = CachedDataset([noise("RGB", LARGE)], lambda image: image.crop)[0]
    assert crop(BOXES[0]) == noise("RGB", LARGE).crop(BOXES[0])


def test_an_image_that_is_only_cropped_is_not_copied_whole(monkeypatch):
    merge, boxes = PendingPixels._merge, []
    monkeypatch.setattr(
        PendingPixels, "_merge", lambda self, *box: boxes.append(box) or merge(self, *box)
    )
    CachedDataset([noise("RGB", LARGE)], lambda image: image.crop(BOXES[0]))[0]
    assert boxes == [BOXES[0]]


def test_an_image_that_outlives_the_transform_is_an_ordinary_one():
    image, kept = noise("RGB", LARGE), []
    cached = CachedDataset([image], kept.append, name=uuid.uuid4().hex)
    cached[0], cached[0]
    domain = cached.cache.domain
    cached.cache.clear()
    assert domain.stats().held.bytes < LARGE[0] * LARGE[1]
    assert vars(kept[1]).keys() == vars(image).keys() and kept == [image, image]


def test_torchvisions_tensors_keep_their_classes_and_attributes():
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(4, 5))
    sample = {"image": tv_tensors.Image(torch.rand(3, 4, 5)), "boxes": boxes}
    for result in miss_and_hit(lambda: sample):
        loading.assert_same(result, sample)
        assert (result["boxes"].format, result["boxes"].canvas_size) == (boxes.format, (4, 5))


@pytest.fixture
def photos(tmp_path):
    for index in range(8):
        folder = tmp_path / "photos" / str(index % 2)
        folder.mkdir(parents=True, exist_ok=True)
        noise("RGB", LARGE, index).save(folder / f"{index}.jpg")
    return tmp_path / "photos"


def test_the_programs_of_the_guide_print_what_it_says(photos, monkeypatch, capfd):
    guide = (Path(__file__).parents[3] / "docs/guides/caching.md").read_text()
    program = "".join(re.findall(r"(?ms)^```python\n(.*?)^```", guide))
    program = program.replace('"server"', f'"test-{uuid.uuid4().hex}"')
    monkeypatch.chdir(photos.parent)
    run(exec, program, {"__name__": "__main__"})
    assert capfd.readouterr().out.splitlines() == re.findall(r"prints `(.*?)`", guide) != []


def test_epochs_of_random_crops_equal_those_of_the_stock_dataset(photos):
    augment = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.PILToTensor()])

    def two_epochs(dataset):
        torch.manual_seed(0)
        loader = DataLoader(dataset, batch_size=4, num_workers=2)
        return [list(loader), list(loader)]

    cached = CachedDataset(datasets.ImageFolder(photos), augment)
    first, second = two_epochs(cached)
    loading.assert_same([first, second], two_epochs(datasets.ImageFolder(photos, augment)))
    assert not torch.equal(first[0][0], second[0][0]) and cached.cache.stats().hits == 8
