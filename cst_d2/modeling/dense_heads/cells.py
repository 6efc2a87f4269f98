"""The cells of a feature pyramid: what a one-stage head predicts at them, and what they are trained towards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cst_d2.modeling.kernels.deformable import cell_positions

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
    """What the cells of a batch are trained towards. All but `class_weights` describe only the P positive cells."""

    class_weights: Tensor  # (N, M), each cell's weight in the class loss; 0 if it is neither object nor background
    image: Tensor  # (P,), the position of the cell's image in the batch
    cell: Tensor  # (P,), its position among the M cells
    classes: Tensor  # (P,)
    boxes: Tensor  # (P, 4)
    box_weights: Tensor  # (P,), the cell's weight in the box losses; 0 if its box is not to be regressed
    quality: Tensor  # (P,), as the assigner has judged it

    def class_loss(self, formula: Callable[[Tensor, Tensor], Tensor], log_scores: Tensor, values: Tensor) -> Tensor:
        """Returns the weighted sum of a loss over all cells and classes.

        Args:
            formula: Gives each element's loss from its log-probability and its target.
            log_scores: (N, M, K).
            values: (P,), each positive cell's target at its own class. Every other target is 0.
        """
        target_scores = torch.zeros_like(log_scores).index_put_((self.image, self.cell, self.classes), values)
        return (formula(log_scores, target_scores).sum(dim=2) * self.class_weights).sum()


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
