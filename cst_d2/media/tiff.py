"""What Pillow cannot read of a TIFF: deep colour, many bands, and channels that are stored as pages.

A GeoTIFF's no-data value is black, and does not count towards the range to which deep values are stretched.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags

from cst_d2.media.bit_depth import STRIP_VALUES, as_rgb, stretch
from cst_d2.utils.input_limits import MOST_PIXELS

GDAL_NODATA = 42113
"""The tag in which a GeoTIFF names the value of pixels without a measurement."""

# ImageJ's colours for the channels of a composite: red, green, blue, grey, cyan, magenta and yellow.
_CHANNEL_COLOURS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]], np.float32)


class Tiff:
    """A TIFF file that tifffile has opened. Its pages are numbered from 0. Call `close` when done."""

    def __init__(self, file: Path) -> None:
        import tifffile  # which takes a while to import

        self._file = tifffile.TiffFile(file, _multifile=False)  # OME metadata may name other files
        self._pages: list[Any] = list(self._file.pages)

    def close(self) -> None:
        """Closes the file."""
        self._file.close()

    def frames(self) -> list[list[int]]:
        """Returns the pages of each picture in the file: one page, or one for each channel.

        Smaller copies of a picture, such as a GeoTIFF's overviews, and masks are no pictures of their own.
        """
        joined = [pages for series in self._file.series for pages in _channel_pages(series)]
        is_channel = {number for pages in joined for number in pages}
        single = [
            [number]
            for number, page in enumerate(self._pages)
            if number not in is_channel and (number == 0 or not (page.is_reduced or page.is_mask))
        ]
        return sorted(joined + single)

    def stored_size(self, number: int) -> tuple[int, int]:
        """Returns a page's width and height before it is turned upright. Both are 0 if the file has no picture."""
        if not self._pages or not self._pages[number].size:
            return 0, 0
        return self._pages[number].imagewidth, self._pages[number].imagelength

    def orientation(self, number: int) -> int | None:
        """Returns the value of a page's orientation tag."""
        return self._pages[number].tags.valueof(ExifTags.Base.Orientation)

    def pixels(self, numbers: list[int]) -> np.ndarray:
        """Decodes the pages of one picture as (H, W, 3) uint8 RGB, not yet turned upright.

        The first three bands of a single page are red, green and blue. Of fewer bands, the first is grey.
        """
        pages = [self._pages[number] for number in numbers]
        if sum(page.size for page in pages) > 4 * MOST_PIXELS:
            raise ValueError(f"its bands have more than {4 * MOST_PIXELS:,} values")
        no_data = parse_no_data(pages[0].tags.valueof(GDAL_NODATA))
        if len(pages) > 1:
            channels = np.dstack([_bands(page) for page in pages])
            return _composite(channels if channels.dtype == np.uint8 else stretch(channels, no_data))
        bands = _bands(pages[0])
        if bands.shape[2] < 3:
            return as_rgb(stretch(bands[..., 0], no_data))
        return as_rgb(bands[..., :3] if bands.dtype == np.uint8 else stretch(bands[..., :3], no_data))


def parse_no_data(text: str | None) -> float | None:
    """Returns the number in a `GDAL_NODATA` tag, or None if there is none."""
    try:
        return float(str(text))
    except ValueError:
        return None


def _channel_pages(series: Any) -> list[list[int]]:
    """Returns the page numbers of each moment and depth, if the series has a page for each channel."""
    page_axes, page_grid = series.axes[:-2], series.shape[:-2]
    if not series.axes.endswith("YX") or "C" not in page_axes or math.prod(page_grid) != len(series):
        return []
    missing = -1
    numbers = np.reshape([missing if page is None else page.index for page in series], page_grid)
    channels_last = np.moveaxis(numbers, page_axes.index("C"), -1)
    frames = channels_last.reshape(-1, channels_last.shape[-1]).tolist()
    present = ([number for number in pages if number != missing] for pages in frames)
    return [pages for pages in present if pages]


def _bands(page: Any) -> np.ndarray:
    """Returns a page's values as (H, W, bands)."""
    # The axes are planes, depth, rows, columns and interleaved bands. The first or the last has length 1.
    planes = page.asarray(squeeze=False, maxworkers=1, buffersize=STRIP_VALUES)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)


def _composite(channels: np.ndarray) -> np.ndarray:
    """Mixes (H, W, C) uint8 into RGB. Each of red, green and blue is the mean of the channels that have it."""
    colours = np.resize(_CHANNEL_COLOURS, (channels.shape[2], 3))
    weights = colours / np.maximum(colours.sum(axis=0), 1)
    rgb = np.empty((*channels.shape[:2], 3), np.uint8)
    rows = max(1, STRIP_VALUES // channels[0].size)
    for top in range(0, len(channels), rows):
        rgb[top : top + rows] = (channels[top : top + rows] @ weights).round()
    return rgb
