"""Box geometry."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) areas from (A, 4) and (B, 4) corners."""
    sides = np.minimum(first[:, None, 2:], second[None, :, 2:]) - np.maximum(first[:, None, :2], second[None, :, :2])
    return sides.clip(min=0).prod(axis=2)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = intersections(first, second)
    return shared / (areas(first)[:, None] + areas(second)[None] - shared).clip(min=1e-12)


def clip_boxes(boxes: "Tensor", size: tuple[int, int]) -> "Tensor":
    """Clip (N, 4) corners to a height and width, in place. Detectron2's `Boxes.clip` would wait for the device."""
    boxes[:, 0::2].clamp_(0, size[1])
    boxes[:, 1::2].clamp_(0, size[0])
    return boxes
