"""The exponential moving average (EMA) that makes a teacher from its student."""

from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from cst_d2.config.schedule import burn_in_steps


@dataclass(frozen=True, kw_only=True)
class EmaSchedule:
    """When a teacher is updated, and how much of its weights it then keeps.

    Attributes:
        decay: The share that it keeps after the burn-in.
        period: The steps between two updates after the burn-in.
        burn_in: The steps of the burn-in. A teacher follows its student through them, so it is never untrained.
        averages_in_burn_in: Whether it is an average in the burn-in too. Otherwise it is a copy, as in the paper.
    """

    decay: float
    period: int = 1
    burn_in: int = 0
    averages_in_burn_in: bool = False

    @classmethod
    def from_config(cls, cfg: CfgNode) -> EmaSchedule:
        """Reads the schedule from SEMISUPNET."""
        return cls(
            decay=cfg.SEMISUPNET.EMA_KEEP_RATE,
            period=cfg.SEMISUPNET.TEACHER_UPDATE_ITER,
            burn_in=burn_in_steps(cfg),
            averages_in_burn_in=cfg.SEMISUPNET.AVERAGE_IN_BURN_IN,
        )

    def is_due(self, steps_done: int) -> bool:
        """Says whether the teachers are updated after `steps_done` steps."""
        return steps_done <= self.burn_in or (steps_done - self.burn_in) % self.period == 0

    def decay_at(self, steps_done: int) -> float:
        """Returns the share of its weights that a teacher keeps after `steps_done` steps."""
        if self.averages_in_burn_in:
            # The average spans at most a tenth of the steps done, so that the untrained weights fade fast.
            early_decay = max(0.0, 1 - 10 / max(steps_done, 1))
            return min(self.decay, early_decay)
        return self.decay if steps_done > self.burn_in else 0.0


@torch.no_grad()
def update_ema(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    """Sets teacher ← decay · teacher + (1 − decay) · student, for parameters and buffers.

    Integer tensors are copied. A tensor that both networks hold, such as a frozen weight, is left alone.
    """
    averages, sources = [], []
    for average, source in _distinct_pairs(teacher, student):
        if average.is_floating_point():
            averages.append(average)
            sources.append(source)
        else:
            average.copy_(source)
    if decay == 0:
        torch._foreach_copy_(averages, sources)
    else:
        torch._foreach_lerp_(averages, sources, 1 - decay)


def _distinct_pairs(first: nn.Module, second: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Returns the parameters and buffers of two like networks in pairs, without those that both hold.

    `parameters` and `buffers` would name every module of a frozen ViT, at each step, while a GPU waits for the host.
    """
    pairs: dict[int, tuple[Tensor, Tensor]] = {}  # by identity, since two layers may hold one weight
    modules: list[tuple[Any, Any]] = [(first, second)]
    while modules:
        ours, theirs = modules.pop()
        for store, other_store in ((ours._parameters, theirs._parameters), (ours._buffers, theirs._buffers)):
            for name, tensor in store.items():
                if tensor is not other_store[name]:
                    pairs[id(tensor)] = tensor, other_store[name]
        for name, child in ours._modules.items():
            if child is not theirs._modules[name]:
                modules.append((child, theirs._modules[name]))
    return list(pairs.values())
