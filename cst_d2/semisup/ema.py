"""The exponential moving average (EMA) that makes a teacher from its student."""

from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from torch import nn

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
    teacher_tensors = [*teacher.parameters(), *teacher.buffers()]
    student_tensors = [*student.parameters(), *student.buffers()]
    averages, sources = [], []
    for average, source in zip(teacher_tensors, student_tensors, strict=True):
        if average is source:
            continue
        if average.is_floating_point():
            averages.append(average)
            sources.append(source)
        else:
            average.copy_(source)
    if decay == 0:
        torch._foreach_copy_(averages, sources)
    else:
        torch._foreach_lerp_(averages, sources, 1 - decay)
