"""A zoom, crop and flip that can be applied to an image now and to a teacher's boxes later."""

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

_LEAST_VISIBLE = 0.3  # of a box's area; an object that the crop cuts further is neither object nor background
Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Warp:
    source: Size
    zoomed: Size
    corner: tuple[int, int]  # top and left of the crop
    size: Size  # of the result, never more than the source's
    flip: int | None  # the axis mirrored at the end, 0 being x

    @classmethod
    def draw(cls, source: Size, zoom: Sequence[float], flip: int | None, rng: np.random.Generator) -> Warp:
        factor = math.exp(rng.uniform(math.log(zoom[0]), math.log(zoom[1])))
        height, width = (max(1, round(side * factor)) for side in source)
        size = min(height, source[0]), min(width, source[1])
        corner = int(rng.integers(height - size[0] + 1)), int(rng.integers(width - size[1] + 1))
        return cls(source, (height, width), corner, size, flip)

    def image(self, image: np.ndarray) -> np.ndarray:
        """`image` shows what the source does, at any resolution."""
        (top, left), (height, width) = self.corner, self.size
        crop = resize(image, *self.zoomed, exact=False)[top : top + height, left : left + width]
        return np.ascontiguousarray(crop) if self.flip is None else cv2.flip(crop, 1 - self.flip)

    def instances(self, labels: Instances) -> Instances:
        fields = dict(labels.get_fields())
        corners = self._points(labels.gt_boxes.tensor.unflatten(1, (2, 2)))
        fields["gt_boxes"] = Boxes(torch.cat([corners.amin(dim=1), corners.amax(dim=1)], dim=1))
        if labels.has("gt_frames"):
            fields["gt_frames"] = self._points(labels.gt_frames)
        return clipped(Instances(self.size, **fields))

    def _points(self, points: Tensor) -> Tensor:
        moved = []
        for axis in (0, 1):
            along = 1 - axis  # sizes are height first
            values = points[..., axis] * (self.zoomed[along] / self.source[along]) - self.corner[along]
            moved.append(self.size[along] - values if axis == self.flip else values)
        return torch.stack(moved, dim=-1)


def clipped(labels: Instances, least_visible: float = _LEAST_VISIBLE) -> Instances:
    """Clip the boxes to the image, in place, and set `gt_ignore` on those that lose most of their area."""
    whole = labels.gt_boxes.area()
    clip_boxes(labels.gt_boxes.tensor, labels.image_size)
    cut = labels.gt_boxes.area() <= least_visible * whole
    labels.gt_ignore = cut | labels.gt_ignore if labels.has("gt_ignore") else cut
    return labels
