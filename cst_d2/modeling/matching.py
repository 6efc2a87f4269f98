"""Matches anchors or proposals to target boxes."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.modeling.batching import PaddedTargets

_PAIRS_ON_CPU, _PAIRS_ON_GPU = 2**18, 2**26  # of a target and a box, up to which images are matched together


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """(..., G, M) from (..., G, 4) and (..., M, 4). One coordinate at a time is several times faster for large M."""
    ax1, ay1, ax2, ay2 = first.movedim(-1, 0)[..., None]
    bx1, by1, bx2, by2 = second.movedim(-1, 0).contiguous()[..., None, :]
    overlap = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    overlap *= torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    union = ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1)).sub_(overlap)
    return overlap.div_(union.clamp_(min=1e-12))


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """(R,) from two (R, 4)."""
    sides = torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])
    overlap = sides.clamp(min=0).prod(dim=1)
    return overlap / (Boxes(first).area() + Boxes(second).area() - overlap).clamp(min=1e-12)


def match(matcher: Matcher, targets: PaddedTargets, boxes: Tensor, best_floor: float = 0.0) -> tuple[Tensor, Tensor]:
    """What `matcher` gives on the IoU of the two, without its waits for the device.

    An ignored target matches nothing, but keeps the boxes that overlap it from being negatives.
    Where `matcher` makes a target's best box positive, that box must reach the IoU `best_floor`.

    Args:
        boxes: (N, M, 4), or (M, 4) if all images have the same.

    Returns:
        (N, M) each: a box's best target (0 if there is none), and a label: 1 positive, 0 negative, −1 neither.
    """
    images, most = targets.ignore.shape
    step = max(1, (_PAIRS_ON_CPU if boxes.is_cpu else _PAIRS_ON_GPU) // max(1, most * boxes.shape[-2]))
    labels, best = boxes.new_full((images, boxes.shape[-2]), matcher.labels[0], dtype=torch.int8), []
    for part in (slice(first, first + step) for first in range(0, images, step)):
        used, own = slice(max(1, *targets.counts[part])), labels[part]
        iou = box_iou(targets.boxes[part, used], boxes[part] if boxes.dim() == 3 else boxes)
        own.masked_fill_(iou.amax(dim=1) >= matcher.thresholds[1], -1)
        best_iou, positions = iou.masked_fill_(targets.ignore[part, used, None], -1).max(dim=1)
        for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:], strict=False):
            own.masked_fill_(best_iou >= threshold, label)
        if matcher.allow_low_quality_matches:
            own.masked_fill_((iou == iou.amax(dim=2, keepdim=True).clamp(min=best_floor)).any(dim=1), 1)
        best.append(positions)
    return torch.cat(best), labels


def is_exact(targets: Instances, matched: Tensor) -> Tensor:
    """Whether each of the `matched` targets is one to regress to."""
    return ~targets.gt_loose[matched] if targets.has("gt_loose") else torch.ones_like(matched, dtype=torch.bool)
