"""The forms in which a program may hand an image to a detector."""

from pathlib import Path

import numpy as np
from PIL import Image

from cst_d2.media.images import read_image
from cst_d2.utils.errors import UserError

ImageInput = str | Path | Image.Image | np.ndarray


def as_pixels(image: ImageInput) -> np.ndarray:
    """Returns the upright (H, W, 3) 8-bit RGB pixels of a file or a Pillow image. An array must be that already."""
    if isinstance(image, str | Path):
        pixels = read_image(Path(image).expanduser())
    elif isinstance(image, Image.Image):
        pixels = read_image(image)
    elif isinstance(image, np.ndarray):
        pixels = image
    else:
        raise UserError(f"An image must be a file, a Pillow image or a NumPy array, not a {type(image).__name__}.")
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise UserError(f"An image array must be (H, W, 3) 8-bit RGB, not {pixels.shape} {pixels.dtype}.")
    return np.ascontiguousarray(pixels)
