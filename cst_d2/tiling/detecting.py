"""Detects in images of any size: whole if they are small, and otherwise in tiles at the scale that the model learned.

docs/large-images.md describes the steps, and measures what each gains.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from cst_d2.media.images import resize
from cst_d2.structures.detections import Detections
from cst_d2.tiling.geometry import Tiling, windows
from cst_d2.tiling.montages import photo_windows
from cst_d2.tiling.scales import ScaleSearch
from cst_d2.tiling.seams import best_first, join_tiles, with_large_objects

logger = logging.getLogger(__name__)
_WINDOWS_AT_ONCE = 16


class DetectorInput(NamedTuple):
    """An image or a window of one, and the size at which a detector is to see it."""

    pixels: np.ndarray  # (H, W, 3) 8-bit RGB
    size: tuple[int, int]  # height and width

    @property
    def area(self) -> int:
        """The number of pixels that the detector sees."""
        return self.size[0] * self.size[1]

    def scaled(self) -> np.ndarray:
        """Returns the pixels at `size`, to the last bit as an exported graph makes them: the width first."""
        height, width = self.size
        pixels = self.pixels
        if height > width:  # only then might Pillow start with the height, which rounds differently
            pixels = resize(pixels, len(pixels), width)
        return resize(pixels, height, width)


class _Window(NamedTuple):
    """A part of an image that is seen at the scale of tiles of a `side`."""

    side: int
    x1: int
    y1: int
    x2: int
    y2: int


type ByNetwork = dict[str, Detections]  # the detections in one image, by the network's name
type Detect = Callable[[list[DetectorInput]], list[ByNetwork]]


def detect_images(images: Sequence[np.ndarray], tiling: Tiling, detect: Detect) -> list[ByNetwork]:
    """Returns each network's detections in each image, from tiles where the image needs them.

    Args:
        images: (H, W, 3) 8-bit RGB pixels.
        tiling: The run's settings.
        detect: Runs the networks on a few inputs, and gives boxes in each input's own pixels.
    """
    wholes = detect([DetectorInput(image, tiling.input_size(*image.shape[:2])) for image in images])
    return [_ImageSearch(image, tiling, detect).improve(whole) for image, whole in zip(images, wholes, strict=True)]


class _ImageSearch:
    """Searches one image. It remembers what each window showed, because several networks and steps ask for it."""

    def __init__(self, image: np.ndarray, tiling: Tiling, detect: Detect) -> None:
        self._image = image
        self._tiling = tiling
        self._detect = detect
        self._seen: dict[_Window, ByNetwork] = {}

    def improve(self, whole: ByNetwork) -> ByNetwork:
        """Returns the final detections, given those in the `whole` image. A small image keeps those.

        Each network chooses its own tile size, so it gives the same result alone as beside the others.
        """
        long_side = max(self._image.shape[:2])
        sides = self._tiling.sides(long_side)
        if sides == [long_side]:
            return whole
        if self._tiling.size < 0:
            photos = photo_windows(self._image, least_side=self._tiling.learned // 2)
            if len(photos) > 1:
                return self._detect_in_montage(photos)
        return {network: self._detect_in_tiles(network, whole[network], sides) for network in whole}

    def _detect_in_tiles(self, network: str, whole: Detections, sides: list[int]) -> Detections:
        height, width = self._image.shape[:2]
        look = partial(self._look, network)
        search = ScaleSearch(self._image, whole, self._tiling.object_sizes, look)
        side = search.choose(sides)
        if side == max(height, width):
            return whole
        _mention_tiles_once()
        by_tile = look(windows(width, height, side), side)
        joined = join_tiles(by_tile, width, height, side)
        joined = with_large_objects(joined, whole, side)
        is_fixed_size = self._tiling.size > 0
        return joined if is_fixed_size or search.beats_whole(joined, side) else whole

    def _detect_in_montage(self, photo_corners: np.ndarray) -> ByNetwork:
        """Treats each photo of a montage as an image of its own, since no object lies across a border."""
        photos = [_Window(max(x2 - x1, y2 - y1), x1, y1, x2, y2) for x1, y1, x2, y2 in photo_corners.tolist()]
        parts: dict[str, list[Detections]] = {}
        for photo, whole in zip(photos, self._detect_in_windows(photos), strict=True):
            photo_search = _ImageSearch(self._pixels(photo), self._tiling, self._detect)
            for network, detections in photo_search.improve(whole).items():
                parts.setdefault(network, []).append(_in_image(detections, photo))
        return {network: best_first(by_photo) for network, by_photo in parts.items()}

    def _look(self, network: str, corners: np.ndarray, side: int) -> list[Detections]:
        """Returns a network's detections in each of (N, 4) windows, in the pixels of the image."""
        wanted = [_Window(side, *row) for row in corners.tolist()]
        unseen = [window for window in wanted if window not in self._seen]
        self._seen.update(zip(unseen, self._detect_in_windows(unseen), strict=True))
        return [_in_image(self._seen[window][network], window) for window in wanted]

    def _detect_in_windows(self, wanted: Sequence[_Window]) -> Iterator[ByNetwork]:
        for start in range(0, len(wanted), _WINDOWS_AT_ONCE):
            inputs = []
            for window in wanted[start : start + _WINDOWS_AT_ONCE]:
                pixels = self._pixels(window)
                size = self._tiling.window_input_size(pixels.shape[0], pixels.shape[1], window.side)
                inputs.append(DetectorInput(pixels, size))
            yield from self._detect(inputs)

    def _pixels(self, window: _Window) -> np.ndarray:
        return self._image[window.y1 : window.y2, window.x1 : window.x2]


def _in_image(detections: Detections, window: _Window) -> Detections:
    """Moves detections from the pixels of a window to those of its image."""
    offset = np.array([window.x1, window.y1, window.x1, window.y1], detections.boxes.dtype)
    return replace(detections, boxes=detections.boxes + offset)


@cache
def _mention_tiles_once() -> None:
    logger.info("Images whose objects would be lost by shrinking are searched in tiles, which takes longer.")
