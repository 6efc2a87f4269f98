"""Greedy non-maximum suppression for a whole batch, which waits for a GPU only once.

torchvision's kernel waits at every call, and one call for all images would also compare the boxes of different images.
So on CUDA, each group of boxes gets a matrix of which box would suppress which. "Keep the boxes that no kept box
suppresses" is then applied to all boxes at once until nothing changes. That has one fixed point, which is the greedy
result (Cluster-NMS; Zheng et al., 2021). Every other device uses torchvision's kernel, which on a CPU is the faster.
"""

from typing import NamedTuple

import torch
from detectron2.layers import batched_nms
from torch import Tensor
from torchvision.ops import nms

_MOST_PAIRS = 2**28  # of boxes in the matrices, at two bytes each
_PAIRS_AT_ONCE = 2**26  # whose overlaps are held in fp32
_ROUNDS = 16  # between two looks at whether anything has changed


class Survivors(NamedTuple):
    """The boxes that NMS has kept in N images, with the best first. Beyond an image's count, its rows hold filler."""

    positions: Tensor  # (N, at most `most`), among an image's L · P boxes
    scores: Tensor  # of the same shape
    counts: list[int]  # how many boxes each image has kept
    candidates: list[int]  # how many it had before, without filler


def suppress(boxes: Tensor, scores: Tensor, iou: float, most: int, classes: Tensor | None = None) -> Survivors:
    """Applies NMS to each of N images, whose boxes come in L groups of P. A box suppresses only within its group.

    Args:
        boxes: (N, L, P, 4).
        scores: (N, L, P), falling within each group. −inf marks filler, which may stand anywhere.
        iou: The IoU above which a better box suppresses another.
        most: The most boxes to keep in each image.
        classes: (N, L, P). If they are given, a box also suppresses only within its class.
    """
    is_usable = scores > -torch.inf
    pair_count = scores.numel() * scores.shape[2]
    method = _by_matrices if boxes.device.type == "cuda" and 0 < pair_count <= _MOST_PAIRS else _one_by_one
    group_classes = None if classes is None else classes.flatten(0, 1)
    is_kept, group_counts = method(boxes.flatten(0, 1), is_usable.flatten(0, 1), group_classes, iou)

    kept_counts, usable_counts = group_counts.view(2, *scores.shape[:2]).sum(2).tolist()
    kept_scores = scores.where(is_kept.view_as(scores), -torch.inf).flatten(1)
    best_scores, positions = kept_scores.sort(dim=1, descending=True, stable=True)
    counts = [min(count, most) for count in kept_counts]
    return Survivors(positions[:, :most], best_scores[:, :most], counts, usable_counts)


def _one_by_one(boxes: Tensor, is_usable: Tensor, classes: Tensor | None, iou: float) -> tuple[Tensor, Tensor]:
    """Applies torchvision's NMS to each of G groups of (G, P, 4) boxes, which come with the best first.

    Returns:
        (G, P), whether each box is kept. Then (2, G) on the CPU: each group's count of kept and of usable boxes.
    """
    is_kept = torch.zeros_like(is_usable)
    for group in range(len(boxes)):
        rows = is_usable[group].nonzero()[:, 0]
        ranks = -rows.float()  # as scores, these keep the given order even where the true scores tie
        if classes is None:
            kept = nms(boxes[group, rows], ranks, iou)
        else:
            kept = batched_nms(boxes[group, rows], ranks, classes[group, rows], iou)
        is_kept[group].index_fill_(0, rows[kept], True)
    return is_kept, torch.stack([is_kept, is_usable]).sum(2).cpu()


def _by_matrices(boxes: Tensor, is_usable: Tensor, classes: Tensor | None, iou: float) -> tuple[Tensor, Tensor]:
    """Applies Cluster-NMS, with the arguments and the result of `_one_by_one`. Its masks are (G, 1, P) in fp16."""
    suppresses = _suppression_matrices(boxes, classes, iou)
    usable = is_usable.half()[:, None]
    kept = usable.clone()
    kept_before, suppressor_counts = torch.empty_like(usable), torch.empty_like(usable)
    while True:
        for _ in range(_ROUNDS):
            kept, kept_before = kept_before, kept
            torch.bmm(kept_before, suppresses, out=suppressor_counts)  # `out` also keeps autocast away
            torch.lt(suppressor_counts, usable, out=kept)  # a usable box is kept if no kept box suppresses it
        masks = torch.stack([kept > 0, is_usable[:, None], kept != kept_before])[:, :, 0]
        counts = masks.sum(2).cpu()  # the only wait
        has_changed = counts[2].any()
        if not has_changed:
            return masks[0], counts[:2]


def _suppression_matrices(boxes: Tensor, classes: Tensor | None, iou: float) -> Tensor:
    """Returns (G, P, P) in fp16: 1 where the row's box comes before the column's, and their IoU is above `iou`."""
    group_count, box_count = boxes.shape[:2]
    x1, y1, x2, y2 = boxes.movedim(2, 0).contiguous()
    scaled_areas = (x2 - x1) * (y2 - y1) * iou
    negated_areas = -scaled_areas
    matrices = boxes.new_empty(group_count, box_count, box_count, dtype=torch.half)
    band_height = max(1, _PAIRS_AT_ONCE // (group_count * box_count))
    for first in range(0, box_count, band_height):  # each band of rows is filled from the diagonal on
        rows = slice(None), slice(first, first + band_height), None
        columns = slice(None), None, slice(first, None)
        width = torch.minimum(x2[rows], x2[columns]).sub_(torch.maximum(x1[rows], x1[columns])).clamp_(min=0)
        height = torch.minimum(y2[rows], y2[columns]).sub_(torch.maximum(y1[rows], y1[columns]))
        if classes is not None:
            width *= classes[rows] == classes[columns]
        # With the overlap o and the areas a and b, o / (a + b − o) > t is the same as (1 + t) · o − t · a > t · b.
        left_side = torch.addcmul(negated_areas[rows], width, height, value=1 + iou, out=width)
        torch.gt(left_side, scaled_areas[columns], out=matrices[:, first : first + band_height, first:])
        del width, height, left_side  # before the next band's are made
    return matrices.triu_(1)
