"""One image with its detections, as the writers get it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from cst_d2.media.images import read_header
from cst_d2.structures.detections import Detections
from cst_d2.utils.output_folders import CONVERTED, IMAGES

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_PHOTO_SUFFIXES = (*_JPEG_SUFFIXES, ".heic", ".heif")
_PLAIN_PNG_KINDS = (b"\x08\x00", b"\x08\x02")  # the header's depth and colour type: 8-bit grey, and 8-bit RGB


@dataclass(frozen=True)
class Prediction:
    """An image, or a frame of a video, with what was detected in it.

    Attributes:
        file: The image or video that the user gave.
        name: What the output calls it. It is relative, has an image's suffix, and is unique even without that.
        pixels: (H, W, 3) RGB, upright.
        detections: Those in `pixels`.
        frame: Its number within `file`, if that holds several frames.
        threshold: The score under which detections were left out.
    """

    file: Path
    name: PurePosixPath
    pixels: np.ndarray
    detections: Detections
    frame: int | None = None
    threshold: float = 0.0

    @property
    def size(self) -> tuple[int, int]:
        """The width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    def copy_into(self, out: Path) -> Path:
        """Puts the image into `out/images`, so that the folder is a whole data set, and returns the new file."""
        target = with_folder(out / IMAGES / self.name)
        if target.exists():  # another writer has asked for it already
            return target
        if self.frame is None:
            shutil.copyfile(self.file, target)  # never a link, through which an edit would reach the original
        else:
            self._save_pixels(target)
        return target

    def copy_for_browser(self, out: Path) -> Path:
        """Returns a copy in `out` that a browser shows as the detector saw it; in `out/converted` if need be."""
        if self.frame is not None or self._is_shown_as_is():
            return self.copy_into(out)
        suffix = ".jpg" if self.name.suffix.lower() in _PHOTO_SUFFIXES else ".png"
        target = with_folder(out / CONVERTED / self.name.with_suffix(suffix))
        if not target.exists():
            self._save_pixels(target)
        return target

    def _is_shown_as_is(self) -> bool:
        """Says whether the file is an upright JPEG or PNG of 8 bits without transparency, and is named as one."""
        with self.file.open("rb") as file:
            header = file.read(26)
        suffix = self.name.suffix.lower()
        is_jpeg = suffix in _JPEG_SUFFIXES and header.startswith(b"\xff\xd8")
        is_plain_png = suffix == ".png" and header[1:4] == b"PNG" and header[24:] in _PLAIN_PNG_KINDS
        return (is_jpeg or is_plain_png) and read_header(self.file).orientation == 1

    def _save_pixels(self, target: Path) -> None:
        Image.fromarray(self.pixels).save(target, quality=95, compress_level=1)


type Write = Callable[[Prediction], None]
"""What a writer yields: the function that takes each image in turn."""


def with_folder(file: Path) -> Path:
    """Makes the folder that `file` is to lie in, and returns `file`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
