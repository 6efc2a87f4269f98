"""Decides which of an image's M cells learn which of its G ≥ 1 boxes, by ATSS or by TOOD's task alignment."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cst_d2.modeling.batching import starts_of
from cst_d2.modeling.dense_heads.cells import distances_to_sides
from cst_d2.modeling.matching import box_iou

_MARGIN = 0.01  # in pixels, by which a positive cell's point must lie inside its box


@dataclass
class Assignment:
    """Which box each of M cells learns. For a batch, each field has the images as a first axis."""

    matched: Tensor  # (M,), the position of the cell's box; for a negative cell it is any box
    positive: Tensor  # (M,), whether the cell learns an object
    quality: Tensor  # (M,), how well it suits its box, from 0 to 1; for a negative cell it is 0


def assign_atss(
    points: Tensor, anchor_sides: Tensor, level_sizes: Sequence[int], boxes: Tensor, nearest: int = 9
) -> Assignment:
    """Assigns cells by adaptive training sample selection (Zhang et al., 2020). Their quality is their centerness.

    A box's candidates are the cells nearest to its centre on each level. Of those, it takes the ones inside it whose
    anchor's IoU reaches the candidates' mean plus their standard deviation.

    Args:
        points: (M, 2), the x and y of each cell.
        anchor_sides: (M,), the side of the square anchor around each point.
        level_sizes: How many cells each level has.
        boxes: (G, 4).
        nearest: The number of a box's candidates on each level.
    """
    anchors = torch.cat([points - anchor_sides[:, None] / 2, points + anchor_sides[:, None] / 2], dim=1)
    iou = box_iou(boxes, anchors)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    squared_distances = (centres[:, :1] - points[:, 0]).square() + (centres[:, 1:] - points[:, 1]).square()
    levels = squared_distances.split(list(level_sizes), dim=1)
    nearest_by_level = [
        level.topk(min(nearest, level.shape[1]), largest=False).indices + level_start
        for level, level_start in zip(levels, starts_of(level_sizes), strict=True)
    ]
    candidates = torch.cat(nearest_by_level, dim=1)

    candidate_iou = iou.gather(1, candidates)
    threshold = candidate_iou.mean(dim=1, keepdim=True) + candidate_iou.std(dim=1, keepdim=True)
    claims = (candidate_iou >= threshold) & is_inside(points[candidates], boxes)
    matched, cell_iou = _settle_claims(claims, candidates, iou)
    positive = cell_iou >= 0

    opposite_sides = distances_to_sides(points, boxes[matched]).view(-1, 2, 2)  # (left, top) and (right, bottom)
    centerness = (opposite_sides.amin(dim=1) / opposite_sides.amax(dim=1)).prod(dim=1).sqrt()
    return Assignment(matched, positive, torch.where(positive, centerness, 0))


def assign_aligned(iou: Tensor, scores: Tensor, top: int, power: int, may_claim: Tensor | None = None) -> Assignment:
    """Assigns to each box the cells that already predict it best, by the alignment score · IoU^power (TOOD).

    A cell's quality is its alignment, scaled so that a box's best cell gets the highest IoU among that box's cells.

    Args:
        iou: (..., G, M), between each box and the box that each cell predicts.
        scores: (..., G, M), each cell's probability of each box's class. At 0 the cell is never assigned to the box.
        top: The most cells of one box.
        power: The exponent of the IoU, which is even.
        may_claim: (..., G, M). Of a box's best cells, those for which this is false are dropped.
    """
    alignment = iou.square().pow_(power // 2).mul_(scores)  # PyTorch multiplies out only the powers up to 3
    best_alignments, candidates = alignment.topk(min(top, iou.shape[-1]), sorted=False)
    claims = best_alignments > 0
    if may_claim is not None:
        claims &= may_claim.gather(-1, candidates)
    matched, cell_iou = _settle_claims(claims, candidates, iou)

    positive = cell_iou >= 0
    cell_alignment = alignment.gather(-2, matched.unsqueeze(-2)).squeeze(-2) * positive
    zeros = iou.new_zeros(iou.shape[:-1])
    highest_alignment = zeros.scatter_reduce(-1, matched, cell_alignment, "amax")
    highest_iou = zeros.scatter_reduce(-1, matched, cell_iou, "amax")
    factors = highest_iou / (highest_alignment + 1e-7)
    return Assignment(matched, positive, cell_alignment * factors.gather(-1, matched))


def is_inside(points: Tensor, boxes: Tensor) -> Tensor:
    """Says for (..., G, 4) boxes whether each of their (G, C, 2) points, or of (C, 2) common ones, lies inside."""
    x, y = points.unbind(-1)
    left, top, right, bottom = boxes[..., None].unbind(-2)
    return torch.minimum(torch.minimum(x - left, right - x), torch.minimum(y - top, bottom - y)) > _MARGIN


def _settle_claims(claims: Tensor, candidates: Tensor, iou: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each cell to the box with the highest IoU among those that claim it.

    Args:
        claims: (..., G, C), whether a box claims each of its candidates.
        candidates: (..., G, C), their positions among the cells.
        iou: (..., G, M).

    Returns:
        Two (..., M) tensors: the position of each cell's box, and the IoU with it, which is −1 if no box claims it.
    """
    claimed_iou = iou.gather(-1, candidates).masked_fill_(~claims, -1)
    best_iou, matched = torch.full_like(iou, -1).scatter_(-1, candidates, claimed_iou).max(dim=-2)
    return matched, best_iou
