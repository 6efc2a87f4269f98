"""The RPN head on the 3×3 patches of the sampled anchors alone: its loss touches 256 of some 200,000."""

from typing import Any

import torch
from detectron2.modeling.proposal_generator import StandardRPNHead
from torch import Tensor, nn
from torch.nn import functional as F


def runs_on_patches(head: nn.Module) -> bool:
    """Whether an anchor's prediction depends on one 3×3 patch, as in the standard head with one convolution."""
    return type(head) is StandardRPNHead and isinstance(head.conv, nn.Conv2d)


def predict_at(head: Any, maps: list[Tensor], anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Logits (N, S) and deltas (N, S, 4) of S anchors in each image, numbered by level, row, column and shape."""
    shapes = head.objectness_logits.out_channels
    cell, shape = anchors // shapes, anchors % shapes
    # The level of each cell: its first cell, height and width.
    first, height, width = (torch.zeros_like(cell) for _ in range(3))
    cells = 0
    for level in maps:
        reached = cell >= cells
        for field, value in ((first, cells), (height, level.shape[2]), (width, level.shape[3])):
            field.masked_fill_(reached, value)
        cells += level.shape[2] * level.shape[3]
    cell, first, height, width = (field[..., None, None] for field in (cell, first, height, width))

    steps = torch.arange(-1, 2, device=anchors.device)
    y, x = (cell - first) // width + steps[:, None], (cell - first) % width + steps  # broadcast to (N, S, 3, 3)
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    image = torch.arange(len(anchors), device=anchors.device)[:, None, None, None]
    rows = image * cells + (first + y * width + x) * inside
    table = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1).flatten(0, 1)
    patches = table.index_select(0, rows.flatten()) * inside.view(-1, 1)

    kernel = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
    hidden = F.linear(patches.view(*anchors.shape, -1), kernel, head.conv.bias).relu()
    logits, deltas = (
        F.linear(hidden, layer.weight.flatten(1), layer.bias) for layer in (head.objectness_logits, head.anchor_deltas)
    )
    own_deltas = deltas.unflatten(2, (shapes, 4)).gather(2, shape[..., None, None].expand(-1, -1, 1, 4))
    return logits.gather(2, shape[..., None])[..., 0], own_deltas[:, :, 0]
