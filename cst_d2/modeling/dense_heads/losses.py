"""The loss formulas of GFL and TOOD. Each gives a loss for every element, and reduces nothing.

A probability p comes as its logarithm, which keeps the losses and their gradients finite.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_EPSILON = 1e-7  # as in torchvision's GIoU loss


def quality_focal_loss(log_p: Tensor, quality: Tensor) -> Tensor:
    """Returns |y − p|² · BCE(p, y) for targets y from 0 to 1, the `quality`, which have the shape of `log_p`."""
    return (quality - log_p.exp()).square() * _binary_cross_entropy(log_p, quality)


def quality_focal_loss_with_logits(logits: Tensor, quality: Tensor) -> Tensor:
    """Returns the `quality_focal_loss` of the probabilities sigmoid(`logits`), in half as many operators."""
    return (logits.sigmoid() - quality).square() * F.binary_cross_entropy_with_logits(logits, quality, reduction="none")


def focal_loss(log_p: Tensor, target: Tensor) -> Tensor:
    """Returns RetinaNet's focal loss with α = 0.25 and γ = 2, for targets of 0 or 1 that have the shape of `log_p`."""
    alpha = 0.25 * target + 0.75 * (1 - target)
    return alpha * quality_focal_loss(log_p, target)


def distribution_focal_loss(logits: Tensor, distance: Tensor) -> Tensor:
    """Returns the cross-entropy with the two bins on either side of each distance, each weighted by its nearness.

    Args:
        logits: (..., B), for the distances 0 to B − 1.
        distance: (...), the true ones. The result has this shape.
    """
    bins = torch.arange(logits.shape[-1], device=logits.device)
    distance = distance.clamp(0, len(bins) - 1.1)[..., None]
    negated_shares = (distance - bins).abs_().sub_(1).clamp_(max=0)
    return (negated_shares * logits.log_softmax(dim=-1)).sum(dim=-1)


def giou_loss_of_distances(predicted: Tensor, true: Tensor) -> Tensor:
    """Returns (...), the generalised IoU loss between pairs of boxes that are measured from one point each.

    Both arguments are (..., 4), the distances from that point to the left, top, right and bottom.
    """
    boxes = torch.stack([predicted, true, torch.minimum(predicted, true), torch.maximum(predicted, true)])
    widths, heights = boxes.unflatten(-1, (2, 2)).sum(dim=-2).relu().unbind(-1)
    predicted_area, true_area, overlap, hull = (widths * heights).unbind()
    union = predicted_area + true_area - overlap + _EPSILON
    return 2 - overlap / union - union / (hull + _EPSILON)


def _binary_cross_entropy(log_p: Tensor, target: Tensor) -> Tensor:
    log_p = log_p.clamp(max=-1e-7)
    return -(target * log_p + (1 - target) * torch.log(-torch.expm1(log_p)))
