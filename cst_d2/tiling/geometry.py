"""The geometry of tiles. A tile's side is in the image's own pixels, and the network sees it at its usual size."""

import math
from functools import cache

import numpy as np

OVERLAP = 0.2  # of a tile's side, at least
LEAST_TILES = 1.5  # an image is seen whole unless its long side is over this many tiles long


def spans(length: int, side: int, overlap: float = OVERLAP) -> np.ndarray:
    """(N, 2): where each of the fewest tiles that cover `length` starts and ends. They are evenly spread."""
    spare = max(0, length - side)
    starts = np.linspace(0, spare, 1 + math.ceil(spare / (side * (1 - overlap)))).round().astype(int)
    return np.stack([starts, starts + min(side, length)], axis=1)


def windows(width: int, height: int, side: int, overlap: float = OVERLAP) -> np.ndarray:
    """(N, 4) corners of the tiles of an image, row after row."""
    columns, rows = spans(width, side, overlap), spans(height, side, overlap)
    return np.array([[x1, y1, x2, y2] for y1, y2 in rows for x1, x2 in columns])


@cache
def candidate_sides(long_side: int, learned: int) -> list[int]:
    """The sides that an image may be seen at: its own `long_side`, then about half each time, down to `learned`."""
    if not learned or long_side <= LEAST_TILES * learned:
        return [long_side]
    steps = max(1, round(math.log2(long_side / learned)))
    return np.geomspace(long_side, learned, steps + 1).round().astype(int).tolist()
