"""The cells of a feature pyramid: what a one-stage head predicts at them, and what they are trained towards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cst_d2.modeling.kernels.deformable import cell_positions
from cst_d2.utils.devices import to_device

SIDE_BINS = 17  # in GFL's distribution of a box's side, which lies 0 to 16 strides from its cell


@dataclass
class Cells:
    """What a head predicts at the M cells of N images, level after level. Boxes and points are in pixels."""

    log_scores: Tensor  # (N, M, K), the logarithm of each class's own probability
    boxes: Tensor  # (N, M, 4)
    vectors: Tensor  # (N, M, D), the features from which the scores were read
    raw: Tensor  # (N, M, any), whatever else the head's losses need
    points: Tensor  # (M, 2), the x and y of each cell's top left corner
    strides: Tensor  # (M,)
    level_sizes: list[int]  # how many cells each level has


class CellTargets(NamedTuple):
    """What the M cells of N images are trained towards. A cell that is not positive has some class and some box."""

    positive: Tensor  # (N, M), whether the cell learns an object
    classes: Tensor  # (N, M)
    boxes: Tensor  # (N, M, 4)
    quality: Tensor  # (N, M), as the assigner has judged it; 0 if the cell is not positive
    class_weights: Tensor  # (N, M), the cell's weight in the class loss; 0 if it is neither object nor background
    box_weights: Tensor  # (N, M), a positive cell's weight in the box losses; 0 if its box is not to be regressed

    def class_loss(self, formula: Callable[[Tensor, Tensor], Tensor], predictions: Tensor, values: Tensor) -> Tensor:
        """Returns the weighted sum of a loss over all cells and classes.

        Args:
            formula: Gives each element's loss from its prediction and its target.
            predictions: (N, M, K).
            values: (N, M), each cell's target at its own class, and so 0 unless it is positive. Other targets are 0.
        """
        target_scores = torch.zeros_like(predictions).scatter_(2, self.classes[..., None], values[..., None])
        return (formula(predictions, target_scores).sum(dim=2) * self.class_weights).sum()


def join_levels(levels: Sequence[Tensor]) -> Tensor:
    """Turns (N, C, H, W) maps into (N, M, C), with a row for each cell, level after level."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # a later training may use the result
def cell_grid(shapes: tuple[torch.Size, ...], strides: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the `points` and `strides` of `Cells`, for levels that have these heights and widths and `strides`."""
    levels = []
    for (height, width), stride in zip(shapes, strides, strict=True):
        rows_and_columns = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        levels.append(stride * F.pad(rows_and_columns.flip(1), (0, 1), value=1))
    table = to_device(torch.cat(levels).float(), device)
    return table[:, :2], table[:, 2]


def corner_map(level: Tensor) -> Tensor:
    """Returns (1, 4, H, W), the x, y, x and y of each cell of an (N, C, H, W) map, in strides."""
    rows, columns = cell_positions(level)
    x, y = columns + 0 * rows, rows + 0 * columns  # this broadcast holds for any size when it is traced
    return torch.stack([x, y, x, y])[None]


def boxes_from_distances(level: Tensor, distances: Tensor) -> Tensor:
    """Turns each cell's distances to the left, top, right and bottom into a box. Both are (N, 4, H, W), in strides."""
    return corner_map(level) + torch.cat([-distances[:, :2], distances[:, 2:]], dim=1)


def distances_to_sides(points: Tensor, boxes: Tensor) -> Tensor:
    """Returns (..., 4), the distances from (..., 2) points to the left, top, right and bottom of (..., 4) boxes."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)
