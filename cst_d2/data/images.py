"""Reading and resizing images."""

import logging
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import MOST_PIXELS

logging.getLogger("PIL").addHandler(logging.NullHandler())  # what it logs, it also raises
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # it warns of every microscope's private TIFF tags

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
    with _decoding(file), _opened(file) as image:
        if image is None:
            return _stretched(_deep_colour(file))
        if at_least:
            image.draft(None, (at_least, at_least))
        if not _has_deep_colour(image):
            return _pixels(image)
        orientation = _pending_orientation(image)
        image.load()  # Pillow names what is wrong with a broken file; OpenCV only prints
        return _upright(_stretched(_deep_colour(file)), orientation)


def read_header(file: str | Path, *, decode: bool = False) -> Header:
    """Size and orientation. With `decode`, also makes sure that the pixels can be read."""
    with _decoding(file), _opened(file) as image:
        if image is None:
            height, width = _deep_colour(file).shape[:2]
            return Header(width, height)
        orientation = _orientation(image)
        is_tiff = isinstance(image, TiffImageFile)  # whose `size` is upright in some releases of Pillow only
        width, height = (image.getexif()[tag] for tag in (IMAGEWIDTH, IMAGELENGTH)) if is_tiff else image.size
        if decode and _has_deep_colour(image):
            read_image(file)
        elif decode:
            image.draft(None, (1, 1))  # a JPEG is then read to its end, but computed at an eighth of its size
            image.load()
    return Header(height, width, orientation) if TURNS[orientation][0] else Header(width, height, orientation)


@contextmanager
def _decoding(name: str | Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (OSError, ValueError, SyntaxError, EOFError, struct.error, cv2.error, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"{name} cannot be read as an image: {error}") from error


@contextmanager
def _opened(file: str | Path) -> Iterator[Image.Image | None]:
    """None for a TIFF that Pillow has no mode for, such as colour in floating point."""
    with Path(file).open("rb") as stream:  # given a name, Pillow maps the file and scrambles a rotated grey TIFF
        try:
            image = Image.open(stream)
        except UnidentifiedImageError:
            if Path(file).suffix.lower() not in (".tif", ".tiff"):
                raise ValueError(_UNKNOWN) from None
            image = None
        if math.prod(image.size if image else _tiff_size(stream)) > MOST_PIXELS:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
        yield image


def _tiff_size(stream: BinaryIO) -> tuple[int, int]:
    stream.seek(0)
    tags = Image.Exif()
    tags.load_from_fp(stream)
    return tags.get(IMAGEWIDTH, 0), tags.get(IMAGELENGTH, 0)


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method decodes the whole image, in search of a late EXIF block that browsers ignore.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # damaged EXIF does not spoil the pixels
        return 1
    return orientation if orientation in TURNS else 1


def _pending_orientation(image: Image.Image) -> int:
    """Both libraries turn a TIFF upright as they decode it."""
    return 1 if isinstance(image, TiffImageFile) else _orientation(image)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    swap, mirror_x, mirror_y = TURNS[orientation]
    if swap:
        pixels = cv2.transpose(pixels)
    if mirror_x or mirror_y:
        pixels = cv2.flip(pixels, -1 if mirror_x and mirror_y else int(mirror_x))
    return pixels


def _pixels(image: Image.Image) -> np.ndarray:
    orientation = _pending_orientation(image)
    if image.mode.startswith(("I", "F")):
        return _upright(_stretched(np.asarray(image)), orientation)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        least, most = image.getchannel("A").getextrema()
        if least != most:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return _upright(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), orientation)


def _has_deep_colour(image: Image.Image) -> bool:
    """Pillow would keep only the high byte, which leaves 16 levels of a 12-bit camera's 4,096."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImageFile):
        return max(image.tag_v2.get(BITSPERSAMPLE, (8,))) > 8
    return image.format == "PNG" and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))


def _deep_colour(file: str | Path) -> np.ndarray:
    content = np.fromfile(file, np.uint8)
    pixels = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if content.size else None
    if pixels is None:
        raise ValueError(_UNKNOWN)
    return pixels[..., 2::-1] if pixels.ndim == 3 else pixels


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """More than 8 bits to 8-bit RGB: the image's own range becomes 0 to 255, alike for all channels."""
    values = np.array(pixels, dtype=np.float32, order="C")
    finite = np.isfinite(values)
    values[~finite] = values[finite].min() if finite.any() else 0
    low, high = float(values.min()), float(values.max())
    smooth = cv2.medianBlur(values, 3)
    if 0 < float(smooth.max()) - float(smooth.min()) < (high - low) / 4:  # hot or dead pixels set the range
        low, high = float(smooth.min()), float(smooth.max())
    scaled = ((values.clip(low, high) - low) * (255 / (high - low or 1))).round().astype(np.uint8)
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
