"""Draws the anchors and boxes that a loss is taken on."""

import torch
from torch import Tensor


def sample_balanced(positive: Tensor, negative: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Detectron2's `subsample_labels` for a whole batch, with a fixed output shape so that the host need not wait.

    Args:
        positive, negative: (N, M) masks of the candidates.

    Returns:
        (N, S) positions with S = min(count, M), and an (N, S) mask of those that are real draws; the rest is filler.
    """
    size = min(count, positive.shape[1])
    keys = torch.rand(positive.shape, device=positive.device)  # below 1
    most = min(int(count * positive_fraction), size)
    drawn_keys, drawn = keys.masked_fill(~positive, 2).topk(most, largest=False, sorted=False)
    # The positives drawn go to the front of the queue; negatives fill the rest of it.
    keys = keys.masked_fill(~negative, 2)
    keys.scatter_(1, drawn, torch.where(drawn_keys < 1, -1.0, keys.gather(1, drawn)))
    keys, positions = keys.topk(size, largest=False)
    return positions, keys < 1
