"""Greedy NMS for a whole batch, with one wait for a GPU.

torchvision's kernel waits at every call, and one call for all images would compare the boxes of different images too.
So on a GPU, each group of boxes gets a matrix of which box would suppress which. "Keep the boxes that no kept box
suppresses" is then applied to all boxes at once until nothing changes. That has one fixed point, the greedy result
(Cluster-NMS; Zheng et al., 2021). A CPU is faster with torchvision's loop.
"""

from typing import NamedTuple

import torch
from detectron2.layers import batched_nms
from torch import Tensor
from torchvision.ops import nms

_MOST_PAIRS = 2**28  # in the matrices, at two bytes each
_PAIRS_AT_ONCE = 2**26  # whose overlaps are held in fp32
_ROUNDS = 16  # between two looks at whether anything has changed


class Survivors(NamedTuple):
    positions: Tensor  # (N, at most `most`), best first, among an image's L · P boxes; beyond its count, filler
    counts: list[int]
    candidates: list[int]  # how many boxes of each image were not filler


def suppress(boxes: Tensor, scores: Tensor, iou: float, most: int, classes: Tensor | None = None) -> Survivors:
    """The `most` best boxes of each of N images that NMS leaves.

    Args:
        boxes: (N, L, P, 4). A box suppresses only within its group of P, and its class if `classes` (N, L, P) is given.
        scores: (N, L, P), falling within each group. −inf marks filler, which may stand anywhere.
    """
    usable = scores > -torch.inf
    by_matrices = not boxes.is_cpu and 0 < scores.numel() * scores.shape[2] <= _MOST_PAIRS
    groups = boxes.flatten(0, 1), usable.flatten(0, 1), None if classes is None else classes.flatten(0, 1)
    keep, tallies = (_by_matrices if by_matrices else _one_by_one)(*groups, iou)
    kept, candidates = tallies.view(2, *scores.shape[:2]).sum(2).tolist()
    order = scores.where(keep.view_as(scores), -torch.inf).flatten(1).argsort(dim=1, descending=True, stable=True)
    return Survivors(order[:, :most], [min(count, most) for count in kept], candidates)


def _one_by_one(boxes: Tensor, usable: Tensor, classes: Tensor | None, iou: float) -> tuple[Tensor, Tensor]:
    """For G groups: which boxes are kept, (G, P); and on the host, how many are kept and how many usable, (2, G)."""
    keep = torch.zeros_like(usable)
    for group, (own, mask) in enumerate(zip(boxes, usable, strict=True)):
        rows = mask.nonzero()[:, 0]
        given = own[rows], -rows.float()
        kept = nms(*given, iou) if classes is None else batched_nms(*given, classes[group, rows], iou)
        keep[group].index_fill_(0, rows[kept], True)
    return keep, torch.stack([keep, usable]).sum(2).cpu()


def _by_matrices(boxes: Tensor, usable: Tensor, classes: Tensor | None, iou: float) -> tuple[Tensor, Tensor]:
    """As `_one_by_one`. The `out` arguments also keep autocast away."""
    suppresses, allowed = _suppression_matrices(boxes, classes, iou), usable.half()[:, None]
    keep, before, hits = allowed.clone(), torch.empty_like(allowed), torch.empty_like(allowed)
    while True:
        for _ in range(_ROUNDS):
            keep, before = before, keep
            torch.lt(torch.bmm(before, suppresses, out=hits), allowed, out=keep)
        masks = torch.stack([keep > 0, usable[:, None], keep != before])[:, :, 0]
        tallies = masks.sum(2).cpu()
        if not tallies[2].any():
            return masks[0], tallies[:2]


def _suppression_matrices(boxes: Tensor, classes: Tensor | None, iou: float) -> Tensor:
    """(G, P, P): 1 where the row's box comes before the column's, and their IoU is above `iou`."""
    count, size = boxes.shape[:2]
    x1, y1, x2, y2 = boxes.movedim(2, 0).contiguous()
    limits = (x2 - x1) * (y2 - y1) * iou
    negated, matrices = -limits, boxes.new_empty(count, size, size, dtype=torch.half)
    step = max(1, _PAIRS_AT_ONCE // (count * size))
    for first in range(0, size, step):  # bands of rows, each from the diagonal on
        rows, columns = (slice(None), slice(first, first + step), None), (slice(None), None, slice(first, None))
        width = torch.minimum(x2[rows], x2[columns]).sub_(torch.maximum(x1[rows], x1[columns])).clamp_(min=0)
        height = torch.minimum(y2[rows], y2[columns]).sub_(torch.maximum(y1[rows], y1[columns]))
        if classes is not None:
            width *= classes[rows] == classes[columns]
        # With the overlap o and the areas a and b, o / (a + b − o) > t is (1 + t) · o − t · a > t · b.
        torch.addcmul(negated[rows], width, height, value=1 + iou, out=width)
        torch.gt(width, limits[columns], out=matrices[:, first : first + step, first:])
        del width, height
    return matrices.triu_(1)
