"""Muon (Jordan et al., 2024) for the hidden layers' weights, and AdamW for all other parameters.

`torch.optim.Muon` takes only matrices, needs a second optimiser beside it, and always computes in bf16, which a CPU
without those instructions emulates many times slower.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_COEFFICIENTS = 3.4445, -4.775, 2.0315  # of the Newton-Schulz iteration
_ITERATIONS = 4
_ADAMW_RMS = 0.2  # an update gets the size of AdamW's, so that one learning rate serves both (Liu et al., 2025)


def orthogonalize(batches: Sequence[Tensor]) -> list[Tensor]:
    """Returns batches of (B, R, C) matrices with the same singular vectors, and with every singular value near 1.

    Each Newton-Schulz step multiplies a matrix X by a polynomial of XXᵀ. So all steps can be taken on that Gram matrix,
    which for the shorter side is small, and the same size for matrices of many shapes. This needs fp32.
    """
    positions_by_side = defaultdict(list)
    for position, batch in enumerate(batches):
        positions_by_side[min(batch.shape[1:])].append(position)

    results = list(batches)
    for side, positions in positions_by_side.items():
        group = [batches[position] for position in positions]
        grams = [batch @ batch.mT if batch.shape[1] == side else batch.mT @ batch for batch in group]
        factors = _newton_schulz_factor(torch.cat(grams)).split([len(batch) for batch in group])
        for position, batch, factor in zip(positions, group, factors, strict=True):
            results[position] = factor @ batch if batch.shape[1] == side else batch @ factor.mT
    return results


def _newton_schulz_factor(gram: Tensor) -> Tensor:
    """Returns the (B, R, R) matrices Q for which QX is X, normalised and then iterated, from its `gram` XXᵀ."""
    linear, cubic, quintic = _COEFFICIENTS
    norms = gram.diagonal(dim1=1, dim2=2).sum(dim=1).sqrt()[:, None, None] + 1e-7
    gram = gram / norms.square()
    factor = torch.eye(gram.shape[1], device=gram.device) / norms
    for iteration in range(1, _ITERATIONS + 1):
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)  # without the term `linear` · I
        factor = torch.baddbmm(factor, polynomial, factor, beta=linear)
        if iteration < _ITERATIONS:
            gram = torch.baddbmm(gram, polynomial, gram, beta=linear)
            gram = torch.baddbmm(gram, gram, polynomial, beta=linear)
    return factor


class Muon(torch.optim.AdamW):
    """Steps the groups that have `"muon": True` with orthogonalised momentum, and the others with AdamW.

    Args:
        groups: PyTorch's parameter groups. Muon's hold contiguous weights whose first axis is the output channel.
        lr: The learning rate of groups that have none.
        momentum: Muon's Nesterov momentum.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, lr, foreach=True)
        self._momentum = momentum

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
            if group["muon"]:
                self._update(group["params"], group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float, decay: float) -> None:
        """Steps the weights of one group. Those of one shape, from all networks, are one batch."""
        for weight in weights:
            if not self.state[weight]:  # AdamW's loader expects a step count
                self.state[weight].update(step=torch.tensor(0.0), momentum_buffer=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
        directions = torch._foreach_lerp(gradients, momenta, self._momentum)  # Nesterov's

        weights_by_shape, directions_by_shape = defaultdict(list), defaultdict(list)
        for weight, direction in zip(weights, directions, strict=True):
            weights_by_shape[weight.shape].append(weight)
            directions_by_shape[weight.shape].append(direction)
        updates = orthogonalize([torch.stack(batch).flatten(2) for batch in directions_by_shape.values()])
        torch._foreach_mul_(weights, 1 - lr * decay)
        for (shape, batch), update in zip(weights_by_shape.items(), updates, strict=True):
            step_size = lr * _ADAMW_RMS * max(update.shape[1:]) ** 0.5
            torch._foreach_add_(batch, update.view(-1, *shape).unbind(), alpha=-step_size)
