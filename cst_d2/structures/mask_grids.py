"""A detection's mask is a small map of probabilities over its box. This puts it into the image."""

import cv2
import numpy as np

from cst_d2.structures.masks import Runs


def under_box(mask: np.ndarray, box: np.ndarray, height: int, width: int) -> tuple[tuple[slice, slice], np.ndarray]:
    """The rows and columns of the image that `box` touches, and which of their pixels are the object's."""
    left, top = np.floor(box[:2]).clip(0, (width - 1, height - 1)).astype(int)
    right, bottom = np.ceil(box[2:]).clip((left + 1, top + 1), (width, height)).astype(int)
    x, y = mask.shape[::-1] / np.maximum(box[2:] - box[:2], 1e-6)  # cells of the mask to a pixel
    to_mask = np.array([[x, 0, (left + 0.5 - box[0]) * x - 0.5], [0, y, (top + 0.5 - box[1]) * y - 0.5]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    values = cv2.warpAffine(mask, to_mask, (int(right - left), int(bottom - top)), flags=flags)
    return (slice(top, bottom), slice(left, right)), values >= 128


def encode(mask: np.ndarray, box: np.ndarray, height: int, width: int) -> Runs:
    pixels = np.zeros((height, width), np.uint8, order="F")
    window, inside = under_box(mask, box, height, width)
    pixels[window] = inside
    return Runs.from_pixels(pixels)
