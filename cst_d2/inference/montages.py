"""Finds the photos in a montage: a regular grid of unrelated pictures, such as the fields of a well plate."""

from itertools import pairwise

import cv2
import numpy as np

_UNRELATED = 0.55  # the mismatch of two lines of noise is 0.71, and that of a textured and a blank line 1
_RELATED = 0.5  # of the border's mismatch, at most, for the lines beside it
_BLANK = 0.2  # grey levels
_BESIDE = 8  # pixels


def photo_windows(image: np.ndarray, least: int) -> np.ndarray:
    """(N, 4) corners of the photos in an (H, W, 3) image, each `least` pixels wide and high; or else of all of it."""
    columns, rows = _borders(image, least), _borders(image.swapaxes(0, 1), least)
    return np.array([[x1, y1, x2, y2] for y1, y2 in pairwise(rows) for x1, x2 in pairwise(columns)])


def _borders(image: np.ndarray, least: int) -> range:
    """The most evenly spaced columns, with both ends, across none of which the picture continues."""
    width = image.shape[1]
    for step in (step for step in range(max(least, 16), width // 2 + 1) if width % step == 0):
        verdicts = [_is_border(image, column) for column in range(step, width, step)]
        if any(verdicts) and False not in verdicts:
            return range(0, width + 1, step)
    return range(0, width + 1, width)


def _is_border(image: np.ndarray, column: int) -> bool | None:
    """Whether the texture along `column` is unrelated to that on its left, unlike nearby. None if it cannot be told.

    A step in brightness is not enough: a stitched scan has those too, and objects that lie across them.
    """
    band = image[:, column - _BESIDE - 1 : column + _BESIDE + 1].mean(axis=2, dtype=np.float32)
    slopes = cv2.blur(np.diff(band, axis=0, prepend=band[:1]), (1, 9))
    strengths = np.abs(slopes[:, 1:]).mean(axis=0) + np.abs(slopes[:, :-1]).mean(axis=0)  # of neighbouring columns
    if strengths[_BESIDE] < _BLANK:
        return None
    mismatches = np.abs(np.diff(slopes, axis=1)).mean(axis=0) / strengths.clip(min=_BLANK)
    usual = np.median(mismatches[strengths >= _BLANK])
    if mismatches[_BESIDE] < max(_UNRELATED, usual / _RELATED):
        return False
    return True if np.median(np.abs(band[:, _BESIDE + 1] - band[:, _BESIDE])) > 1 else None  # not a few objects' edges
