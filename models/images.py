"""Images for the CIFAR-10 networks. Needs NumPy and pillow, and no torch."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fheaccel.models.patterns import SIDE as SIDE
from fheaccel.models.patterns import generate
from fheaccel.pipelines import photos

__all__ = ["SAMPLE_PHOTO", "calibration_images", "load_folder", "load_image"]

SAMPLE_PHOTO = Path(__file__).parent / "assets" / "cat.jpg"


def load_image(path: str | os.PathLike[str], side: int = SIDE) -> NDArray[np.uint8]:
    """Reads the central square of an image, upright and over white.

    Args:
        path: Of a file in any format that Pillow reads.
        side: The pixels along each side.

    Returns:
        side x side x 3 bytes.

    Raises:
        FheError: If the file is missing, damaged or of another format.
    """
    return photos.square(path, side)


def load_folder(folder: str | os.PathLike[str], side: int = SIDE) -> NDArray[np.uint8]:
    """Reads every image under a folder, hidden ones apart. Warns of the files that it leaves out.

    Args:
        folder: Its path.
        side: The pixels along each side.

    Returns:
        N x side x side x 3 bytes, in the order of the files' names.

    Raises:
        FheError: If there is no image, or one is unreadable.
    """
    found = photos.Folder.of(folder)
    if found.others:
        warnings.warn(found.omission(), stacklevel=2)
    return found.load(side)


def calibration_images() -> NDArray[np.uint8]:
    """Generated images that drive a network about as hard as any input will.

    They are the same on every call, so the ranges found with them reveal nothing about an input.

    Returns:
        N x 32 x 32 x 3 bytes.
    """
    with Image.open(SAMPLE_PHOTO) as photo:
        return generate(photo.convert("RGB"))
