"""Muon (Jordan et al., 2024) for the hidden layers' weights, and AdamW for all other parameters.

`torch.optim.Muon` takes only matrices, needs a second optimiser beside it, and always computes in bf16, which a CPU
without those instructions emulates many times slower.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_QUINTIC = 3.4445, -4.775, 2.0315  # of the Newton-Schulz iteration
_ITERATIONS = 4
_ADAMW_RMS = 0.2  # an update gets the size of AdamW's, so that one learning rate serves both (Liu et al., 2025)


def orthogonalize(matrices: Tensor) -> Tensor:
    """(B, R, C) to the same with every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.AdamW):
    """Groups with `"muon": True` hold contiguous weights whose first axis is the output channel."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float, dtype: torch.dtype | None) -> None:
        """`dtype` is that of the orthogonalisation."""
        super().__init__(groups, lr, foreach=True)
        self._momentum, self._dtype = momentum, dtype or torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        try:
            self.param_groups = [group for group in groups if not group["muon"]]
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            by_shape = defaultdict(list)
            for weight in group["params"] if group["muon"] else ():
                by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:  # AdamW's loader expects a step count
                self.state[weight].update(step=torch.tensor(0.0), momentum_buffer=torch.zeros_like(weight))
        gradients, buffers = [each.grad for each in weights], [self.state[each]["momentum_buffer"] for each in weights]
        torch._foreach_lerp_(buffers, gradients, 1 - self._momentum)
        nesterov = torch.stack(torch._foreach_lerp(gradients, buffers, self._momentum))
        updates = orthogonalize(nesterov.flatten(2).to(self._dtype)).float()
        size = lr * _ADAMW_RMS * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, updates.reshape(nesterov.shape).unbind(), alpha=-size)
