"""Which cells learn which box: ATSS and TOOD's task-aligned assignment. There are M cells and G ≥ 1 boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cst_d2.modeling.matching import box_iou

_MARGIN = 0.01  # pixels by which a positive cell's point lies inside its box


@dataclass
class Assignment:
    matched: Tensor  # (M,) each cell's box; any box for a negative
    positive: Tensor  # (M,)
    quality: Tensor  # (M,) from 0 to 1, and 0 for a negative


def distances(points: Tensor, boxes: Tensor) -> Tensor:
    """From (..., 2) points to the left, top, right and bottom of (..., 4) boxes."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)


def _settle(claims: Tensor, candidates: Tensor, iou: Tensor) -> tuple[Tensor, Tensor]:
    """`claims` on the (G, C) `candidates`. A cell that several boxes claim goes to the one with the highest IoU."""
    claimed = torch.zeros_like(iou, dtype=torch.bool).scatter_(1, candidates, claims)
    best, matched = iou.masked_fill(~claimed, -1).max(dim=0)
    return matched, best >= 0


def assign_atss(points: Tensor, sides: Tensor, levels: Sequence[int], boxes: Tensor, nearest: int = 9) -> Assignment:
    """Each cell has a square anchor of `sides` around its point; `levels` counts the cells. Quality is centerness."""
    iou = box_iou(boxes, torch.cat([points - sides[:, None] / 2, points + sides[:, None] / 2], dim=1))
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    away = (centres[:, :1] - points[:, 0]).square() + (centres[:, 1:] - points[:, 1]).square()
    parts, first = [], 0
    for level in away.split(list(levels), dim=1):
        parts.append(level.topk(min(nearest, level.shape[1]), largest=False).indices + first)
        first += level.shape[1]
    candidates = torch.cat(parts, dim=1)
    overlaps = iou.gather(1, candidates)
    inside = distances(points[candidates], boxes[:, None]).amin(dim=2) > _MARGIN
    threshold = overlaps.mean(dim=1, keepdim=True) + overlaps.std(dim=1, keepdim=True)
    matched, positive = _settle((overlaps >= threshold) & inside, candidates, iou)

    pairs = distances(points, boxes[matched]).view(-1, 2, 2)  # (left, top), (right, bottom)
    centerness = (pairs.amin(dim=1) / pairs.amax(dim=1)).prod(dim=1).sqrt()
    return Assignment(matched, positive, torch.where(positive, centerness, 0))


def assign_aligned(
    points: Tensor | None, predicted: Tensor, scores: Tensor, boxes: Tensor, top: int = 13, power: int = 6
) -> Assignment:
    """`predicted` (M, 4) are the cells' boxes, and `scores` (G, M) their probabilities of each box's class.

    Quality is the alignment t = p · IoU^power, scaled so that a box's best cell gets the highest IoU among its cells.
    Of the `top` cells, those whose `points` lie outside the box are dropped.
    """
    iou = box_iou(boxes, predicted)
    alignment = scores * iou**power
    best, candidates = alignment.topk(min(top, len(predicted)))
    inside = True if points is None else distances(points[candidates], boxes[:, None]).amin(dim=2) > _MARGIN
    matched, positive = _settle((best > 0) & inside, candidates, iou)

    own_alignment, own_iou = (values.gather(0, matched[None])[0] * positive for values in (alignment, iou))
    most_aligned, most_iou = (
        own.new_zeros(len(boxes)).scatter_reduce_(0, matched, own, "amax") for own in (own_alignment, own_iou)
    )
    return Assignment(matched, positive, own_alignment / (most_aligned[matched] + 1e-7) * most_iou[matched])
