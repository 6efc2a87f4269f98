"""Reading and resizing images."""

import logging
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    IMAGELENGTH,
    IMAGEWIDTH,
    PHOTOMETRIC_INTERPRETATION,
    PREFIXES,
    SAMPLESPERPIXEL,
    TiffImageFile,
)

from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import MOST_PIXELS

pillow_heif.register_heif_opener(thumbnails=False)
for library in ("PIL", "tifffile"):  # they raise what matters, and warn of every microscope's private tags
    logging.getLogger(library).addHandler(logging.NullHandler())
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)

HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = HEIF_SUFFIXES | {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".tif", ".tiff", ".webp", ".gif",
    ".jp2", ".j2k", ".avif", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".pcx",
}  # fmt: skip
_RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
UNSUPPORTED_SUFFIXES = _RAW_SUFFIXES | {
    ".czi", ".dcm", ".dicom", ".exr", ".fits", ".hdr", ".jxl", ".lif", ".lsm", ".nd2", ".ndpi", ".psd", ".svg", ".svs",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".mts", ".m2ts", ".3gp", ".flv", ".ogv",
}  # fmt: skip

# From EXIF orientation to the steps that make an image upright: swap the axes, mirror x, mirror y.
TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_UNKNOWN = "the file is empty, damaged or of an unknown kind"
_STRIP = 2**22  # values that are held as floating point at once


class Header(NamedTuple):
    width: int  # of the upright image
    height: int
    orientation: int = 1


class UnreadableImage(UserError):
    """Raised with the library's own error as its cause."""


def read_image(file: str | Path | Image.Image, *, at_least: int | None = None) -> np.ndarray:
    """The upright picture as (H, W, 3) 8-bit RGB.

    With `at_least`, a JPEG is decoded at a half, a quarter or an eighth if that leaves so many pixels on each side.
    """
    if isinstance(file, Image.Image):
        with _decoding(getattr(file, "filename", "") or "The picture"):
            return _pixels(file)
    return read_with_header(file, at_least)[0]


def read_with_header(file: str | Path, at_least: int | None = None) -> tuple[np.ndarray, Header]:
    """What `read_image` and `read_header` give, from one opening of the file."""
    with _decoding(file), _opened(file) as image:
        header = _header(file, image)
        if image is None:
            return _upright(_tiff_pixels(file), header.orientation), header
        if at_least:
            image.draft(None, (at_least, at_least))
        if not _is_deep_png(image):
            return _pixels(image), header
        image.load()  # Pillow names what is wrong with a broken file; OpenCV only prints
        image.close()
        if (pixels := cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise ValueError(_UNKNOWN)
        return _upright(_stretched(pixels[..., 2::-1]), header.orientation), header


def read_header(file: str | Path) -> Header:
    """Size and orientation, without decoding the pixels."""
    with _decoding(file), _opened(file) as image:
        return _header(file, image)


def _header(file: str | Path, image: Image.Image | None) -> Header:
    if image is None:
        width, height, orientation = _tiff_header(file)
    else:
        is_tiff = isinstance(image, TiffImageFile)  # whose `size` is upright in some releases of Pillow only
        width, height = (image.getexif()[tag] for tag in (IMAGEWIDTH, IMAGELENGTH)) if is_tiff else image.size
        orientation = _orientation(image)
    return Header(height, width, orientation) if TURNS[orientation][0] else Header(width, height, orientation)


def is_image(file: Path) -> bool:
    """By its content."""
    with suppress(UnreadableImage):
        return bool(read_header(file))
    return False


@contextmanager
def _decoding(name: str | Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # each decoder has errors of its own
        raise UnreadableImage(f"{name} cannot be read as an image: {error}") from error


@contextmanager
def _opened(file: str | Path) -> Iterator[Image.Image | None]:
    """None for a TIFF that is left to tifffile: Pillow has no mode for it, or would lose bits or bands."""
    if (path := Path(file)).suffix.lower() in _RAW_SUFFIXES:  # Pillow would give the thumbnail of many, as a TIFF
        raise ValueError("a camera's raw files are not read; convert it to PNG, JPEG or TIFF")
    with path.open("rb") as stream:  # given a name, Pillow maps the file and scrambles a rotated grey TIFF
        is_tiff = stream.read(4) in PREFIXES
        try:
            image = Image.open(stream)
        except UnidentifiedImageError:
            if not is_tiff:
                raise ValueError(_UNKNOWN) from None
            image = None
        if math.prod(image.size if image else _tiff_header(file)[:2]) > MOST_PIXELS:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
        if isinstance(image, TiffImageFile) and image.tag_v2.get(SAMPLESPERPIXEL, 1) >= 3:
            is_deep = image.mode in ("RGB", "RGBA") and max(image.tag_v2.get(BITSPERSAMPLE, (8,))) > 8
            image = None if is_deep or image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 1 else image  # 1 is grey
        yield image


@contextmanager
def _first_page(file: str | Path) -> Iterator[Any]:
    import tifffile  # which takes a while to import

    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages or not tiff.pages.first.size:
            raise ValueError(_UNKNOWN)
        yield tiff.pages.first


def _tiff_header(file: str | Path) -> Header:
    """With the width and height as stored."""
    with _first_page(file) as page:
        orientation = page.tags.valueof(ExifTags.Base.Orientation)
        return Header(page.imagewidth, page.imagelength, int(orientation) if orientation in TURNS else 1)


def _tiff_pixels(file: str | Path) -> np.ndarray:
    """The first three bands are red, green and blue; of fewer, the first is grey."""
    with _first_page(file) as page:
        if page.size > 4 * MOST_PIXELS:
            raise ValueError(f"its bands have more than {4 * MOST_PIXELS:,} values")
        # The axes are planes, depth, rows, columns and interleaved bands; the first or the last has length 1.
        bands = page.asarray(squeeze=False, maxworkers=1, buffersize=_STRIP)[:, 0]
    pixels = bands[0] if len(bands) == 1 else np.moveaxis(bands[..., 0], 0, 2)
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    is_rgb = pixels.dtype == np.uint8 and pixels.ndim == 3
    return np.ascontiguousarray(pixels) if is_rgb else _stretched(pixels)


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method decodes the whole image, in search of a late EXIF block that browsers ignore.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except SyntaxError, ValueError, struct.error:  # damaged EXIF does not spoil the pixels
        return 1
    return orientation if orientation in TURNS else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    swap, mirror_x, mirror_y = TURNS[orientation]
    if swap:
        pixels = cv2.transpose(pixels)
    if mirror_x or mirror_y:
        pixels = cv2.flip(pixels, -1 if mirror_x and mirror_y else int(mirror_x))
    return pixels


def _pixels(image: Image.Image) -> np.ndarray:
    orientation = 1 if isinstance(image, TiffImageFile) else _orientation(image)  # Pillow turns a TIFF as it decodes
    if image.mode.startswith(("I", "F")):
        return _upright(_stretched(np.asarray(image)), orientation)
    on_white = image.has_transparency_data and len(set(image.convert("RGBA").getchannel("A").getextrema())) > 1
    image.load()  # which gives a TIFF its upright size
    if (rows := max(1, 4 * _STRIP // image.width)) >= image.height:
        return _upright(_rgb(image, on_white), orientation)
    pixels = np.empty((image.height, image.width, 3), np.uint8)  # converted whole, it would be held up to five times
    for top in range(0, image.height, rows):
        pixels[top : top + rows] = _rgb(image.crop((0, top, image.width, min(top + rows, image.height))), on_white)
    return _upright(pixels, orientation)


def _rgb(image: Image.Image, on_white: bool) -> np.ndarray:
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if on_white:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode == "L":  # faster than Pillow's conversion
        return cv2.cvtColor(np.asarray(image), cv2.COLOR_GRAY2RGB)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _is_deep_png(image: Image.Image) -> bool:
    """In colour, Pillow would keep only the high byte, which leaves 16 levels of a 12-bit camera's 4,096."""
    is_colour = image.format == "PNG" and image.mode in ("RGB", "RGBA")
    return is_colour and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """(H, W) or (H, W, 3) of more than 8 bits to 8-bit RGB: the image's own range becomes 0 to 255 in all channels.

    It works on strips of rows, so that a large image needs little more memory than the result.
    """
    rows = max(1, _STRIP // pixels[0].size)
    starts = range(0, len(pixels), rows)

    def strip(start: int, stop: int, fill: float) -> np.ndarray:
        values = np.array(pixels[start:stop], dtype=np.float32, order="C")
        if pixels.dtype.kind == "f":
            values[~np.isfinite(values)] = fill
        return values

    low = min(float(strip(start, start + rows, math.inf).min()) for start in starts)
    fill = low = low if math.isfinite(low) else 0.0
    high, smooth_low, smooth_high = low, math.inf, -math.inf
    for start in starts:
        above = min(start, 1)
        values = strip(start - above, start + rows + 1, fill)
        smooth = cv2.medianBlur(values, 3)[above : above + rows]
        high = max(high, float(values.max()))
        smooth_low, smooth_high = min(smooth_low, float(smooth.min())), max(smooth_high, float(smooth.max()))
    if 0 < smooth_high - smooth_low < (high - low) / 4:  # hot or dead pixels set the range
        low, high = smooth_low, smooth_high
    scaled = np.empty(pixels.shape, np.uint8)
    for start in starts:
        values = strip(start, start + rows, fill).clip(low, high)
        scaled[start : start + rows] = ((values - low) * (255 / (high - low or 1))).round()
    return cv2.cvtColor(scaled, cv2.COLOR_GRAY2RGB) if scaled.ndim == 2 else scaled


def scaled_size(height: int, width: int, short: int, longest: int) -> tuple[int, int]:
    """Detectron2's rule: the short side becomes `short`, unless the long one would then pass `longest`."""
    if short == 0:
        return height, width
    # In its two steps, because a side that comes out at a half rounds by the last bit.
    sides = [short if side == min(height, width) else short / min(height, width) * side for side in (height, width)]
    height, width = (max(1, int(side * min(1.0, longest / max(sides)) + 0.5)) for side in sides)
    return height, width


def resize(image: np.ndarray, height: int, width: int, *, exact: bool = True) -> np.ndarray:
    """Pillow's bilinear resize, as in Detectron2. Unless `exact`, enlarging may be off by one grey level."""
    if (height, width) == image.shape[:2]:
        return image
    if not exact and height >= image.shape[0] and width >= image.shape[1]:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
