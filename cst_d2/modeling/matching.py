"""Matches anchors or proposals to target boxes."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes
from torch import Tensor

from cst_d2.modeling.targets import PaddedTargets

NEGATIVE, POSITIVE, IGNORED = 0, 1, -1  # the labels of Detectron2's `Matcher`


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the (..., G, M) IoUs between (..., G, 4) and (..., M, 4) boxes.

    It takes one coordinate at a time, which for a large M is several times faster than Detectron2's `pairwise_iou`.
    """
    left_a, top_a, right_a, bottom_a = first[..., None].unbind(-2)
    left_b, top_b, right_b, bottom_b = second.transpose(-1, -2).contiguous().split(1, dim=-2)
    overlap = torch.minimum(right_a, right_b).sub_(torch.maximum(left_a, left_b)).clamp_(min=0)
    overlap *= torch.minimum(bottom_a, bottom_b).sub_(torch.maximum(top_a, top_b)).clamp_(min=0)
    area_a = (right_a - left_a) * (bottom_a - top_a)
    area_b = (right_b - left_b) * (bottom_b - top_b)
    union = (area_a + area_b).sub_(overlap)
    return overlap.div_(union.clamp_(min=1e-12))


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the (R,) IoUs between the boxes in the same row of two (R, 4) tensors."""
    sides = torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])
    overlap = sides.clamp(min=0).prod(dim=1)
    union = Boxes(first).area() + Boxes(second).area() - overlap
    return overlap / union.clamp(min=1e-12)


def match(
    matcher: Matcher,
    targets: PaddedTargets,
    boxes: Tensor,
    best_floor: float = 0.0,
    *,
    excluded: Tensor | None = None,
    reassign_best: bool = False,
) -> tuple[Tensor, Tensor]:
    """Matches the boxes of a batch to its targets as `matcher` would, but without waiting for the device.

    An ignored target matches nothing, but keeps the boxes that overlap it from being negatives.

    Args:
        matcher: Gives the IoU thresholds and their labels, and whether each target's best box is always positive.
        targets: The labels of N images.
        boxes: (N, M, 4), or (M, 4) if all images have the same.
        best_floor: The IoU that a target's best box must reach to be made positive for that reason alone.
        excluded: (N, M), true for the boxes that are never positive, and that no target may take for its best.
        reassign_best: Whether a target's best box is matched to it even if that box overlaps another target more.

    Returns:
        Two (N, M) tensors. The first is the position of each box's best target, or 0 if there is none. The second is
        its label: `POSITIVE`, `NEGATIVE` or `IGNORED`.
    """
    box_count = boxes.shape[-2]
    all_labels = boxes.new_full((len(targets.counts), box_count), matcher.labels[0], dtype=torch.int8)
    all_matches = []
    for images, group in targets.groups(box_count):
        labels = all_labels[images]  # a view, which is filled in place
        iou = box_iou(group.boxes, boxes[images] if boxes.dim() == 3 else boxes)
        # A box near any target is no negative. The targets that are not ignored then give it its final label.
        labels.masked_fill_(iou.amax(dim=1) >= matcher.thresholds[1], IGNORED)
        iou.masked_fill_(group.ignore[..., None], -1)
        if excluded is not None:
            iou.masked_fill_(excluded[images, None], -1)
        best_iou, matches = iou.max(dim=1)
        for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:-1], strict=True):
            labels.masked_fill_(best_iou >= threshold, label)
        if matcher.allow_low_quality_matches:
            best_of_each_target = iou.amax(dim=2, keepdim=True).clamp(min=best_floor)
            is_best = iou == best_of_each_target
            is_best_of_any = is_best.any(dim=1)
            labels.masked_fill_(is_best_of_any, POSITIVE)
            if reassign_best:  # of several targets with the same best box, the last gets it
                last_target = is_best.shape[1] - 1 - is_best.flip(1).byte().argmax(dim=1)
                matches = torch.where(is_best_of_any, last_target, matches)
        all_matches.append(matches)
    return torch.cat(all_matches), all_labels
