"""The loss formulas of GFL and TOOD. Each gives a loss for every element, and reduces nothing.

A probability p comes as its logarithm, which keeps the losses and their gradients finite.
"""

import torch
from torch import Tensor


def quality_focal_loss(log_p: Tensor, quality: Tensor) -> Tensor:
    """Returns |y − p|² · BCE(p, y) for targets y from 0 to 1, the `quality`, which have the shape of `log_p`."""
    return (quality - log_p.exp()).square() * _binary_cross_entropy(log_p, quality)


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
    distance = distance.clamp(0, logits.shape[-1] - 1.1)[..., None]
    lower_bin = distance.long()
    upper_share = distance - lower_bin
    log_p = logits.log_softmax(dim=-1)
    log_likelihood = (1 - upper_share) * log_p.gather(-1, lower_bin) + upper_share * log_p.gather(-1, lower_bin + 1)
    return -log_likelihood[..., 0]


def _binary_cross_entropy(log_p: Tensor, target: Tensor) -> Tensor:
    log_p = log_p.clamp(max=-1e-7)
    return -(target * log_p + (1 - target) * torch.log(-torch.expm1(log_p)))
