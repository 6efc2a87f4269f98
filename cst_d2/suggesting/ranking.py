"""Orders images so that each adds the most to the labelled ones and to those before it."""

from collections.abc import Iterator

import numpy as np

from cst_d2.suggesting.vocabulary import Contents

_ALIKE = 0.85  # the cosine of two layouts above which an image loses worth, down to almost none at 1


def rank(
    contents: Contents, labeled: np.ndarray, doubts: np.ndarray | None = None, weakness: np.ndarray | None = None
) -> Iterator[int]:
    """The positions of the images that are not `labeled` (N,), best first.

    A word of which the taken images have the amount t is covered by t / (1 + t). With a run's `doubts` (N, C) and
    its classes' `weakness` (C,), a class is worth weakness · log(1 + t) as well. The two gains count alike.
    """
    amounts, weights, layouts = contents
    taken, words = labeled.copy(), 1 + amounts[labeled].sum(axis=0)
    likeness = np.zeros(len(amounts), np.float32)
    for layout in layouts[labeled]:
        likeness = np.maximum(likeness, layouts @ layout)
    while not taken.all():
        parts = [amounts / (words + amounts) @ (weights / words)]
        if doubts is not None:
            parts.append(np.log1p(doubts / (1 + doubts[taken].sum(axis=0))) @ weakness)
        gains = sum(part / (part[~taken].max() + 1e-30) for part in parts)
        novelty = ((1 - likeness) / (1 - _ALIKE)).clip(1e-3, 1) ** 2
        yield (best := int(np.where(taken, -1, gains * novelty).argmax()))
        words, taken[best] = words + amounts[best], True
        likeness = np.maximum(likeness, layouts @ layouts[best])
