"""Reading and resizing images."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from cst_d2.errors import UserError


def read_image(file: str | Path) -> np.ndarray:
    """The upright picture as (H, W, 3) 8-bit RGB."""
    try:
        with Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read as an image: {error}") from error


def scaled_size(height: int, width: int, short: int, longest: int) -> tuple[int, int]:
    """Detectron2's rule: the short side becomes `short`, unless the long one would then pass `longest`."""
    if short == 0:
        return height, width
    scale = min(short / min(height, width), longest / max(height, width))
    return max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5))


def resize(image: np.ndarray, height: int, width: int, *, exact: bool = True) -> np.ndarray:
    """Pillow's bilinear resize, as in Detectron2. Unless `exact`, enlarging may be off by one grey level."""
    if (height, width) == image.shape[:2]:
        return image
    if not exact and height >= image.shape[0] and width >= image.shape[1]:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
