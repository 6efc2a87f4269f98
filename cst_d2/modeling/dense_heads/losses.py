"""The loss formulas of GFL and TOOD, for each element. Probabilities come as logarithms, which keeps them finite."""

import torch
from torch import Tensor


def _cross_entropy(log_p: Tensor, target: Tensor) -> Tensor:
    log_p = log_p.clamp(max=-1e-7)
    return -(target * log_p + (1 - target) * torch.log(-torch.expm1(log_p)))


def quality_focal_loss(log_p: Tensor, quality: Tensor) -> Tensor:
    """|y − p|² · BCE(p, y)."""
    return (quality - log_p.exp()).square() * _cross_entropy(log_p, quality)


def focal_loss(log_p: Tensor, target: Tensor) -> Tensor:
    """With α = 0.25 and γ = 2, for targets of 0 or 1."""
    return (0.25 * target + 0.75 * (1 - target)) * quality_focal_loss(log_p, target)


def distribution_focal_loss(logits: Tensor, distance: Tensor) -> Tensor:
    """Cross-entropy with the two bins on either side of each distance, by nearness. `logits` is (..., bins)."""
    distance = distance.clamp(0, logits.shape[-1] - 1.1)[..., None]
    below, log_p = distance.long(), logits.log_softmax(dim=-1)
    share = distance - below
    return -((1 - share) * log_p.gather(-1, below) + share * log_p.gather(-1, below + 1))[..., 0]
