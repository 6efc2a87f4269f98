"""Muon (Jordan et al., 2024) for the hidden layers' weights, and AdamW for all other parameters.

`torch.optim.Muon` takes only matrices, needs a second optimiser beside it, and always computes in bf16, which a CPU
without those instructions emulates many times slower.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_COEFFICIENTS = 3.4445, -4.775, 2.0315  # of the Newton-Schulz iteration
_ITERATIONS = 4
_ADAMW_RMS = 0.2  # an update gets the size of AdamW's, so that one learning rate serves both (Liu et al., 2025)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Returns (B, R, C) `matrices` with the same singular vectors, and with every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the shorter side is cheaper
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    """Steps the groups that have `"muon": True` with orthogonalised momentum, and the others with AdamW.

    Args:
        groups: PyTorch's parameter groups. Muon's hold contiguous weights whose first axis is the output channel.
        lr: The learning rate of groups that have none.
        momentum: Muon's Nesterov momentum.
        dtype: That of the orthogonalisation.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, lr, foreach=True)
        self._momentum = momentum
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Makes one update of all groups."""
        all_groups = self.param_groups
        try:
            self.param_groups = [group for group in all_groups if not group["muon"]]
            super().step()
        finally:
            self.param_groups = all_groups

        for group in all_groups:
            if not group["muon"]:
                continue
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float, decay: float) -> None:
        """Steps weights of one shape together."""
        for weight in weights:
            if not self.state[weight]:  # AdamW's loader expects a step count
                self.state[weight].update(step=torch.tensor(0.0), momentum_buffer=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
        nesterov = torch.stack(torch._foreach_lerp(gradients, momenta, self._momentum))
        updates = orthogonalize(nesterov.flatten(2).to(self._dtype)).float()
        step_size = lr * _ADAMW_RMS * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, updates.reshape(nesterov.shape).unbind(), alpha=-step_size)
