"""Puts a detection's mask, which is a small grid of probabilities over its box, into the image."""

import cv2
import numpy as np

from cst_d2.structures.masks import Runs


def under_box(mask: np.ndarray, box: np.ndarray, height: int, width: int) -> tuple[tuple[slice, slice], np.ndarray]:
    """Resamples a mask to the pixels that its box touches.

    Args:
        mask: (S, S) uint8, 255 times the probability.
        box: (4,) corners in pixels.
        height: The image's height.
        width: The image's width.

    Returns:
        The rows and columns of the image that the box touches, and booleans for which of their pixels are the object's.
    """
    left, top = np.floor(box[:2]).clip(0, (width - 1, height - 1)).astype(int)
    right, bottom = np.ceil(box[2:]).clip((left + 1, top + 1), (width, height)).astype(int)
    box_size = np.maximum(box[2:] - box[:2], 1e-6)
    scale_x, scale_y = mask.shape[::-1] / box_size  # cells of the mask to a pixel
    # From the centre of a pixel in the window to its place among the centres of the mask's cells.
    shift_x = (left + 0.5 - box[0]) * scale_x - 0.5
    shift_y = (top + 0.5 - box[1]) * scale_y - 0.5
    window_to_mask = np.array([[scale_x, 0, shift_x], [0, scale_y, shift_y]])
    window_size = int(right - left), int(bottom - top)
    values = cv2.warpAffine(mask, window_to_mask, window_size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return (slice(top, bottom), slice(left, right)), values >= 128


def encode(mask: np.ndarray, box: np.ndarray, height: int, width: int) -> Runs:
    """Returns a mask as a run-length code of the whole image. The arguments are those of `under_box`."""
    pixels = np.zeros((height, width), np.uint8, order="F")
    window, inside = under_box(mask, box, height, width)
    pixels[window] = inside
    return Runs.from_pixels(pixels)
