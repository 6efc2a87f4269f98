"""Reads image files as upright 8-bit RGB, and resizes them."""

import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from cst_d2.media.bit_depth import STRIP_VALUES, as_rgb, stretch
from cst_d2.media.orientation import EXIF_TURNS
from cst_d2.media.tiff import GDAL_NODATA, Tiff, parse_no_data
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
_STACK_SUFFIXES = (".tif", ".tiff", ".gif", ".apng", ".webp")  # of files that may hold several frames
_RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
UNSUPPORTED_SUFFIXES = _RAW_SUFFIXES | {
    ".czi", ".dcm", ".dicom", ".exr", ".fits", ".hdr", ".jxl", ".lif", ".lsm", ".nd2", ".ndpi", ".psd", ".svg", ".svs",
}  # fmt: skip
VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".divx", ".mkv", ".webm", ".wmv", ".asf", ".flv",
    ".ogv", ".mpg", ".mpeg", ".mpe", ".m2v", ".vob", ".ts", ".mts", ".m2t", ".m2ts", ".mxf", ".y4m",
    ".h264", ".264", ".h265", ".265", ".hevc",
}  # fmt: skip

_UNKNOWN_KIND = "the file is empty, damaged or of an unknown kind"
_TOO_LARGE = (
    f"it has more than {MOST_PIXELS:,} pixels, which is the limit; "
    "cut it into smaller tiles, for example with gdal_retile, or scale it down"
)


class Header(NamedTuple):
    """The size of an upright image, and the EXIF orientation in which its file stores it."""

    width: int
    height: int
    orientation: int = 1


class UnreadableImage(UserError):
    """A file cannot be decoded. Its `__cause__` says why, without the file's name."""


def read_image(file: str | Path | Image.Image, *, at_least: int | None = None) -> np.ndarray:
    """Decodes an image as a person would see it.

    Transparent parts become white, and more than 8 bits are stretched to the image's own range.

    Args:
        file: A path, or an image that Pillow has opened. Of a file with several frames, the first is read.
        at_least: Lets a JPEG be decoded at a half, a quarter or an eighth, if that leaves so many pixels on each side.

    Returns:
        The upright picture as (H, W, 3) uint8 RGB.

    Raises:
        UnreadableImage: If the file is missing, damaged, of an unknown kind or too large.
    """
    if isinstance(file, Image.Image):
        with _decoding(getattr(file, "filename", "") or "The picture"):
            return _upright_rgb(file)
    return read_with_header(file, at_least)[0]


def read_with_header(file: str | Path, at_least: int | None = None) -> tuple[np.ndarray, Header]:
    """Returns what `read_image` and `read_header` give, from one opening of the file."""
    with _decoding(file), ExitStack() as cleanup:
        image_file = _ImageFile(Path(file), cleanup)
        return image_file.pixels(0, at_least), image_file.header


def read_header(file: str | Path) -> Header:
    """Returns an image's upright size and its orientation, without decoding the pixels."""
    with _decoding(file), ExitStack() as cleanup:
        return _ImageFile(Path(file), cleanup).header


def is_image(file: Path) -> bool:
    """Tells by its content whether a file is an image that can be read."""
    try:
        read_header(file)
    except UnreadableImage:
        return False
    return True


def count_frames(file: str | Path) -> int:
    """Returns how many pictures an image file holds: more than 1 for a TIFF stack or an animation.

    A file that cannot be read counts as 1, so that whoever reads it reports the cause.
    """
    if not str(file).lower().endswith(_STACK_SUFFIXES):
        return 1
    try:
        with _decoding(file), ExitStack() as cleanup:
            return _ImageFile(Path(file), cleanup).frame_count
    except UnreadableImage:
        return 1


def read_frames(file: Path) -> Iterator[np.ndarray]:
    """Yields each picture of a TIFF stack or an animation, as `read_image` gives the first."""
    with ExitStack() as cleanup:
        with _decoding(file):
            image_file = _ImageFile(file, cleanup)
            frame_count = image_file.frame_count
        for number in range(frame_count):
            with _decoding(f"Frame {number} of {file}"):
                pixels = image_file.pixels(number)
            yield pixels


@contextmanager
def _decoding(name: str | Path) -> Iterator[None]:
    """Silences the decoders' warnings, and turns their errors, which are of many types, into one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        cause = ValueError(_TOO_LARGE) if isinstance(error, Image.DecompressionBombError) else error
        raise UnreadableImage(f"{name} cannot be read as an image: {cause}") from cause


class _ImageFile:
    """An open image file. Pillow decodes it, except where it would lose bits, bands or channels."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        if path.suffix.lower() in _RAW_SUFFIXES:  # many are TIFFs, of which Pillow would give the thumbnail
            raise ValueError("a camera's raw files are not read; convert it to PNG, JPEG or TIFF")
        self._path, self._cleanup = path, cleanup
        stream = cleanup.enter_context(path.open("rb"))  # given a name, Pillow scrambles a rotated grey TIFF
        self._is_tiff = stream.read(4) in TiffImagePlugin.PREFIXES
        self._image: Image.Image | None
        try:
            self._image = Image.open(stream)
        except UnidentifiedImageError:
            if not self._is_tiff:
                raise ValueError(_UNKNOWN_KIND) from None
            self._image = None
        self.header = _pillow_header(self._image) if self._image else self._tiff_header(0)

    @cached_property
    def _tiff(self) -> Tiff:
        tiff = Tiff(self._path)
        self._cleanup.callback(tiff.close)
        return tiff

    @cached_property
    def _tiff_frames(self) -> list[list[int]]:
        has_one_page = isinstance(self._image, TiffImageFile) and not self._image.is_animated
        return [[0]] if has_one_page else self._tiff.frames()

    def _tiff_header(self, page: int) -> Header:
        width, height = self._tiff.stored_size(page)
        if not width:
            raise ValueError(_UNKNOWN_KIND)
        return _upright_header(width, height, self._tiff.orientation(page))

    @property
    def frame_count(self) -> int:
        return len(self._tiff_frames) if self._is_tiff else getattr(self._image, "n_frames", 1)

    def pixels(self, frame: int, at_least: int | None = None) -> np.ndarray:
        if self._is_tiff:
            return self._tiff_pixels(self._tiff_frames[frame])
        image = self._image
        assert image is not None
        if frame:
            image.seek(frame)
        if at_least:
            image.draft(None, (at_least, at_least))
        if not _is_deep_colour_png(image):
            return _upright_rgb(image)
        image.load()  # Pillow names what is wrong with a broken file, where OpenCV only prints
        image.close()
        bgr = cv2.imdecode(np.fromfile(self._path, np.uint8), cv2.IMREAD_UNCHANGED)
        if bgr is None:
            raise ValueError(_UNKNOWN_KIND)
        return EXIF_TURNS[self.header.orientation].apply(stretch(bgr[..., 2::-1]))

    def _tiff_pixels(self, pages: list[int]) -> np.ndarray:
        if isinstance(self._image, TiffImageFile) and len(pages) == 1:
            self._image.seek(pages[0])
            if not _has_bands_that_pillow_loses(self._image):
                return _upright_rgb(self._image)
        orientation = self._tiff_header(pages[0]).orientation
        return EXIF_TURNS[orientation].apply(self._tiff.pixels(pages))


def _upright_header(stored_width: int, stored_height: int, orientation: int | None) -> Header:
    if stored_width * stored_height > MOST_PIXELS:
        raise ValueError(_TOO_LARGE)
    known_orientation = int(orientation) if orientation in EXIF_TURNS else 1
    if EXIF_TURNS[known_orientation].swap_axes:
        return Header(stored_height, stored_width, known_orientation)
    return Header(stored_width, stored_height, known_orientation)


def _pillow_header(image: Image.Image) -> Header:
    width, height = image.size
    if isinstance(image, TiffImageFile):  # whose `size` is upright already
        width, height = image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH]
    return _upright_header(width, height, _orientation(image))


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method decodes the whole image, in search of a late EXIF block that browsers ignore.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except SyntaxError, ValueError, struct.error:  # damaged EXIF does not spoil the pixels
        return 1
    return orientation if orientation in EXIF_TURNS else 1


def _has_bands_that_pillow_loses(image: TiffImageFile) -> bool:
    """Tests for deep colour, of which Pillow keeps the high byte, and for grey bands, of which it keeps the first."""
    tags = image.tag_v2
    if tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) < 3:
        return False
    is_deep = image.mode in ("RGB", "RGBA") and max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (8,))) > 8
    is_tagged_grey = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 1
    return is_deep or is_tagged_grey


def _is_deep_colour_png(image: Image.Image) -> bool:
    """Tests for a colour PNG of 16 bits. Pillow keeps the high byte, so 16 levels of a 12-bit camera's 4,096."""
    is_colour = image.format == "PNG" and image.mode in ("RGB", "RGBA")
    return is_colour and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _upright_rgb(image: Image.Image) -> np.ndarray:
    """Decodes Pillow's current frame as (H, W, 3) uint8."""
    if isinstance(image, TiffImageFile):  # which Pillow turns as it decodes
        turn, no_data = EXIF_TURNS[1], parse_no_data(image.tag_v2.get(GDAL_NODATA))
    else:
        turn, no_data = EXIF_TURNS[_orientation(image)], None
    if image.mode.startswith(("I", "F")):  # grey of more than 8 bits
        return turn.apply(as_rgb(stretch(np.asarray(image), no_data)))

    on_white = _is_partly_transparent(image)
    image.load()
    rows = max(1, 4 * STRIP_VALUES // image.width)
    if rows >= image.height:
        return turn.apply(_rgb(image, on_white))
    pixels = np.empty((image.height, image.width, 3), np.uint8)  # converted whole, it would be held up to five times
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[top : top + rows] = _rgb(strip, on_white)
    return turn.apply(pixels)


def _is_partly_transparent(image: Image.Image) -> bool:
    """Tests whether the alpha channel varies and means transparency. A TIFF's is often an infrared band."""
    if not image.has_transparency_data:
        return False
    pixels_per_level = image.convert("RGBA").getchannel("A").histogram()
    if np.count_nonzero(pixels_per_level) == 1:
        return False
    is_mostly_opaque = pixels_per_level[255] > sum(pixels_per_level[1:255])
    return is_mostly_opaque or not isinstance(image, TiffImageFile)


def _rgb(image: Image.Image, on_white: bool) -> np.ndarray:
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if on_white:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode not in ("RGB", "L"):  # OpenCV converts grey faster than Pillow does
        image = image.convert("RGB")
    return as_rgb(np.asarray(image))


def scaled_size(height: int, width: int, short: int, longest: int) -> tuple[int, int]:
    """Returns the height and width to which Detectron2's `ResizeShortestEdge` would resize an image.

    The short side becomes `short`, unless the long one would then pass `longest`. A `short` of 0 keeps the size.
    """
    if short == 0:
        return height, width
    # These are Detectron2's two steps, because a side that comes out at a half rounds by the last bit.
    scale = short / min(height, width)
    new_height, new_width = (short if side == min(height, width) else scale * side for side in (height, width))
    shrink = min(1.0, longest / max(new_height, new_width))
    return max(1, int(new_height * shrink + 0.5)), max(1, int(new_width * shrink + 0.5))


def resize(image: np.ndarray, height: int, width: int, *, exact: bool = True) -> np.ndarray:
    """Resizes (H, W) or (H, W, 3) uint8 pixels with Pillow's bilinear filter, as Detectron2 does.

    Unless `exact`, enlarging is left to OpenCV, which is faster and may differ by one grey level.
    """
    if (height, width) == image.shape[:2]:
        return image
    if not exact and height >= image.shape[0] and width >= image.shape[1]:
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
