"""Lays one picture over another by their local features, and judges whether they show the same there."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import cv2
import numpy as np

from cst_d2.splitting.features import Features, matching_points

_FEWEST_MATCHES = 4  # that agree on a map
_FEWEST_FOR_STRETCH = 20  # matches
_MOST_SCALE, _MOST_STRETCH = 6.0, 2.5  # of one picture against the other, and of one axis against the other
_WINDOW = 9  # pixels a side of the windows in which two pictures are correlated
_FEWEST_WINDOWS = 100  # in a shared region
_FLAT = 0.5  # the variance of a window's grey levels below which it has no texture
_ABOVE_NOISE = 16  # the variance up to which a window counts only in proportion, since noise does not correlate
_LEAST_TEXTURED = 0.15  # the share of the windows that must not be flat. One drawn shape on a plain ground is less
_LEAST_AGREEING = 0.6  # the share of the windows that must correlate
_CORRELATED, _UNCORRELATED = 0.8, 0.6  # the correlation of two windows that agree, and of two that may differ
_MOST_CHANGE = 20  # grey levels by which a spot may differ without being another object
_PANNED_TEXTURE, _PANNED_SHIFT = 0.75, 0.05  # shares of the windows, and of a picture's longer side


class Likeness(IntEnum):
    """How much two images have in common, from least to most."""

    UNRELATED = 0
    SAME_VIEW = 1  # one background from one place, but some object differs: a fixed camera, or boards of one design
    MOVED_VIEW = 2  # likewise, but from another place
    PANNED_VIEW = 3  # likewise, from a clearly other place, and the background is textured nearly all over
    SHARED_PIXELS = 4  # nothing differs where they overlap: copies, crops, tiles, or frames of a still scene


def fit_affine(first: Features, second: Features) -> np.ndarray | None:
    """Finds by RANSAC the (2, 3) affine map from the first picture to the second; None if no plausible one fits."""
    sources, targets, is_mirrored = matching_points(first, second)
    if len(sources) < _FEWEST_MATCHES:
        return None
    # The few matches in a narrow strip fix a shift, a turn and a scale, but no stretch. That fit cannot mirror.
    may_stretch = len(sources) >= _FEWEST_FOR_STRETCH
    estimate: Callable[..., Any] = cv2.estimateAffine2D if may_stretch else cv2.estimateAffinePartial2D
    mirroring = np.array([-1 if is_mirrored else 1, 1], np.float32)
    affine, is_inlier = estimate(sources * mirroring, targets, ransacReprojThreshold=1.5, maxIters=200)
    if affine is None or is_inlier.sum() < _FEWEST_MATCHES or not np.isfinite(affine).all():
        return None
    affine = affine * [*mirroring, 1]
    larger, smaller = np.linalg.svdvals(affine[:, :2])
    is_plausible = smaller > 1 / _MOST_SCALE and larger < min(_MOST_SCALE, _MOST_STRETCH * smaller)
    return affine if is_plausible else None


def compare_pixels(first: np.ndarray, second: np.ndarray, affine: np.ndarray) -> Likeness:
    """Judges the whole region that two pictures share, so that a common logo or time stamp does not relate them.

    Args:
        first: (H, W) grey levels.
        second: Grey levels, of any size.
        affine: The (2, 3) map from the first picture to the second.
    """
    one, other, is_shared = _overlay(first, second, affine)
    if is_shared.sum() < _FEWEST_WINDOWS:
        return Likeness.UNRELATED
    correlation, variance = _local_correlation(one, other)
    correlation, variance = correlation[is_shared], variance[is_shared]
    textured_share = (variance > _FLAT).mean()
    if textured_share < _LEAST_TEXTURED:
        return Likeness.UNRELATED
    if np.average(correlation > _CORRELATED, weights=variance.clip(0, _ABOVE_NOISE)) < _LEAST_AGREEING:
        return Likeness.UNRELATED

    # Brightening may clip, which only a mapping of levels from the original to the copy explains. So both are tried.
    may_differ = correlation < _UNCORRELATED
    one, other = one[is_shared], other[is_shared]
    change = min((_level_gaps(one, other) * may_differ).max(), (_level_gaps(other, one) * may_differ).max())
    brightening = abs(one.mean() - other.mean())  # which clips each colour at another level, as no mapping explains
    if change <= _MOST_CHANGE + brightening / 2:
        return Likeness.SHARED_PIXELS

    first_centre, second_centre = np.array(first.shape[::-1]) / 2, np.array(second.shape[::-1]) / 2
    shift = np.abs(affine @ [*first_centre, 1] - second_centre).max()
    if textured_share >= _PANNED_TEXTURE and shift >= _PANNED_SHIFT * max(second.shape):
        return Likeness.PANNED_VIEW
    return Likeness.MOVED_VIEW if shift > 1 else Likeness.SAME_VIEW


def _overlay(first: np.ndarray, second: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns both pictures, equally blurred, in the coarser one's frame, and where a whole window lies in both."""
    scale = float(np.sqrt(abs(np.linalg.det(affine[:, :2]))))
    if scale < 1:
        first, second, affine, scale = second, first, cv2.invertAffineTransform(affine), 1 / scale
    size = first.shape[1], first.shape[0]
    coarse = cv2.GaussianBlur(first.astype(np.float32), (0, 0), 1)
    fine = cv2.GaussianBlur(second.astype(np.float32), (0, 0), scale)
    warped = cv2.warpAffine(fine, affine, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    covered = cv2.warpAffine(np.ones_like(second), affine, size, flags=cv2.WARP_INVERSE_MAP)
    inner = cv2.erode(covered, np.ones((_WINDOW, _WINDOW), np.uint8), borderValue=0)
    return coarse, warped, inner > 0


def _local_correlation(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns for the window around each pixel the two pictures' correlation, and the lower of their variances."""

    def covariance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        window = _WINDOW, _WINDOW
        return cv2.blur(left * right, window) - cv2.blur(left, window) * cv2.blur(right, window)

    variance, other_variance = covariance(one, one), covariance(other, other)
    correlation = covariance(one, other) / np.sqrt(np.maximum(variance * other_variance, 1e-3))
    return correlation, np.minimum(variance, other_variance)


def _level_gaps(levels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns how far (N,) grey levels are from their targets, once they have been given the targets' histogram."""
    return np.abs(np.interp(levels, np.sort(levels), np.sort(targets)) - targets)
