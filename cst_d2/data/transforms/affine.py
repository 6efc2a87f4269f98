"""A random shift, zoom and rotation of an image, which its boxes and masks follow.

Unlike a `Warp`, it does not keep boxes upright, so it has to estimate a new box for each object.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.data.transforms.geometry import clip_labels

_BORDER = (114, 114, 114)  # a mirrored border would show objects that have no label


@dataclass(frozen=True, kw_only=True)
class RandomAffine:
    """Shifts, zooms and rotates an image about its centre.

    Attributes:
        prob: The probability that an image is changed at all.
        shift: The largest shift, as a share of each side.
        scale: The least and the most zoom.
        degrees: The largest rotation, either way.
    """

    prob: float
    shift: float
    scale: Sequence[float]
    degrees: float

    @classmethod
    def from_config(cls, cfg: CfgNode) -> RandomAffine:
        """Builds the transform that the keys under INPUT.AFFINE describe."""
        return cls(**{key.lower(): value for key, value in cfg.INPUT.AFFINE.items()})

    def __call__(self, image: np.ndarray, labels: Instances, rng: np.random.Generator) -> tuple[np.ndarray, Instances]:
        """Returns the changed (H, W, 3) image and labels. The image may have another resolution than its labels."""
        if not self.prob or rng.random() >= self.prob:
            return image, labels
        sides = np.array(labels.image_size[::-1])  # width and height
        angle = rng.uniform(-self.degrees, self.degrees)
        zoom = rng.uniform(self.scale[0], self.scale[1])
        matrix = cv2.getRotationMatrix2D((sides / 2).tolist(), angle, zoom)
        matrix[:, 2] += sides * rng.uniform(-self.shift, self.shift, 2)
        return _move_image(image, matrix, sides), _move_labels(labels, torch.from_numpy(matrix).float())


def _move_image(image: np.ndarray, matrix: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Applies a (2, 3) matrix that was made for an image with the width and height `sides`."""
    width_and_height = image.shape[1::-1]
    # OpenCV counts from the centre of the first pixel, and the labels from its corner.
    to_pixels = np.eye(3)
    to_pixels[:2] = np.column_stack([np.diag(width_and_height / sides), [-0.5, -0.5]])
    pixel_matrix = to_pixels @ np.vstack([matrix, [0, 0, 1]]) @ np.linalg.inv(to_pixels)
    return cv2.warpAffine(image, pixel_matrix[:2], width_and_height, borderValue=_BORDER)


def _move_labels(labels: Instances, matrix: Tensor) -> Instances:
    """Applies a (2, 3) matrix to labels. Each new box encloses the object's moved mask.

    Without a mask, it encloses the ellipse in the old box. The old box's own corners would make it too large.
    """
    linear, shift = matrix[:, :2], matrix[:, 2]
    top_left, bottom_right = labels.gt_boxes.tensor.split(2, dim=1)
    centres = (top_left + bottom_right) / 2 @ linear.T + shift
    old_radii = (bottom_right - top_left) / 2
    radii = (old_radii.square() @ linear.square().T).sqrt()
    boxes = torch.cat([centres - radii, centres + radii], dim=1)

    fields = dict(labels.get_fields())
    if labels.has("gt_masks"):
        fields["gt_frames"] = labels.gt_frames @ linear.T + shift
        for index, bitmap in enumerate(labels.gt_masks):
            if bitmap.any():
                boxes[index] = _box_around_mask(bitmap, fields["gt_frames"][index])
    fields["gt_boxes"] = Boxes(boxes)
    return clip_labels(Instances(labels.image_size, **fields))


def _box_around_mask(bitmap: Tensor, frame: Tensor) -> Tensor:
    """Returns the (4,) box around the set cells of an (S, S) bitmap, which lies in the image as its `frame` says."""
    cells = bitmap.nonzero().flip(1)  # x and y
    cell_edges = (frame[1:] - frame[0]) / len(bitmap)
    centres = frame[0] + (cells + 0.5) @ cell_edges
    half_cell = cell_edges.abs().sum(dim=0) / 2
    return torch.cat([centres.amin(dim=0) - half_cell, centres.amax(dim=0) + half_cell])
