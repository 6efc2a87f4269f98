"""The geometry of boxes, which are corners x1, y1, x2, y2 along the last axis of an array.

These functions need no PyTorch. The losses, which need gradients and a device, have their own IoU in `modeling`.
"""

from typing import TYPE_CHECKING

import numpy as np

from cst_d2.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PAIRS = 20_000_000  # of a detection and a label that overlap
_AT_ONCE = 50_000  # pairs that are compared


def areas(boxes: np.ndarray) -> np.ndarray:
    """Returns the (...) areas of (..., 4) boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the (A, B) areas that each of (A, 4) boxes has in common with each of (B, 4)."""
    return _intersection(first[:, None], second)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the (A, B) intersections over union of each of (A, 4) boxes with each of (B, 4)."""
    return _iou(first[:, None], second)


def overlapping_pairs(
    first: np.ndarray,
    second: np.ndarray,
    least: float,
    groups: tuple[np.ndarray | int, np.ndarray | int] = (0, 0),
    crowd: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    """Finds the pairs of boxes that overlap, without the (A, B) matrix, which a crowded image would make too large.

    Args:
        first: (A, 4) boxes.
        second: (B, 4) boxes.
        least: The IoU that a pair must reach, above 0.
        groups: (A,) and (B,) numbers, such as classes. Only boxes with the same number make a pair.
        crowd: (B,) booleans. With a crowd region, the IoU is the share of the other box that lies in it, as in COCO.

    Returns:
        For each of the P pairs, its (P,) position in `first`, its (P,) position in `second`, and its (P,) IoU.
    """
    order, starts, counts = _candidates(first, second, *groups)
    chunk_of_box = counts.cumsum() // _AT_ONCE
    chunks = np.split(np.arange(len(first)), 1 + np.flatnonzero(np.diff(chunk_of_box)))
    pairs, total = [], 0
    for chunk in chunks:
        own_counts = counts[chunk]
        rows = chunk.repeat(own_counts)
        first_pair_of_box = own_counts.cumsum() - own_counts
        offsets = np.arange(len(rows)) - first_pair_of_box.repeat(own_counts)  # 0, 1, 2, ... for each box
        columns = order[starts[rows] + offsets]
        iou = _iou(first[rows], second[columns], False if crowd is None else crowd[columns])
        kept = np.flatnonzero(iou >= least)
        pairs.append((rows[kept], columns[kept], iou[kept]))
        total += len(kept)
        if total > _MOST_PAIRS:
            raise UserError(
                f"The boxes of one image overlap in more than {_MOST_PAIRS:,} pairs, which is the limit for scoring. "
                "Remove duplicates or boxes with low scores."
            )
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


def clip_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Clips an (N, 4) tensor to an image's height and width, in place, and returns it.

    Detectron2's `Boxes.clip` would wait for the device, to test that the boxes are finite.
    """
    height, width = size
    boxes[:, 0::2].clamp_(0, width)
    boxes[:, 1::2].clamp_(0, height)
    return boxes


def _candidates(
    first: np.ndarray, second: np.ndarray, first_groups: np.ndarray | int, second_groups: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sorts `second` from left to right, so that each box of `first` can only overlap one stretch of it.

    Returns the (B,) order, and the (A,) start and (A,) length of each stretch.
    """
    # Complex numbers sort by the real part first: here by group, and then by x.
    lefts = second_groups + 1j * second[:, 0]
    rights = second_groups + 1j * second[:, 2]
    order = np.argsort(lefts, kind="stable")
    rightmost_so_far = np.maximum.accumulate(rights[order])
    starts = rightmost_so_far.searchsorted(first_groups + 1j * first[:, 0], side="right")
    ends = lefts[order].searchsorted(first_groups + 1j * first[:, 2])
    return order, starts, np.maximum(ends - starts, 0)


def _intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the areas that two arrays of (..., 4) boxes have in common. They must broadcast."""
    width = np.minimum(first[..., 2], second[..., 2]) - np.maximum(first[..., 0], second[..., 0])
    height = np.minimum(first[..., 3], second[..., 3]) - np.maximum(first[..., 1], second[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def _iou(first: np.ndarray, second: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    intersection = _intersection(first, second)
    first_areas = areas(first)
    union = np.where(crowd, first_areas, first_areas + areas(second) - intersection)
    return intersection / np.maximum(union, 1e-12)
