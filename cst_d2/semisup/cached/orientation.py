"""Flips and quarter turns of an image, and which of them a config allows.

Unlike the loader's `Warp`, these can transpose, and work on fractions of the image's sides. So the boxes that were
voted on a whole image fit any crop of it, at any size.
"""

from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode


@dataclass(frozen=True, kw_only=True)
class Orientation:
    """One of the eight ways to flip and turn an image. The mirrors come first, and then the transposition."""

    mirror_x: bool = False
    mirror_y: bool = False
    transposed: bool = False

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Returns the (H, W, 3) `image` in this orientation, as a contiguous array."""
        if self.mirror_x:
            image = image[:, ::-1]
        if self.mirror_y:
            image = image[::-1]
        return np.ascontiguousarray(image.swapaxes(0, 1) if self.transposed else image)

    def matrix(self) -> np.ndarray:
        """Returns the (2, 3) map from (x, y, 1) in an image to (x, y) after `apply`, all as fractions of the sides."""
        x_row = (-1.0, 0.0, 1.0) if self.mirror_x else (1.0, 0.0, 0.0)
        y_row = (0.0, -1.0, 1.0) if self.mirror_y else (0.0, 1.0, 0.0)
        return np.array([y_row, x_row] if self.transposed else [x_row, y_row])

    def restore_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Moves (N, 4) boxes from the result of `apply` back into the image, all as fractions of the sides."""
        x1, y1, x2, y2 = boxes.T
        if self.transposed:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if self.mirror_x:
            x1, x2 = 1 - x2, 1 - x1
        if self.mirror_y:
            y1, y2 = 1 - y2, 1 - y1
        return np.column_stack([x1, y1, x2, y2])


@dataclass(frozen=True, kw_only=True)
class Symmetries:
    """The flips and turns that leave every object's class as it is. Crops and votes use no others.

    A turn of a flipped image is another flip, so turns and one flip together allow all eight orientations. Turns
    without any flip give the four rotations, and never a mirror image.

    Attributes:
        mirror_x: Whether left and right may be swapped.
        mirror_y: Whether top and bottom may be swapped.
        turn_prob: The probability that a crop gets a random number of quarter turns. At 0 nothing is turned.
    """

    mirror_x: bool
    mirror_y: bool
    turn_prob: float

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Symmetries:
        """Reads INPUT.RANDOM_FLIP and INPUT.CACHE.TURN_PROB."""
        return cls(
            mirror_x=cfg.INPUT.RANDOM_FLIP in ("horizontal", "both"),
            mirror_y=cfg.INPUT.RANDOM_FLIP in ("vertical", "both"),
            turn_prob=cfg.INPUT.CACHE.TURN_PROB,
        )

    def draw_flips(self, rng: np.random.Generator) -> Orientation:
        """Returns an orientation that has each allowed mirror with probability ½."""
        return Orientation(mirror_x=self.mirror_x and rng.random() < 0.5, mirror_y=self.mirror_y and rng.random() < 0.5)

    def draw_turn(self, flips: Orientation, rng: np.random.Generator) -> Orientation:
        """Returns `flips`, or with probability `turn_prob` a random orientation of those that turns allow."""
        if rng.random() >= self.turn_prob:
            return flips
        adds_mirror_y = rng.random() < 0.5
        transposed = rng.random() < 0.5
        # Each of the three is a reflection, and an even number of reflections is a rotation. Where x is mirrored at
        # random anyway, it needs no further mirror to reach all eight orientations.
        mirror_x = flips.mirror_x if self.mirror_x else adds_mirror_y != transposed
        return Orientation(mirror_x=mirror_x, mirror_y=flips.mirror_y != adds_mirror_y, transposed=transposed)

    def for_vote(self, number: int) -> Orientation:
        """Returns the orientation of a vote's view: the first is as it is, each second turned, and the rest flipped."""
        if number == 0:
            return Orientation()
        if number % 2 == 1 and self.turn_prob > 0:
            return Orientation(mirror_x=True, transposed=True)
        return Orientation(mirror_x=self.mirror_x, mirror_y=self.mirror_y and not self.mirror_x)
