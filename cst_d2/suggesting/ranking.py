"""Orders images greedily, so that each adds the most to the labelled ones and to those before it."""

from collections.abc import Iterator

import numpy as np

from cst_d2.suggesting.doubt import Doubts
from cst_d2.suggesting.vocabulary import Contents

_ALIKE = 0.85  # the cosine of two layouts above which an image loses worth, down to almost none at 1


def rank(contents: Contents, is_labeled: np.ndarray, doubts: Doubts | None = None) -> Iterator[int]:
    """Yields the positions of the images that are not labelled, best first.

    An image's worth is its gain in coverage, plus its gain in doubt, times its novelty. Each gain is scaled so that
    the best image's is 1. With t for the amount that the labelled and the earlier images have:

    - A word is covered by t / (1 + t), and counts by its weight.
    - A class is worth log(1 + t) of doubt, and counts by its weakness.

    Args:
        contents: What N images show.
        is_labeled: (N,) booleans.
        doubts: A run's doubts about the images, if there is a run.
    """
    amounts, word_weights, layouts = contents
    is_taken = is_labeled.copy()
    covered = 1 + amounts[is_labeled].sum(axis=0)  # 1 + t, for each word
    likeness = np.zeros(len(amounts), np.float32)  # of each image to the nearest taken one
    for layout in layouts[is_labeled]:
        likeness = np.maximum(likeness, layouts @ layout)

    while not is_taken.all():
        coverage_gains = amounts / (covered + amounts) @ (word_weights / covered)
        gains = _relative_to_best(coverage_gains, is_taken)
        if doubts is not None:
            learned = 1 + doubts.amounts[is_taken].sum(axis=0)
            doubt_gains = np.log1p(doubts.amounts / learned) @ doubts.weakness
            gains = gains + _relative_to_best(doubt_gains, is_taken)
        novelty = ((1 - likeness) / (1 - _ALIKE)).clip(1e-3, 1) ** 2
        best = int(np.where(is_taken, -1, gains * novelty).argmax())
        yield best

        is_taken[best] = True
        covered = covered + amounts[best]
        likeness = np.maximum(likeness, layouts @ layouts[best])


def _relative_to_best(gains: np.ndarray, is_taken: np.ndarray) -> np.ndarray:
    return gains / (gains[~is_taken].max() + 1e-30)
