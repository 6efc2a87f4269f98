"""Distribution consistency reweighting (DCR): how far two networks agree on a box's class (Equations 4 and 5)."""

import math

import torch
from torch import Tensor


def l1_consistency(first: Tensor, second: Tensor) -> Tensor:
    """Computes Equation 4, 2 · (1 − sigmoid(‖p₁ − p₂‖₁)).

    Args:
        first: (R, K + 1), one network's distribution over the K classes and the background, for each of R boxes.
        second: (R, K + 1), the other network's.

    Returns:
        (R,), from 1 for equal distributions down to 0.238 for disjoint ones.
    """
    distances = (first - second).abs().sum(dim=1)
    return 2 * (1 - torch.sigmoid(distances))


def js_consistency(first: Tensor, second: Tensor, power: float) -> Tensor:
    """Computes Equation 5 as (1 − JS)^β, with the Jensen-Shannon divergence in bits.

    The paper prints JS^β, which would favour disagreement, against its own text.

    Args:
        first: (R, K + 1), one network's distribution over the K classes and the background, for each of R boxes.
        second: (R, K + 1), the other network's.
        power: β.

    Returns:
        (R,), from 1 for equal distributions down to 0 for disjoint ones.
    """
    mixture = (first + second) / 2
    divergences = _entropy_in_bits(mixture) - (_entropy_in_bits(first) + _entropy_in_bits(second)) / 2
    return (1 - divergences.clamp(0, 1)) ** power


def _entropy_in_bits(distributions: Tensor) -> Tensor:
    return torch.special.entr(distributions).sum(dim=1) / math.log(2)
