"""Resizing, cropping and flipping, of an image and of its labels.

Labels are `Instances` with `gt_boxes`. If they have masks, `gt_frames` (N, 3, 2) holds the top left, top right and
bottom left corner of each mask's bitmap. Moving those three points moves the mask, so no bitmap is ever resampled.

Detectron2's transforms work on NumPy arrays. These work on tensors, so that a teacher's boxes can follow an image on
the GPU, long after a loader worker has changed its pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.media.images import resize
from cst_d2.structures.boxes import clip_boxes

type Size = tuple[int, int]  # height and width
X_AXIS, Y_AXIS = 0, 1


@dataclass(frozen=True)
class Warp:
    """A resize, then a crop, then flips.

    Attributes:
        source: The size of the image that points and labels refer to at first.
        resized: Its size after the resize.
        corner: The top and left of the crop in the resized image.
        size: The size of the crop, and so of the result.
        flips: The axes that are mirrored. `X_AXIS` swaps left and right.
    """

    source: Size
    resized: Size
    corner: tuple[int, int]
    size: Size
    flips: tuple[int, ...] = ()

    @classmethod
    def draw(cls, source: Size, zoom: Sequence[float], flips: tuple[int, ...], rng: np.random.Generator) -> Warp:
        """Draws a zoom between `zoom[0]` and `zoom[1]`, and a crop that keeps the result within the size `source`."""
        factor = math.exp(rng.uniform(math.log(zoom[0]), math.log(zoom[1])))
        height, width = (max(1, round(side * factor)) for side in source)
        crop_height, crop_width = min(height, source[0]), min(width, source[1])
        top = int(rng.integers(height - crop_height + 1))
        left = int(rng.integers(width - crop_width + 1))
        return cls(source, (height, width), (top, left), (crop_height, crop_width), flips)

    def image(self, image: np.ndarray) -> np.ndarray:
        """Warps an (H, W, 3) image. It must show what the source shows, but may have any resolution."""
        (top, left), (height, width) = self.corner, self.size
        resized = resize(image, *self.resized, exact=False)
        crop = resized[top : top + height, left : left + width]
        return np.ascontiguousarray(flip_image(crop, self.flips))

    def points(self, points: Tensor) -> Tensor:
        """Warps (..., 2) points, each x and y."""
        coordinates = []
        for axis, side in ((X_AXIS, 1), (Y_AXIS, 0)):  # a size has its height first
            values = points[..., axis] * (self.resized[side] / self.source[side]) - self.corner[side]
            coordinates.append(self.size[side] - values if axis in self.flips else values)
        return torch.stack(coordinates, dim=-1)

    def boxes(self, boxes: Tensor) -> Tensor:
        """Warps (N, 4) boxes, without clipping them."""
        corners = self.points(boxes.unflatten(1, (2, 2)))
        return torch.cat([corners.amin(dim=1), corners.amax(dim=1)], dim=1)

    def instances(self, labels: Instances) -> Instances:
        """Returns warped labels, clipped as by `clip_labels`. All other fields are carried over."""
        fields = dict(labels.get_fields())
        fields["gt_boxes"] = Boxes(self.boxes(labels.gt_boxes.tensor))
        if labels.has("gt_frames"):
            fields["gt_frames"] = self.points(labels.gt_frames)
        return clip_labels(Instances(self.size, **fields))


def flip_image(image: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Mirrors an (H, W, 3) image along each of `axes`."""
    for axis in axes:
        image = cv2.flip(image, 1 if axis == X_AXIS else 0)
    return image


def clip_labels(labels: Instances, least_visible: float = 0.3) -> Instances:
    """Clips the boxes of `labels` to their image, in place, and returns the labels.

    An object that keeps no more than the share `least_visible` of its area gets `gt_ignore`. It is then trained neither
    as an object nor as background.
    """
    whole_areas = labels.gt_boxes.area()
    clip_boxes(labels.gt_boxes.tensor, labels.image_size)
    mostly_cut_off = labels.gt_boxes.area() <= least_visible * whole_areas
    labels.gt_ignore = (mostly_cut_off | labels.gt_ignore) if labels.has("gt_ignore") else mostly_cut_off
    return labels
