"""Draws the anchors and boxes on which a loss is taken."""

import torch
from torch import Tensor

_FIRST, _NEVER = -1.0, 2  # keys that sort before and after every random key


def sample_balanced(positive: Tensor, negative: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Draws positives and negatives as Detectron2's `subsample_labels` does, but for a whole batch at once.

    Every candidate gets a random key, and those with the smallest keys are drawn. The result has a fixed shape, so the
    host need not wait for the device.

    Args:
        positive: (N, M), true for the positive candidates.
        negative: (N, M), true for the negative ones.
        count: How many to draw for each image.
        positive_fraction: The largest share of those that may be positive. Negatives make up the rest.

    Returns:
        (N, S) positions, where S = min(count, M), and an (N, S) mask of those that are real draws. The others are
        filler, for images with too few candidates.
    """
    size = min(count, positive.shape[1])
    most_positives = min(int(count * positive_fraction), size)
    keys = torch.rand(positive.shape, device=positive.device)
    positive_keys, positives = keys.masked_fill(~positive, _NEVER).topk(most_positives, largest=False, sorted=False)

    # The positives that were drawn go to the front of the queue, and the negatives fill the rest of it.
    queue = keys.masked_fill(~negative, _NEVER)
    queue.scatter_(1, positives, torch.where(positive_keys < _NEVER, _FIRST, queue.gather(1, positives)))
    drawn_keys, positions = queue.topk(size, largest=False)
    return positions, drawn_keys < _NEVER
