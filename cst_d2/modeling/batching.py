"""Puts what differs in length from image to image into one tensor.

Detectron2 loops over the images of a batch, and often waits for the GPU to learn a size. The heads here work on whole
padded batches instead, which takes fewer kernel launches and no waits.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from cst_d2.utils.devices import to_device


def sent_to(device: torch.device, values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Makes a small tensor of `values` on `device`. Unlike `torch.tensor`, it does not wait for a CUDA device."""
    return to_device(torch.tensor(values, dtype=dtype), device)


def starts_of(lengths: Sequence[int]) -> list[int]:
    """Returns the position at which each part starts when parts of these `lengths` are joined."""
    return list(accumulate(lengths[:-1], initial=0))


def pad_stack(rows: Sequence[Tensor], fill: float = 0, least: int = 0) -> Tensor:
    """Stacks tensors of different lengths in one copy, where `pad_sequence` makes one for each.

    Args:
        rows: N tensors, each (L_i, ...).
        fill: The value that pads the shorter ones.
        least: The least length of the result.

    Returns:
        (N, L, ...), where L is the largest of `least` and all L_i.
    """
    length = max(least, *map(len, rows))
    padding = rows[0].new_full((length, *rows[0].shape[1:]), fill)
    parts = [part for row in rows for part in (row, padding[len(row) :])]
    return torch.cat(parts).unflatten(0, (len(rows), length))


def take(values: Tensor, positions: Tensor) -> Tensor:
    """Picks (N, S) `positions` from the rows of (N, L, D) or (N, L) `values`. Both may lack the axis N."""
    if values.dim() == positions.dim():
        return values.gather(-1, positions)
    return values.gather(-2, positions.unsqueeze(-1).expand(*positions.shape, values.shape[-1]))


def take_rows(values: Tensor, positions: Tensor) -> Tensor:
    """Does what `take` does for (N, L, M) `values` with long rows, which a CPU copies faster than it gathers them."""
    images = torch.arange(len(values), device=values.device)
    return values.contiguous()[images[:, None], positions]


def clip_batch(boxes: Tensor, image_sizes: Sequence[tuple[int, int]]) -> Tensor:
    """Clips (N, P, 4) boxes to the height and width of each image, in place, and returns them."""
    limits = sent_to(boxes.device, [[[width, height, width, height]] for height, width in image_sizes], boxes.dtype)
    return boxes.clamp_(min=0).clamp_(max=limits)
