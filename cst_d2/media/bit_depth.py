"""Brings images of 16 bits or of floating point to 8-bit RGB."""

import math

import cv2
import numpy as np

STRIP_VALUES = 2**22
"""How many values are converted at once, so that a large image needs little more memory than the result."""


def stretch(pixels: np.ndarray, no_data: float | None = None) -> np.ndarray:
    """Maps an image's own range of values to 0 to 255, with one range for all its channels.

    Args:
        pixels: (H, W) or (H, W, C), of any numeric type.
        no_data: A value that marks pixels without a measurement. Those become 0, as NaN and infinity do.

    Returns:
        uint8 of the same shape.
    """
    rows = max(1, STRIP_VALUES // pixels[0].size)
    tops = range(0, len(pixels), rows)

    def strip(top: int, bottom: int, fill: float) -> np.ndarray:
        values = np.array(pixels[top:bottom], dtype=np.float32, order="C")
        if no_data is not None:
            values[values == np.float32(no_data)] = fill
        if pixels.dtype.kind == "f":
            values[~np.isfinite(values)] = fill
        return values

    darkest = min(float(strip(top, top + rows, math.inf).min()) for top in tops)
    if darkest == math.inf:  # no pixel has a value
        darkest = 0.0

    brightest, smooth_darkest, smooth_brightest = darkest, math.inf, -math.inf
    for top in tops:
        rows_above = min(top, 1)  # the median filter needs one row on each side of the strip
        values = strip(top - rows_above, top + rows + 1, darkest)
        smooth = cv2.medianBlur(values, 3)[rows_above : rows_above + rows]
        brightest = max(brightest, float(values.max()))
        smooth_darkest = min(smooth_darkest, float(smooth.min()))
        smooth_brightest = max(smooth_brightest, float(smooth.max()))
    has_hot_or_dead_pixels = 0 < smooth_brightest - smooth_darkest < (brightest - darkest) / 4
    low, high = (smooth_darkest, smooth_brightest) if has_hot_or_dead_pixels else (darkest, brightest)

    stretched = np.empty(pixels.shape, np.uint8)
    for top in tops:
        values = strip(top, top + rows, darkest).clip(low, high)
        stretched[top : top + rows] = ((values - low) * (255 / (high - low or 1))).round()
    return stretched


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Returns (H, W) grey or (H, W, 3) colour uint8 pixels as a contiguous (H, W, 3) array."""
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else np.ascontiguousarray(pixels)
