"""The exponential moving average (EMA) that makes a teacher from its student."""

import torch
from torch import nn


@torch.no_grad()
def update_ema(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    """teacher ← decay · teacher + (1 − decay) · student, buffers included.

    Integer tensors are copied. A tensor that both hold, as they do the frozen part, is left alone.
    """
    averages, sources = [], []
    own, other = ([*network.parameters(), *network.buffers()] for network in (teacher, student))
    for average, source in zip(own, other, strict=True):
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
