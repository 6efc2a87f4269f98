"""Chooses the score thresholds at which a network counts as many objects as there are.

The threshold with the best F1 will not do for that: it usually counts too few, and on a few images it is wherever
chance has put a peak.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cst_d2.evaluation.matching import Verdicts

_LEVELS = np.arange(1000) / 1000  # the thresholds to choose from
_WITHOUT_HITS = 0.5  # the threshold of a network that finds nothing
_MOST_LOST_F1 = 0.1  # for the sake of the count
_BORROWED_OBJECTS = 10  # a class with this many objects weighs its own counts and those of all classes alike
_LOWEST_SCALE = 0.6  # of the scores on training images; a lower one was mostly the chance of a few hard images


class Thresholds(NamedTuple):
    """A network's score thresholds."""

    common: float  # for all classes together
    by_class: np.ndarray  # (K,)


def choose_thresholds(held_out: Verdicts, trained: Verdicts, class_count: int) -> Thresholds:
    """Returns the thresholds at which false detections make up for missed objects, as far as F1 allows.

    A class with few objects stays near the common threshold. The images are assumed to be like those that will be
    counted later.

    Args:
        held_out: The network's detections in images that it was not trained on.
        trained: Those in images that it was trained on, which may be none. It is surer of these, so their scores are
            scaled down to those of the held-out images.
        class_count: K.
    """
    both = held_out, replace(trained, scores=trained.scores * _scale(held_out, trained))
    scores = np.concatenate([part.scores for part in both])
    classes = np.concatenate([part.classes for part in both])
    is_right = np.concatenate([part.is_right for part in both])
    if not is_right.any():
        return Thresholds(_WITHOUT_HITS, np.full(class_count, _WITHOUT_HITS))

    detected = _kept_by_level(scores, classes, class_count)
    hits = _kept_by_level(scores[is_right], classes[is_right], class_count)
    objects = np.bincount(np.concatenate([part.object_classes for part in both]), minlength=class_count)
    all_detected, all_hits = detected.sum(axis=0), hits.sum(axis=0)
    share = _BORROWED_OBJECTS / objects.sum()
    by_class = [
        _balance(own_detected + share * all_detected, own_hits + share * all_hits, own_objects + _BORROWED_OBJECTS)
        for own_detected, own_hits, own_objects in zip(detected, hits, objects, strict=True)
    ]
    return Thresholds(_balance(all_detected, all_hits, objects.sum()), np.array(by_class))


def _scale(held_out: Verdicts, trained: Verdicts) -> float:
    """Returns the factor that takes scores on training images to scores on new ones."""
    on_trained = _confidence(trained)
    return float(np.clip(_confidence(held_out) / on_trained, _LOWEST_SCALE, 1)) if on_trained else 1.0


def _confidence(verdicts: Verdicts) -> float:
    """Returns the mean over images of the mean of an image's best scores, as many as it has objects."""
    images, object_counts = np.unique(verdicts.object_images, return_counts=True)
    means = [
        np.sort(verdicts.scores[verdicts.images == image])[-count:].sum() / count
        for image, count in zip(images, object_counts, strict=True)
    ]
    return float(np.mean(means)) if means else 0.0


def _kept_by_level(scores: np.ndarray, classes: np.ndarray, class_count: int) -> np.ndarray:
    """Returns (K, levels): how many detections of each class reach each level."""
    cells = classes * len(_LEVELS) + _LEVELS.searchsorted(scores, side="right") - 1
    counts = np.bincount(cells, minlength=class_count * len(_LEVELS)).reshape(class_count, -1)
    return counts[:, ::-1].cumsum(axis=1)[:, ::-1]


def _balance(detected: np.ndarray, hits: np.ndarray, objects: float | np.integer) -> float:
    """Returns the level that keeps about as many detections as there are `objects`, among those with a good F1.

    `detected` and `hits` have the count at each level. Of equally good levels, the middle one leaves most margin.
    """
    f1 = 2 * hits / (detected + objects)
    candidates = np.flatnonzero((f1 >= f1.max() - _MOST_LOST_F1) & (hits > 0))
    errors = np.abs(np.log(detected[candidates] / objects))
    best = candidates[errors == errors.min()]
    return float(_LEVELS[best[len(best) // 2]])
