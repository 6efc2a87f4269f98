"""The loss formulas, as functions without state."""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss


def softmax_focal_loss(logits: Tensor, classes: Tensor, gamma: float) -> Tensor:
    """(1 − p)^γ · (−log p) for each of R boxes, p being the probability of its class. `logits` is (R, K + 1)."""
    cross_entropy = F.cross_entropy(logits.float(), classes, reduction="none")
    # The floor keeps the slope of the power finite at p = 1 when γ < 1.
    return (-torch.expm1(-cross_entropy)).clamp(min=1e-12) ** gamma * cross_entropy


def reweighted_loss(
    losses: Tensor, weights: Tensor, foreground: Tensor, background: Tensor, *, separate_means: bool
) -> Tensor:
    """Equation 6. All arguments are (N, S): S boxes of each of N images. Boxes in neither mask do not count.

    Pooled: (Σ c·L_fg + Σ L_bg) / (N_f + N_b) over the batch.
    Separate: Σ c·L_fg / N_f + Σ L_bg / N_b for each image, then the mean over images.
    """
    sums = torch.stack([(losses * weights * foreground).sum(1), (losses * background).sum(1)])
    counts = torch.stack([foreground.sum(1), background.sum(1)])
    if separate_means:
        return (sums / counts.clamp(min=1)).sum(0).mean()
    return sums.sum() / counts.sum().clamp(min=1)


def box_regression_loss(
    deltas: Tensor, boxes: Tensor, targets: Tensor, mask: Tensor, transform: Box2BoxTransform, kind: str, beta: float
) -> Tensor:
    """The loss of moving each of `boxes` towards its target by `deltas`, all (R, 4): (R,), and 0 outside `mask`."""
    unit = torch.cat([boxes.new_zeros(2), boxes.new_ones(2)])  # stands in for boxes that may have no area
    boxes, targets = torch.where(mask[:, None], boxes, unit), torch.where(mask[:, None], targets, unit)
    if kind == "giou":
        return generalized_box_iou_loss(transform.apply_deltas(deltas, boxes), targets) * mask
    # `transform.get_deltas`, without its assertion that waits for the device.
    size, target_size = boxes[:, 2:] - boxes[:, :2], targets[:, 2:] - targets[:, :2]
    shift = (targets[:, :2] + target_size / 2 - boxes[:, :2] - size / 2) / size
    wanted = torch.cat([shift, torch.log(target_size / size)], dim=1).unbind(1)
    scaled = torch.stack([column * weight for column, weight in zip(wanted, transform.weights, strict=True)], dim=1)
    return F.smooth_l1_loss(deltas.float(), scaled, beta=beta, reduction="none").sum(1) * mask
