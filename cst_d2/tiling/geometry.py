"""The geometry of tiles. A tile's side is in the image's own pixels, and the network sees it at its usual size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from cst_d2.media.images import scaled_size

if TYPE_CHECKING:
    from detectron2.config import CfgNode

OVERLAP = 0.2  # of a tile's side, at least
SMALLEST_TILE = 32  # pixels
LEAST_TILES = 1.5  # an image is seen whole unless its long side is over this many tiles long


@dataclass(frozen=True)
class Tiling:
    """The settings that decide whether an image is cut into tiles, and at what size a network sees it.

    An ONNX file stores these fields by name, so they cannot be renamed.
    """

    size: int  # a fixed side for all tiles; 0 for no tiles; below 0 to choose it for each image
    learned: int  # the long side of the usual training image or tile; 0 if it is unknown
    object_sizes: Sequence[float]  # the tenth percentile and the median of the objects' √area, as parts of that side
    short_side: int  # that the network sees; 0 leaves images at their own size
    max_side: int  # the limit on the long side that the network sees

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Tiling:
        """Returns the settings in INPUT.TILES, with the test size."""
        tiles = cfg.INPUT.TILES
        return cls(tiles.SIZE, tiles.LEARNED, tiles.OBJECT_SIZES, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)

    @property
    def largest_whole_side(self) -> int:
        """The long side up to which an image is always seen whole, or 0 if no image gets tiles."""
        return self.size if self.size >= 0 else int(LEAST_TILES * self.learned)

    def sides(self, long_side: int) -> list[int]:
        """Returns the tile sides to choose from for an image, the largest first. Its `long_side` stands for no tiles.

        Unless the size is fixed, they start with the whole image and about halve, down to the learned side.
        """
        if not self.largest_whole_side or long_side <= self.largest_whole_side:
            return [long_side]
        return [self.size] if self.size > 0 else _halvings(long_side, self.learned)

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and width at which the network sees a whole image."""
        return scaled_size(height, width, self.short_side, self.max_side)

    def window_input_size(self, height: int, width: int, side: int) -> tuple[int, int]:
        """Returns the height and width at which the network sees a window, at the scale of tiles of this `side`."""
        scale = self.input_size(side, side)[0] / side
        return max(1, int(scale * height + 0.5)), max(1, int(scale * width + 0.5))


@cache
def _halvings(longest: int, shortest: int) -> list[int]:
    steps = max(1, round(math.log2(longest / shortest)))
    return np.geomspace(longest, shortest, steps + 1).round().astype(int).tolist()


def spans(length: int, side: int, overlap: float = OVERLAP) -> np.ndarray:
    """Spreads the fewest tiles that cover a `length` evenly along it.

    Returns:
        (N, 2): where each tile starts and ends. Neighbours share at least the part `overlap` of their `side`.
    """
    last_start = max(0, length - side)
    count = 1 + math.ceil(last_start / (side * (1 - overlap)))
    starts = np.linspace(0, last_start, count).round().astype(int)
    return np.stack([starts, starts + min(side, length)], axis=1)


def windows(width: int, height: int, side: int, overlap: float = OVERLAP) -> np.ndarray:
    """Returns the (N, 4) corners of the tiles that cover an image, row after row."""
    columns = spans(width, side, overlap)
    rows = spans(height, side, overlap)
    return np.array([[x1, y1, x2, y2] for y1, y2 in rows for x1, x2 in columns])


def clip_to_window(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Returns the parts of (N, 4) `boxes` that lie within the (4,) corners `window`."""
    return boxes.clip(window[[0, 1, 0, 1]], window[[2, 3, 2, 3]])


def longer_sides(boxes: np.ndarray) -> np.ndarray:
    """Returns the greater of each box's width and height: (...) from (..., 4) corners."""
    return (boxes[..., 2:] - boxes[..., :2]).max(axis=-1)
