"""Detectron2's standard RPN head in two forms: on whole maps, and on the 3×3 patches around a few anchors.

The RPN's loss touches 256 of some 200,000 anchors, so its gradient needs only their patches. Anchors are numbered by
level, row, column and shape. Each has five outputs: its objectness logit, and then its four box deltas.
"""

from typing import Any

import torch
from detectron2.modeling.proposal_generator import StandardRPNHead
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.batching import sent_to, starts_of
from cst_d2.modeling.kernels.folding import folding


def runs_on_patches(head: nn.Module) -> bool:
    """Says whether an anchor's outputs depend on one 3×3 patch, as in the standard head with a single convolution."""
    return type(head) is StandardRPNHead and isinstance(head.conv, nn.Conv2d)


def predict_everywhere(head: Any, maps: list[Tensor]) -> Tensor:
    """Returns (N, M, 5), the outputs of a standard head for all M anchors of the (N, C, H, W) `maps`."""
    weight, bias = _output_layer(head, maps[-1].dtype)
    with folding([head.conv], maps[0].device):
        levels = [F.linear(head.conv(level).permute(0, 2, 3, 1), weight, bias) for level in maps]
    return torch.cat([level.reshape(len(level), -1, 5) for level in levels], dim=1)


def predict_at(head: Any, maps: list[Tensor], anchors: Tensor) -> Tensor:
    """Returns (N, S, 5), the outputs of a standard head for the (N, S) `anchors`, which are given by their numbers."""
    shape_count = head.objectness_logits.out_channels
    cells, shapes = anchors // shape_count, anchors % shape_count
    patches = _patches_around(maps, cells)
    kernel = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
    hidden = F.linear(patches, kernel, head.conv.bias).relu()
    outputs = F.linear(hidden, *_output_layer(head, hidden.dtype)).unflatten(2, (shape_count, 5))
    return outputs.gather(2, shapes[..., None, None].expand(-1, -1, 1, 5)).squeeze(2)


def _patches_around(maps: list[Tensor], cells: Tensor) -> Tensor:
    """Returns (N, S, 9 · C), the 3×3 patches around (N, S) cells that are numbered across all levels. Outside is 0."""
    device = cells.device
    heights, widths = zip(*(level.shape[2:] for level in maps), strict=True)
    level_sizes = [level[0, 0].numel() for level in maps]
    level_table = sent_to(device, [starts_of(level_sizes), heights, widths])
    levels = torch.bucketize(cells, level_table[0, 1:], right=True)
    level_start, height, width = level_table[:, levels, None, None]

    cell_in_level = cells[..., None, None] - level_start
    steps = torch.arange(-1, 2, device=device)
    y = cell_in_level // width + steps[:, None]  # together with x, this broadcasts to (N, S, 3, 3)
    x = cell_in_level % width + steps
    is_inside = (y % height == y) & (x % width == x)

    cells_per_image = sum(level_sizes)
    image_starts = torch.arange(0, len(cells) * cells_per_image, cells_per_image, device=device)
    rows = (image_starts[:, None, None, None] + level_start + y * width + x) * is_inside
    all_cells = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1).flatten(0, 1)
    patches = all_cells.index_select(0, rows.flatten()) * is_inside.view(-1, 1)
    return patches.view(*cells.shape, -1)


def _output_layer(head: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the weight, (5A, C), and the bias, (5A,), of the head's two 1×1 convolutions as one linear layer."""

    def by_anchor_shape(for_logits: Tensor, for_deltas: Tensor) -> Tensor:
        return torch.cat([for_logits[:, None], for_deltas.unflatten(0, (-1, 4))], dim=1).flatten(0, 1).to(dtype)

    logits, deltas = head.objectness_logits, head.anchor_deltas
    weight = by_anchor_shape(logits.weight.flatten(1), deltas.weight.flatten(1))
    return weight, by_anchor_shape(logits.bias, deltas.bias)
