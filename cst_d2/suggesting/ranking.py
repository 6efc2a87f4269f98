"""Orders images so that each adds the most to those before it."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np

from cst_d2.suggesting.patches import Patches
from cst_d2.suggesting.vocabulary import Vocabulary

_LEARNED_FROM = 500  # images whose patches are held at once
_ALIKE = 0.9  # the cosine of two layouts from which on an image loses worth


def describe(images: Iterable[Patches]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The amounts of the words (N, K), the words' weights (K,) and the layouts (N, L), which have length 1."""
    rest = iter(images)
    vocabulary = Vocabulary(first := list(islice(rest, _LEARNED_FROM)))
    amounts, layouts = map(np.stack, zip(*map(vocabulary.describe, chain(first, rest)), strict=True))
    layouts -= layouts.mean(axis=0)
    return amounts, vocabulary.weights, layouts / (np.linalg.norm(layouts, axis=1, keepdims=True) + 1e-6)


def rank(amounts: np.ndarray, weights: np.ndarray, layouts: np.ndarray, labeled: np.ndarray) -> Iterator[int]:
    """The positions of the images that are not `labeled` (N,), best first."""
    total, taken = amounts[labeled].sum(axis=0), labeled.copy()
    likeness = np.zeros(len(amounts), np.float32)
    for layout in layouts[labeled]:
        likeness = np.maximum(likeness, layouts @ layout)
    while not taken.all():
        gains = np.log1p(amounts / (1 + total)) @ weights * ((1 - likeness) / (1 - _ALIKE)).clip(1e-3, 1)
        yield (best := int(np.where(taken, -1, gains).argmax()))
        total, taken[best] = total + amounts[best], True
        likeness = np.maximum(likeness, layouts @ layouts[best])
