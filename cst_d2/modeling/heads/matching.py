"""Matches anchors or proposals to target boxes."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances
from torch import Tensor


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """(G, M) from (G, 4) and (M, 4). One coordinate at a time, which is several times faster for large M."""
    ax1, ay1, ax2, ay2 = first.T[:, :, None]
    bx1, by1, bx2, by2 = second.T.contiguous()[:, None, :]
    overlap = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    overlap *= torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    union = ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1)).sub_(overlap)
    return overlap.div_(union.clamp_(min=1e-12))


def paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """(R,) from two (R, 4)."""
    sides = torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])
    overlap = sides.clamp(min=0).prod(dim=1)
    return overlap / (Boxes(first).area() + Boxes(second).area() - overlap).clamp(min=1e-12)


def match(matcher: Matcher, targets: Instances, boxes: Tensor, best_floor: float = 0.0) -> tuple[Tensor, Tensor]:
    """What `matcher` gives on the IoU of the two, without its waits for the device.

    A target marked `gt_ignore` matches nothing, but keeps the boxes that overlap it from being negatives.
    Where `matcher` makes a target's best box positive, that box must reach the IoU `best_floor`.

    Returns:
        For each of M boxes, its best target (0 if there is none), and a label: 1 positive, 0 negative, −1 neither.
    """
    labels = torch.full((len(boxes),), matcher.labels[0], dtype=torch.int8, device=boxes.device)
    if len(targets) == 0:
        return torch.zeros_like(labels, dtype=torch.int64), labels
    iou = box_iou(targets.gt_boxes.tensor, boxes)
    if targets.has("gt_ignore"):
        labels.masked_fill_(iou.amax(dim=0) >= matcher.thresholds[1], -1)
        iou.masked_fill_(targets.gt_ignore[:, None], -1)
    best_iou, best = iou.max(dim=0)
    for label, threshold in zip(matcher.labels[1:], matcher.thresholds[1:], strict=False):
        labels.masked_fill_(best_iou >= threshold, label)
    if matcher.allow_low_quality_matches:
        labels.masked_fill_((iou == iou.amax(dim=1, keepdim=True).clamp(min=best_floor)).any(dim=0), 1)
    return best, labels


def of_matched(values: Tensor, matched: Tensor) -> Tensor:
    """`values[matched]`, or zeros for an image without targets."""
    return values[matched] if len(values) else values.new_zeros(*matched.shape, *values.shape[1:])


def is_exact(targets: Instances, matched: Tensor) -> Tensor:
    """Whether each of the `matched` targets is one to regress to."""
    return (
        ~of_matched(targets.gt_loose, matched)
        if targets.has("gt_loose")
        else torch.ones_like(matched, dtype=torch.bool)
    )
