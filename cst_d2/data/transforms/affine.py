"""A random shift, zoom and turn of an image, which its boxes and masks follow."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.data.transforms.warp import clipped


@dataclass(frozen=True, kw_only=True)
class RandomAffine:
    prob: float
    shift: float  # at most, as a share of each side
    scale: Sequence[float]  # least and most
    degrees: float  # at most, either way

    @classmethod
    def from_config(cls, cfg: CfgNode) -> RandomAffine:
        return cls(**{key.lower(): value for key, value in cfg.INPUT.AFFINE.items()})

    def __call__(self, image: np.ndarray, labels: Instances, rng: np.random.Generator) -> tuple[np.ndarray, Instances]:
        """`image` shows what `labels` describe, at any resolution."""
        if not self.prob or rng.random() >= self.prob:
            return image, labels
        sides = np.array(labels.image_size[::-1])
        turn = rng.uniform(-self.degrees, self.degrees)
        matrix = cv2.getRotationMatrix2D((sides / 2).tolist(), turn, rng.uniform(self.scale[0], self.scale[1]))
        matrix[:, 2] += sides * rng.uniform(-self.shift, self.shift, 2)
        # OpenCV counts from the centre of the first pixel, and the labels from its corner.
        to_pixels = np.eye(3)
        to_pixels[:2] = np.column_stack([np.diag(image.shape[1::-1] / sides), [-0.5, -0.5]])
        in_pixels = to_pixels @ np.vstack([matrix, [0, 0, 1]]) @ np.linalg.inv(to_pixels)
        # A mirrored border would show objects that have no label.
        moved = cv2.warpAffine(image, in_pixels[:2], image.shape[1::-1], borderValue=(114, 114, 114))
        return moved, _moved_labels(labels, torch.from_numpy(matrix).float())


def _moved_labels(labels: Instances, matrix: Tensor) -> Instances:
    """A new box encloses the moved mask; without one, the ellipse in the old box, whose corners would inflate it."""
    linear, shift = matrix[:, :2], matrix[:, 2]
    old, fields = labels.gt_boxes.tensor, dict(labels.get_fields())
    centres = (old[:, :2] + old[:, 2:]) / 2 @ linear.T + shift
    radii = (((old[:, 2:] - old[:, :2]) / 2).square() @ linear.square().T).sqrt()
    boxes = torch.cat([centres - radii, centres + radii], dim=1)
    if labels.has("gt_masks"):
        fields["gt_frames"] = labels.gt_frames @ linear.T + shift
        for box, bitmap, frame in zip(boxes, labels.gt_masks, fields["gt_frames"], strict=True):
            if len(cells := bitmap.nonzero().flip(1)):
                steps = (frame[1:] - frame[0]) / len(bitmap)
                points, half = frame[0] + (cells + 0.5) @ steps, steps.abs().sum(dim=0) / 2
                box.copy_(torch.cat([points.amin(dim=0) - half, points.amax(dim=0) + half]))
    return clipped(Instances(labels.image_size, **fields | {"gt_boxes": Boxes(boxes)}))
