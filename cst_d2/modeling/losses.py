"""The loss formulas of the two-stage detectors, among them the paper's Equation 6."""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss


def softmax_focal_loss(logits: Tensor, classes: Tensor, gamma: float) -> Tensor:
    """Returns the focal loss (1 − p)^γ · (−log p) of each box, where p is the probability of its true class.

    Args:
        logits: (R, K + 1).
        classes: (R,), with K for the background.
        gamma: γ. At 0 the loss is the cross-entropy.

    Returns:
        (R,).
    """
    cross_entropy = F.cross_entropy(logits.float(), classes, reduction="none")
    one_minus_p = -torch.expm1(-cross_entropy)
    # The floor keeps the slope of the power finite at p = 1 when γ < 1.
    return one_minus_p.clamp(min=1e-12) ** gamma * cross_entropy


def reweighted_loss(
    losses: Tensor, weights: Tensor, foreground: Tensor, background: Tensor, *, separate_means: bool
) -> Tensor:
    """Averages the losses of sampled boxes, weighting those in the foreground by their consistency c (Equation 6).

    Args:
        losses: (N, S), the loss L of each box.
        weights: (N, S), the consistency of the target that each box has matched.
        foreground: (N, S), true for the N_f boxes that show an object.
        background: (N, S), true for the N_b boxes that show none. A box in neither mask does not count.
        separate_means: If true, the result is the mean over the images of Σ c·L_fg / N_f + Σ L_bg / N_b, as the
            equation is printed. Otherwise it is (Σ c·L_fg + Σ L_bg) / (N_f + N_b) over the batch, as in Detectron2.

    Returns:
        A scalar.
    """
    foreground_sums = (losses * weights * foreground).sum(1)
    background_sums = (losses * background).sum(1)
    sums = torch.stack([foreground_sums, background_sums])
    counts = torch.stack([foreground.sum(1), background.sum(1)])
    if separate_means:
        return (sums / counts.clamp(min=1)).sum(0).mean()
    return sums.sum() / counts.sum().clamp(min=1)


def box_regression_loss(
    deltas: Tensor, boxes: Tensor, targets: Tensor, mask: Tensor, transform: Box2BoxTransform, kind: str, beta: float
) -> Tensor:
    """Returns the loss of moving each box towards its target by the predicted deltas.

    Args:
        deltas: (R, 4), the predicted moves.
        boxes: (R, 4), the anchors or proposals.
        targets: (R, 4), the boxes that they should become.
        mask: (R,), true for the boxes that count.
        transform: Defines what the deltas mean.
        kind: "giou" or "smooth_l1".
        beta: The error at which the smooth L1 loss turns from quadratic to linear.

    Returns:
        (R,), with 0 outside `mask`.
    """
    unit_box = torch.cat([boxes.new_zeros(2), boxes.new_ones(2)])  # stands in for boxes that may have no area
    boxes = torch.where(mask[:, None], boxes, unit_box)
    targets = torch.where(mask[:, None], targets, unit_box)
    if kind == "giou":
        return generalized_box_iou_loss(transform.apply_deltas(deltas, boxes), targets) * mask
    target_deltas = _deltas_between(boxes, targets, transform)
    return F.smooth_l1_loss(deltas.float(), target_deltas, beta=beta, reduction="none").sum(1) * mask


def _deltas_between(boxes: Tensor, targets: Tensor, transform: Box2BoxTransform) -> Tensor:
    """Returns what `transform.get_deltas` does, without its assertion, which would wait for the device."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    target_sizes = targets[:, 2:] - targets[:, :2]
    shifts = (targets[:, :2] + target_sizes / 2 - boxes[:, :2] - sizes / 2) / sizes
    columns = torch.cat([shifts, torch.log(target_sizes / sizes)], dim=1).unbind(1)
    return torch.stack([column * weight for column, weight in zip(columns, transform.weights, strict=True)], dim=1)
