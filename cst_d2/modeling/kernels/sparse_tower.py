"""Runs a tower of 3×3 layers at a few cells of a pyramid, and at the neighbours that those depend on.

Only positive cells have a box loss. So on a CPU it is quicker to compute them again than to take a gradient that is
zero almost everywhere.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cst_d2.modeling.batching import starts_of
from cst_d2.modeling.dense_heads.cells import join_levels


def tower_at(blocks: Sequence[Any], levels: list[Tensor], rows: Tensor) -> Tensor:
    """Returns (P, C): what `blocks` give at P cells when they are run, one after another, on each level.

    Args:
        blocks: Each a `conv_block` with a 3×3 kernel and the stride 1.
        levels: Each (N, C, H, W), on the CPU.
        rows: (P,), the cells, which are numbered by image, level, row and column.
    """
    if not blocks:
        return join_levels(levels).flatten(0, 1).index_select(0, rows)
    *earlier_blocks, (conv, norm, activation) = blocks
    neighbours = _neighbours(tuple(level.shape[2:] for level in levels))
    cells = rows % len(neighbours)
    is_outside = neighbours[cells] < 0
    around = torch.where(is_outside, cells[:, None], neighbours[cells]) + (rows - cells)[:, None]
    needed_rows, positions = around.unique(return_inverse=True)

    inputs = tower_at(earlier_blocks, levels, needed_rows)
    zeros_and_inputs = F.pad(inputs, (0, 0, 1, 0))
    positions = (positions + 1).masked_fill(is_outside, 0)
    patches = zeros_and_inputs.index_select(0, positions.flatten()).view(-1, 9 * conv.in_channels)
    outputs = F.linear(patches, conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)
    return activation(norm(outputs[:, :, None, None])).flatten(1)


@lru_cache(maxsize=8)
def _neighbours(level_shapes: tuple[torch.Size, ...]) -> Tensor:
    """Returns (M, 9), the numbers of the 3×3 cells around each cell of one image, with −1 outside the level."""
    level_starts = starts_of([shape.numel() for shape in level_shapes])
    tables = []
    for shape, level_start in zip(level_shapes, level_starts, strict=True):
        numbers = level_start + torch.arange(shape.numel()).view(shape)
        padded = F.pad(numbers, (1, 1, 1, 1), value=-1)
        tables.append(padded.unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9))
    return torch.cat(tables)
