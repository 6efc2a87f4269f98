"""The standard RPN head in two forms: everywhere, and on the 3×3 patches of the sampled anchors alone.

Its loss touches 256 of some 200,000 anchors. Anchors are numbered by level, row, column and shape, and each has five
outputs: its objectness logit, then its box deltas.
"""

from itertools import accumulate
from typing import Any

import torch
from detectron2.modeling.proposal_generator import StandardRPNHead
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.batching import sent_to
from cst_d2.modeling.kernels.folding import folding


def runs_on_patches(head: nn.Module) -> bool:
    """Whether an anchor's prediction depends on one 3×3 patch, as in the standard head with one convolution."""
    return type(head) is StandardRPNHead and isinstance(head.conv, nn.Conv2d)


def _output_layer(head: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weight and bias of the head's two 1×1 convolutions as one linear layer."""
    logits, deltas = head.objectness_logits, head.anchor_deltas
    weight, bias = (
        torch.cat([first[:, None], rest.unflatten(0, (-1, 4))], dim=1).flatten(0, 1).to(dtype)
        for first, rest in ((logits.weight.flatten(1), deltas.weight.flatten(1)), (logits.bias, deltas.bias))
    )
    return weight, bias


def predict_everywhere(head: Any, maps: list[Tensor]) -> Tensor:
    """(N, M, 5) for all M anchors."""
    layer = _output_layer(head, maps[-1].dtype)
    with folding([head.conv], maps[0].device):
        levels = [F.linear(head.conv(level).permute(0, 2, 3, 1), *layer) for level in maps]
    return torch.cat([level.reshape(len(level), -1, 5) for level in levels], dim=1)


def predict_at(head: Any, maps: list[Tensor], anchors: Tensor) -> Tensor:
    """(N, S, 5) for the S `anchors` of each image."""
    shapes, device = head.objectness_logits.out_channels, anchors.device
    cell, shape = anchors // shapes, anchors % shapes
    heights, widths = zip(*(level.shape[2:] for level in maps), strict=True)
    *firsts, cells = accumulate((level[0, 0].numel() for level in maps), initial=0)
    levels = sent_to(device, [firsts, heights, widths])
    first, height, width = levels[:, torch.bucketize(cell, levels[0, 1:], right=True), None, None]

    within, steps = cell[..., None, None] - first, torch.arange(-1, 2, device=device)
    y, x = within // width + steps[:, None], within % width + steps  # broadcast to (N, S, 3, 3)
    inside = (y % height == y) & (x % width == x)
    starts = torch.arange(0, len(anchors) * cells, cells, device=device)[:, None, None, None]
    rows = (starts + first + y * width + x) * inside
    table = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1).flatten(0, 1)
    patches = table.index_select(0, rows.flatten()) * inside.view(-1, 1)

    kernel = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
    hidden = F.linear(patches.view(*anchors.shape, -1), kernel, head.conv.bias).relu()
    outputs = F.linear(hidden, *_output_layer(head, hidden.dtype)).unflatten(2, (shapes, 5))
    return outputs.gather(2, shape[..., None, None].expand(-1, -1, 1, 5)).squeeze(2)
