"""How far two class distributions agree (Equations 4 and 5). Both take (R, K + 1) twice and give (R,)."""

import math

import torch
from torch import Tensor


def l1_consistency(first: Tensor, second: Tensor) -> Tensor:
    """Equation 4: 2 · (1 − sigmoid(‖p₁ − p₂‖₁)), from 1 for equal distributions to 0.238 for disjoint ones."""
    return 2 * (1 - torch.sigmoid((first - second).abs().sum(dim=1)))


def js_consistency(first: Tensor, second: Tensor, power: float) -> Tensor:
    """Equation 5, as (1 − JS)^β with JS in bits. The printed JS^β would favour disagreement."""

    def entropy(distribution: Tensor) -> Tensor:
        return torch.special.entr(distribution).sum(dim=1) / math.log(2)

    divergence = entropy((first + second) / 2) - (entropy(first) + entropy(second)) / 2
    return (1 - divergence.clamp(0, 1)) ** power
