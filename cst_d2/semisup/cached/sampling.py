"""Chooses the images and objects that the mosaics show, so that rare classes are seen often."""

import math
from collections import Counter

import numpy as np

from cst_d2.semisup.cached.view_cache import EncodedView
from cst_d2.structures.dataset import Sample

_RARE_SHARE = 0.2  # a class is rare if fewer of the images show it


def repeat_rare(samples: list[Sample]) -> list[Sample]:
    """Repeats the images that show a rare class, by repeat factor sampling (Gupta et al., 2019).

    An image comes √(0.2 / f) times, and at least once, where f is the share of images that show its rarest class.
    """
    classes_by_image = [{label.category for label in sample.objects} for sample in samples]
    image_counts = Counter(category for classes in classes_by_image for category in classes)
    repeated = []
    for sample, classes in zip(samples, classes_by_image, strict=True):
        rarest_count = min((image_counts[category] for category in classes), default=len(samples))
        repeats = round(math.sqrt(_RARE_SHARE * len(samples) / rarest_count))
        repeated += [sample] * max(1, repeats)
    return repeated


def inverse_frequencies(samples: list[Sample], class_count: int) -> np.ndarray:
    """Returns (K,) weights: for each class, one over its number of objects in `samples`."""
    classes = [label.category for sample in samples for label in sample.objects]
    return 1 / np.bincount(classes, minlength=class_count).clip(min=1)


class BoxSampler:
    """Draws objects from cached views, so that each class is drawn about as often as any other.

    Args:
        views: The views to draw from, from the oldest to the newest.
        side: The side of a view, in pixels.
        class_weights: (K,), the relative chance of one object of each class.
        needed_scores: For pseudo-labelled views, the (K,) scores that make a box an object. Newer views are then drawn
            more often, since they have better labels and less time to be used.
        rng: The source of the draws.
    """

    def __init__(
        self,
        views: list[EncodedView],
        side: int,
        class_weights: np.ndarray,
        needed_scores: np.ndarray | None,
        rng: np.random.Generator,
    ) -> None:
        self._views = views
        self._side = side
        self._rng = rng
        classes = np.concatenate([view.classes for view in views])
        self._box_weights = class_weights[classes]
        if needed_scores is not None:
            self._box_weights *= np.concatenate([view.scores for view in views]) >= needed_scores[classes]
        self._view_of_box = np.arange(len(views)).repeat([len(view.classes) for view in views])

        # A view's chance grows with the square root of its number of objects. One of background has the usual chance.
        total_weights = np.bincount(self._view_of_box, self._box_weights, len(views))
        object_counts = np.bincount(self._view_of_box, self._box_weights > 0, len(views))
        chances = total_weights / np.sqrt(object_counts.clip(min=1))
        chances[chances == 0] = np.median(chances[chances > 0]) if chances.any() else 1
        if needed_scores is not None:
            chances *= np.arange(1, len(views) + 1)
        self._view_chances = chances / chances.sum()

    def __call__(self) -> tuple[int, list[float]]:
        """Returns the index of a view and a box in it: an object's, or a random point if the view has no object."""
        index = int(self._rng.choice(len(self._views), p=self._view_chances))
        weights = self._box_weights[self._view_of_box == index]
        if not weights.any():
            x, y = (self._side * self._rng.random(2)).tolist()
            return index, [x, y, x, y]
        row = self._rng.choice(len(weights), p=weights / weights.sum())
        return index, self._views[index].labels[0].gt_boxes.tensor[row].tolist()
