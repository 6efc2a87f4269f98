"""The moving average that makes a teacher from its student."""

from collections.abc import Collection

import torch
from torch import Tensor, nn


@torch.no_grad()
def update_ema(teacher: nn.Module, student: nn.Module, keep_rate: float, skip: Collection[Tensor] = ()) -> None:
    """teacher ← keep_rate · teacher + (1 − keep_rate) · student, buffers included. Integers are copied.

    `skip` are tensors of the teacher that are known to equal the student's.
    """
    skipped = {id(tensor) for tensor in skip}
    averages, sources = [], []
    own, other = ([*network.parameters(), *network.buffers()] for network in (teacher, student))
    for average, source in zip(own, other, strict=True):
        if id(average) in skipped:
            continue
        if average.is_floating_point():
            averages.append(average)
            sources.append(source)
        else:
            average.copy_(source)
    if keep_rate == 0:
        torch._foreach_copy_(averages, sources)
    else:
        torch._foreach_lerp_(averages, sources, 1 - keep_rate)
