"""Box geometry."""

from typing import TYPE_CHECKING

import numpy as np

from cst_d2.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PAIRS = 20_000_000  # of a detection and a label
_AT_ONCE = 50_000  # pairs that are compared


def _shared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The areas that boxes have in common, from (..., 4) corners that broadcast."""
    wide, high = (
        np.minimum(first[..., at + 2], second[..., at + 2]) - np.maximum(first[..., at], second[..., at])
        for at in (0, 1)
    )
    return np.maximum(wide, 0) * np.maximum(high, 0)


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) areas from (A, 4) and (B, 4) corners."""
    return _shared(first[:, None], second)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _iou(first: np.ndarray, second: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    shared, own = _shared(first, second), areas(first)
    return shared / np.maximum(np.where(crowd, own, own + areas(second) - shared), 1e-12)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) IoUs from (A, 4) and (B, 4) corners."""
    return _iou(first[:, None], second)


def overlapping_pairs(
    first: np.ndarray,
    second: np.ndarray,
    least: float,
    groups: tuple[np.ndarray | int, np.ndarray | int] = (0, 0),
    crowd: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    """The positions in (A, 4) `first` and in (B, 4) `second`, and the IoU, of the pairs whose IoU reaches `least` > 0.

    Only boxes with the same number in `groups`, (A,) and (B,), make a pair. With a box of `second` that is a `crowd`,
    (B,), the IoU is the share of the other box that lies in it, as in COCO. The (A, B) matrix is never made, because
    that of a crowded image would not fit in memory.
    """
    # Complex numbers sort by the real part first: here by group, and then from left to right.
    order = np.argsort(lefts := groups[1] + 1j * second[:, 0], kind="stable")
    reach = np.maximum.accumulate((groups[1] + 1j * second[:, 2])[order])
    starts = reach.searchsorted(groups[0] + 1j * first[:, 0], side="right")
    counts = np.maximum(lefts[order].searchsorted(groups[0] + 1j * first[:, 2]) - starts, 0)
    pairs, total = [], 0
    for part in np.split(np.arange(len(first)), 1 + np.flatnonzero(np.diff(counts.cumsum() // _AT_ONCE))):
        rows, ends = part.repeat(counts[part]), counts[part].cumsum()
        columns = order[np.arange(len(rows)) + (starts[part] + counts[part] - ends).repeat(counts[part])]
        iou = _iou(first[rows], second[columns], False if crowd is None else crowd[columns])
        kept = np.flatnonzero(iou >= least)
        pairs.append((rows[kept], columns[kept], iou[kept]))
        if (total := total + len(kept)) > _MOST_PAIRS:
            raise UserError(
                f"The boxes of one image overlap in more than {_MOST_PAIRS:,} pairs, which is the limit for scoring. "
                "Remove duplicates or boxes with low scores."
            )
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


def clip_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Clip (N, 4) corners to a height and width, in place. Detectron2's `Boxes.clip` would wait for the device."""
    boxes[:, 0::2].clamp_(0, size[1])
    boxes[:, 1::2].clamp_(0, size[0])
    return boxes
