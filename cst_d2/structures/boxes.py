"""Box geometry."""

from typing import TYPE_CHECKING

import numpy as np

from cst_d2.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PAIRS = 20_000_000  # of a detection and a label


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) areas from (A, 4) and (B, 4) corners."""
    sides = np.minimum(first[:, None, 2:], second[None, :, 2:]) - np.maximum(first[:, None, :2], second[None, :, :2])
    return sides.clip(min=0).prod(axis=2)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) IoUs from (A, 4) and (B, 4) corners."""
    shared = intersections(first, second)
    return shared / (areas(first)[:, None] + areas(second)[None] - shared).clip(min=1e-12)


def overlapping_pairs(first: np.ndarray, second: np.ndarray, least: float) -> tuple[np.ndarray, ...]:
    """The positions in (A, 4) `first` and in (B, 4) `second`, and the IoU, of the pairs whose IoU reaches `least` > 0.

    The (A, B) matrix is never made, because that of a crowded image would not fit in memory.
    """
    pairs, count = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))], 0
    order = np.argsort(first[:, 0], kind="stable")
    for rows in (order[start : start + 128] for start in range(0, len(order), 128)):
        near = np.flatnonzero((second[:, 0] < first[rows, 2].max()) & (second[:, 2] > first[rows[0], 0]))
        iou = box_iou(first[rows], second[near])
        row, column = np.nonzero(iou >= least)
        pairs.append((rows[row], near[column], iou[row, column]))
        require_few_pairs(count := count + len(row))
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


def require_few_pairs(count: int) -> None:
    if count > _MOST_PAIRS:
        raise UserError(
            f"The boxes of one image overlap in more than {_MOST_PAIRS:,} pairs, which is the limit for scoring. "
            "Remove duplicates or boxes with low scores."
        )


def clip_boxes(boxes: "Tensor", size: tuple[int, int]) -> "Tensor":
    """Clip (N, 4) corners to a height and width, in place. Detectron2's `Boxes.clip` would wait for the device."""
    boxes[:, 0::2].clamp_(0, size[1])
    boxes[:, 1::2].clamp_(0, size[0])
    return boxes
