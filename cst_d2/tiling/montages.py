"""Finds the photos in a montage: a regular grid of unrelated pictures, such as the fields of a well plate.

Detecting in each photo is quicker and more accurate than tiles across the borders; see docs/large-images.md.
"""

from itertools import pairwise

import cv2
import numpy as np

# The mismatch of two neighbouring lines of pixels is 0 if their textures are the same, 0.71 for two lines of noise,
# and 1 for a textured and a blank line.
_LEAST_BORDER_MISMATCH = 0.55
_BORDER_OVER_NEARBY = 2  # a border's mismatch is at least so many times that of the lines nearby
_NEARBY = 8  # lines on each side
_BLANK = 0.2  # grey levels; a line with a weaker texture tells nothing
_LEAST_PHOTO_SIDE = 16


def photo_windows(image: np.ndarray, least_side: int) -> np.ndarray:
    """Splits a montage into its photos.

    Args:
        image: (H, W, 3) pixels.
        least_side: The least width and height of a photo.

    Returns:
        The (N, 4) corners of the photos, row after row. An image that is no montage has one window, which covers it.
    """
    columns = _borders(image, least_side)
    rows = _borders(image.swapaxes(0, 1), least_side)
    return np.array([[x1, y1, x2, y2] for y1, y2 in pairwise(rows) for x1, x2 in pairwise(columns)])


def _borders(image: np.ndarray, least_side: int) -> range:
    """Returns the finest even division of the width, with both ends, across which the picture nowhere continues."""
    width = image.shape[1]
    for photo_width in range(max(least_side, _LEAST_PHOTO_SIDE), width // 2 + 1):
        if width % photo_width:
            continue
        verdicts = [_is_border(image, column) for column in range(photo_width, width, photo_width)]
        if True in verdicts and False not in verdicts:
            return range(0, width + 1, photo_width)
    return range(0, width + 1, width)


def _is_border(image: np.ndarray, column: int) -> bool | None:
    """Says whether the texture along `column` is unrelated to that on its left, or gives None if it cannot be told.

    A step in brightness is not enough: a stitched scan has those too, and objects that lie across them.
    """
    band = image[:, column - _NEARBY - 1 : column + _NEARBY + 1].mean(axis=2, dtype=np.float32)
    textures = cv2.blur(np.diff(band, axis=0, prepend=band[:1]), (1, 9))  # each line's smoothed slope, downwards

    # From here on there is a value for each pair of neighbouring lines. The pair at `_NEARBY` is the one in question.
    strengths = np.abs(textures[:, 1:]).mean(axis=0) + np.abs(textures[:, :-1]).mean(axis=0)
    if strengths[_NEARBY] < _BLANK:
        return None
    mismatches = np.abs(np.diff(textures, axis=1)).mean(axis=0) / strengths.clip(min=_BLANK)
    nearby_mismatch = np.median(mismatches[strengths >= _BLANK])
    if mismatches[_NEARBY] < max(_LEAST_BORDER_MISMATCH, _BORDER_OVER_NEARBY * nearby_mismatch):
        return False
    # The edges of a few objects on a blank background also mismatch, but only along a small part of the line.
    usual_step = np.median(np.abs(band[:, _NEARBY + 1] - band[:, _NEARBY]))
    return True if usual_step > 1 else None
