"""Reads the image of a sample, and turns pixels into the tensor that a detector takes."""

import math

import cv2
import numpy as np
import torch

from cst_d2.media.images import read_image
from cst_d2.structures.dataset import Sample
from cst_d2.utils.errors import UserError

_JPEG_REDUCTIONS = (1, 2, 4, 8)  # the factors by which the decoder can shrink an image


def read_sample_image(sample: Sample, at_least: int | None = None) -> np.ndarray:
    """Reads a sample's image, and checks that it has the size that the sample's labels refer to.

    Args:
        sample: Names the file and states its size.
        at_least: Lets a JPEG be decoded at a reduced size, if that leaves so many pixels on each side.

    Returns:
        The upright image as (H, W, 3) 8-bit RGB.

    Raises:
        UserError: If the file cannot be read, or has another size.
    """
    image = read_image(sample.file, at_least=at_least)
    sizes = [(math.ceil(sample.height / factor), math.ceil(sample.width / factor)) for factor in _JPEG_REDUCTIONS]
    if image.shape[:2] not in sizes:
        raise UserError(f"{sample.file} is not of its stated size, {sample.width}×{sample.height}")
    return image


def to_tensor(image: np.ndarray, image_format: str) -> torch.Tensor:
    """Turns an (H, W, 3) RGB image into a (3, H, W) tensor whose channels are in the order `image_format`.

    The format is "RGB" or "BGR". The channels of a pixel stay adjacent in memory, as the convolutions prefer.
    """
    if image_format == "BGR":
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    writable = np.require(image, requirements="W")  # PyTorch has no read-only tensors
    return torch.from_numpy(writable).permute(2, 0, 1)
