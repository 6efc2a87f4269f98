"""Turns stored pixels upright, as a photo's EXIF or a video's display matrix asks."""

from typing import NamedTuple

import cv2
import numpy as np


class Turn(NamedTuple):
    """One of the eight quarter turns and mirror images of a picture, as three steps in this order."""

    swap_axes: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the (H, W) or (H, W, 3) `pixels` turned."""
        if self.swap_axes:
            pixels = cv2.transpose(pixels)
        if self.mirror_x:
            pixels = cv2.flip(pixels, 1)
        if self.mirror_y:
            pixels = cv2.flip(pixels, 0)
        return pixels

    def inverse(self) -> Turn:
        """Returns the turn that undoes this one."""
        return Turn(True, self.mirror_y, self.mirror_x) if self.swap_axes else self


EXIF_TURNS = {
    1: Turn(),
    2: Turn(mirror_x=True),
    3: Turn(mirror_x=True, mirror_y=True),
    4: Turn(mirror_y=True),
    5: Turn(swap_axes=True),
    6: Turn(swap_axes=True, mirror_x=True),
    7: Turn(swap_axes=True, mirror_x=True, mirror_y=True),
    8: Turn(swap_axes=True, mirror_y=True),
}
"""From an EXIF orientation to the turn that makes the image upright."""
