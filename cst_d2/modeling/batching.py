"""Turns what differs in length from image to image into one tensor, in few launches and without waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cst_d2.modeling.detector import Targets


def sent_to(device: torch.device, values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A small tensor of `values`. Given the device, `torch.tensor` would wait for it."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def pad_stack(rows: Sequence[Tensor], fill: float = 0, least: int = 0) -> Tensor:
    """(N, L, ...) from N tensors (L_i, ...). L is the largest L_i, or `least`. `pad_sequence` makes N copies."""
    length = max(least, *map(len, rows))
    filler = rows[0].new_full((length, *rows[0].shape[1:]), fill)
    return torch.cat([part for row in rows for part in (row, filler[len(row) :])]).unflatten(0, (len(rows), length))


def take(values: Tensor, positions: Tensor) -> Tensor:
    """(N, S, ...): the S `positions` of each of the N rows of `values` (N, L, ...)."""
    inner = values.shape[2:]
    return values.gather(1, positions.view(*positions.shape, *[1] * len(inner)).expand(-1, -1, *inner))


def clip_batch(boxes: Tensor, image_sizes: Sequence[tuple[int, int]]) -> Tensor:
    """Clip (N, P, 4) corners to the height and width of each image, in place."""
    extents = sent_to(boxes.device, [[[width, height] * 2] for height, width in image_sizes], boxes.dtype)
    return boxes.clamp_(min=0).clamp_(max=extents)


@dataclass
class PaddedTargets:
    """The targets of N images, each filled up to G ≥ 1 with ignored boxes that have no area."""

    boxes: Tensor  # (N, G, 4)
    classes: Tensor  # (N, G), as are the next three
    weights: Tensor
    ignore: Tensor
    loose: Tensor
    counts: list[int]  # before the filling

    @classmethod
    def of(cls, targets: Targets) -> PaddedTargets:
        if cls.__name__ not in targets.memo:
            images = targets.instances
            boxes = pad_stack([image.gt_boxes.tensor for image in images], least=1)
            ones, no = boxes.new_ones(boxes.shape[1]), boxes.new_zeros(boxes.shape[1], dtype=torch.bool)

            def field(name: str, default: Tensor, fill: float = 0) -> Tensor:
                return pad_stack([each.get_fields().get(name, default[: len(each)]) for each in images], fill, 1)

            classes = pad_stack([image.gt_classes for image in images], least=1)
            optional = field("gt_weights", ones), field("gt_ignore", no, True), field("gt_loose", no)
            targets.memo[cls.__name__] = cls(boxes, classes, *optional, list(map(len, images)))
        return targets.memo[cls.__name__]
