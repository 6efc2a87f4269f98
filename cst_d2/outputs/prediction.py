"""One image with its detections, as the writers get it, and the image's file in an output folder."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from cst_d2.media.images import read_header
from cst_d2.structures.detections import Detections
from cst_d2.utils.output_folders import CONVERTED


@dataclass(frozen=True)
class Prediction:
    file: Path  # the image, or the video
    name: PurePosixPath  # relative, with an image's suffix, and unique even without it
    pixels: np.ndarray  # (H, W, 3) RGB
    found: Detections
    frame: int | None = None  # its number in the video

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    def rows(self) -> Iterator[tuple[list[float], float, int]]:
        """The corners, score and class of each detection."""
        return zip(self.found.boxes.tolist(), self.found.scores.tolist(), self.found.classes.tolist(), strict=True)

    def place(self, out: Path) -> Path:
        """Put the image into `out/images`, so that the folder is a whole data set on any computer. Returns the file."""
        if (target := with_folder(out / "images" / self.name)).exists():
            return target
        if self.frame is not None:
            return self._save(target)
        shutil.copyfile(self.file, target)  # never a link, through which an edit would reach the original
        return target

    def place_for_browser(self, out: Path) -> Path:
        """As `place`, but what a browser would not show as the detector saw it goes to `out/converted` instead."""
        if self.frame is not None or self._is_plain():
            return self.place(out)
        is_photo = self.name.suffix.lower() in (".jpg", ".jpeg", ".heic", ".heif")
        target = with_folder(out / CONVERTED / self.name.with_suffix(".jpg" if is_photo else ".png"))
        return target if target.exists() else self._save(target)

    def _is_plain(self) -> bool:
        """Whether the file is an upright JPEG or PNG of 8 bits without transparency, and is named as one."""
        with self.file.open("rb") as file:
            start = file.read(26)
        is_jpeg = self.name.suffix.lower() in (".jpg", ".jpeg") and start.startswith(b"\xff\xd8")
        is_png = self.name.suffix.lower() == ".png" and start[1:4] == b"PNG" and start[24:] in (b"\x08\0", b"\x08\x02")
        return (is_jpeg or is_png) and read_header(self.file).orientation == 1

    def _save(self, target: Path) -> Path:
        Image.fromarray(self.pixels).save(target, quality=95, compress_level=1)
        return target


Write = Callable[[Prediction], None]


def with_folder(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
