"""Runs a head's towers on a pyramid. For a GPU the levels are laid side by side, and take the launches of one."""

from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cst_d2.modeling.dense_heads.cells import join_levels
from cst_d2.utils.devices import to_device


def run_towers(towers: list[nn.Sequential], levels: list[Tensor]) -> list[Tensor]:
    """Returns, for each tower, the (N, M, C) cells that it gives on all `levels`, one level after another.

    Args:
        towers: Each a sequence of `conv_block`s with a 3×3 kernel and the stride 1.
        levels: Each (N, C, H, W).
    """
    if levels[0].is_cpu or torch.compiler.is_compiling():
        levels = [level.contiguous(memory_format=torch.channels_last) for level in levels]
        return [join_levels([tower(level) for level in levels]) for tower in towers]
    return _run_on_canvas(towers, levels)


def _run_on_canvas(towers: list[nn.Sequential], levels: list[Tensor]) -> list[Tensor]:
    canvas = _side_by_side(levels)
    is_level, places = _layout(tuple(level.shape[2:] for level in levels), canvas.device)
    outputs = []
    for tower in towers:
        x = canvas
        for number, block in enumerate(tower):
            x = block(x * is_level if number else x)  # the gaps stand for each level's padding, and so must be 0
        outputs.append(x.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, places))
    return outputs


def _side_by_side(levels: list[Tensor]) -> Tensor:
    """Returns one (N, C, H, W) map of all levels, with a column of zeros after each and zeros below the lower ones."""
    height = max(level.shape[2] for level in levels)
    return torch.cat([F.pad(level, (0, 1, 0, height - level.shape[2])) for level in levels], dim=3)


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a later training may use the result
def _layout(shapes: tuple[torch.Size, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns (H, W), true where the canvas holds a level, and (M,), the place of each cell in the flat canvas."""
    level_numbers = _side_by_side([torch.full((1, 1, *shape), number) for number, shape in enumerate(shapes, 1)])[0, 0]
    is_level = level_numbers > 0
    places = level_numbers.flatten().argsort(stable=True)[-int(is_level.sum()) :]
    return to_device(is_level, device), to_device(places, device)
