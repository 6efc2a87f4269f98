"""How far other images would move a figure: 95% intervals, from leaving out one group of images at a time."""

from collections.abc import Sequence

import numpy as np

from cst_d2.evaluation.coco import partial_aps
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.structures.detections import Detections

MOST_GROUPS = 12
FEWEST_GROUPS = 3
_NORMAL_Z = 1.96
# For 95%, by the number of groups, which is one more than the degrees of freedom.
STUDENT_T = {3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365, 9: 2.306, 10: 2.262, 11: 2.228, 12: 2.201}


def image_groups(samples: Sequence[Sample]) -> np.ndarray:
    """Divides images into up to 12 groups, each of which has objects and its share of the images without any.

    Neighbours by name are often alike, and so stay together.

    Returns:
        (G, N) booleans: which of the N images each group holds.
    """
    by_name = np.array(sorted(range(len(samples)), key=lambda position: samples[position].file))
    has_objects = np.array([bool(samples[position].objects) for position in by_name])
    groups = np.zeros((np.clip(has_objects.sum(), 1, MOST_GROUPS), len(samples)), bool)
    for positions in (by_name[has_objects], by_name[~has_objects]):
        for group, members in zip(groups, np.array_split(positions, len(groups)), strict=True):
            group[members] = True
    return groups


def jackknife_margin(partial_figures: np.ndarray) -> float:
    """Returns half the width of a figure's interval, from its (G,) values without each group."""
    group_count = len(partial_figures)
    return float(STUDENT_T[group_count] * np.sqrt((group_count - 1) * partial_figures.var()))


def ap_interval(dataset: Dataset, detections: Sequence[Detections], ap: float) -> list[float] | None:
    """Returns the interval around the `ap` of the detections in each image, or None if too few show an object."""
    groups = image_groups(dataset.samples)
    if len(groups) < FEWEST_GROUPS:
        return None
    margin = jackknife_margin(partial_aps(dataset.samples, detections, len(dataset.classes), ~groups))
    if len(groups) < MOST_GROUPS:  # so few images may agree by luck, or lack a class
        margin = max(margin, _binomial_margin(dataset, ap))
    return [max(0.0, ap - margin), min(100.0, ap + margin)]


def _binomial_margin(dataset: Dataset, ap: float) -> float:
    """Returns the margin if each class's AP were the share of its objects that are found, each by the same chance."""
    object_classes = [label.category for sample in dataset.samples for label in sample.objects]
    object_counts = np.bincount(object_classes, minlength=len(dataset.classes))
    chance = np.clip(ap / 100, 0.1, 0.9)
    variances = chance * (1 - chance) / np.maximum(object_counts, 1)
    return float(100 * _NORMAL_Z * np.sqrt(variances.sum()) / len(variances))
