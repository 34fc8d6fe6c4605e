"""Photos and calibration images as square RGB bytes. Needs NumPy and pillow, and no torch."""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin

from fheaccel.api.legend import Pictures
from fheaccel.core.errors import InputError
from fheaccel.models._patterns import SIDE as SIDE
from fheaccel.models._patterns import generate

__all__ = ["SAMPLE_PHOTO", "calibration_images", "load_folder", "load_image"]

SAMPLE_PHOTO = Path(__file__).parent / "assets" / "cat.jpg"

_Shrink = Callable[[Image.Image], Image.Image]

_SUFFIXES = (".png", ".jpg", ".jpeg")
_MAX_PIXELS = 1 << 30  # decoded, at 4 bytes each
_STRIP_ROWS = 256
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error)


def load_image(path: str | os.PathLike[str], side: int = SIDE) -> NDArray[np.uint8]:
    """The central square of a PNG or JPEG, upright and over white, as side x side x 3 bytes.

    Raises FheError if the file is missing, is of another format or is damaged.
    """
    return read(path, lambda image: _shrink(image, side), side)


def read(path: str | os.PathLike[str], shrink: _Shrink, side: int) -> NDArray[np.uint8]:
    """A PNG or JPEG, upright, once `shrink` has made it about `side` pixels wide."""
    try:
        with open(path, "rb") as file:
            return _decode(file, path, shrink, side)
    except OSError as error:
        raise InputError(
            f"cannot open the image {path}: {error.strerror}; "
            "give the path of a readable PNG or JPEG file"
        ) from error


def load_folder(folder: str | os.PathLike[str], side: int = SIDE) -> NDArray[np.uint8]:
    """Every PNG and JPEG under `folder`, hidden ones apart, in name order, loaded and stacked.

    Raises FheError if there is none, or if one is unreadable.
    """
    root = Path(folder)
    if not os.path.isdir(root):
        raise InputError(f"{folder} is not a folder; give a folder of PNG or JPEG images")
    paths = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
    ]
    if not paths:
        raise InputError(f"found no .png, .jpg or .jpeg file in {folder}; put some images there")
    return np.stack([load_image(path, side) for path in paths])


def calibration_images() -> NDArray[np.uint8]:
    """Generated images that drive a network about as hard as any input will: N x 32 x 32 x 3.

    They are the same on every call, so the ranges found with them reveal nothing about an input.
    """
    with Image.open(SAMPLE_PHOTO) as photo:
        return generate(photo.convert("RGB"))


def as_imagenet(side: int) -> Pictures:
    """With ImageNet's statistics, which most networks take."""
    return Pictures(side, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def standardise(pixels: NDArray[np.uint8 | np.float32], pictures: Pictures) -> NDArray[np.float32]:
    """N x side x side x 3 bytes as a network's input, N x 3 x side x side."""
    mean, deviation = (np.array(x, np.float32) for x in (pictures.mean, pictures.deviation))
    scaled = (pixels / np.float32(255) - mean) / deviation
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def _decode(
    file: BinaryIO, path: str | os.PathLike[str], shrink: _Shrink, side: int
) -> NDArray[np.uint8]:
    # Image.open refuses a 200-megapixel phone photo, and only a global setting would lift that.
    reader: type[PngImagePlugin.PngImageFile | JpegImagePlugin.JpegImageFile]
    signature = file.read(4)
    if signature == b"\x89PNG":
        reader = PngImagePlugin.PngImageFile
    elif signature.startswith(b"\xff\xd8"):
        reader = JpegImagePlugin.JpegImageFile
    else:
        raise InputError(f"{path} is not a PNG or JPEG image; convert it to one of them")
    try:
        file.seek(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # pillow warns of odd metadata, which is not needed
            image = reader(file)
            image.draft(None, (8 * side, 8 * side))  # a JPEG decodes at down to 1/8 of its size
            if image.width * image.height > _MAX_PIXELS:
                raise MemoryError
            small = shrink(image)
            small.getexif()[ExifTags.Base.Orientation] = _orientation(image)
            return np.array(ImageOps.exif_transpose(small), dtype=np.uint8)
    except MemoryError as error:
        raise InputError(f"{path} is too large to decode in memory; scale it down") from error
    except _DECODING_ERRORS as error:
        raise InputError(
            f"the image {path} is damaged or incomplete ({error}); copy or export it again"
        ) from error


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except _DECODING_ERRORS:
        return 1  # broken EXIF data leaves the pixels usable
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _shrink(image: Image.Image, side: int) -> Image.Image:
    """Crop and resize a strip at a time, so that a huge image is never copied whole."""
    square = min(image.size)
    left, top = (image.width - square) // 2, (image.height - square) // 2
    narrow = Image.new("RGB", (side, square))
    for row in range(0, square, _STRIP_ROWS):
        rows = min(_STRIP_ROWS, square - row)
        strip = over_white(image.crop((left, top + row, left + square, top + row + rows)))
        narrow.paste(strip.resize((side, rows), Image.Resampling.BICUBIC), (0, row))
    return narrow.resize((side, side), Image.Resampling.BICUBIC)


def over_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # 16-bit grey, which pillow's convert would clip at 255 instead of scaling
        levels = np.asarray(image)
        grey = np.where(levels == image.info.get("transparency", -1), 255, levels >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
