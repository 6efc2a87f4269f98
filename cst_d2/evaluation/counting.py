"""The error in counting objects: as measured, and as it is to be expected of new images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cst_d2.evaluation.intervals import FEWEST_GROUPS, STUDENT_T, image_groups
from cst_d2.evaluation.matching import Verdicts
from cst_d2.evaluation.thresholds import choose_thresholds
from cst_d2.structures.dataset import Sample

_WIDEST_MARGIN = np.log(100)  # a factor beyond which a wider interval says no more


def counting_error(kept: Verdicts, image_count: int) -> dict[str, float]:
    """Compares the number of `kept` detections with that of the objects, all classes together.

    Returns:
        `count_bias`, the counted total over the labelled total, less 1; and `count_mae`, the mean absolute error in
        one image.
    """
    counted, labeled = _counts_by_image(kept, image_count)
    return {
        "count_bias": float(counted.sum() / labeled.sum() - 1),
        "count_mae": float(np.abs(counted - labeled).mean()),
    }


def expected_counting_error(
    samples: Sequence[Sample], held_out: Verdicts, trained: Verdicts, class_count: int
) -> dict[str, Any] | None:
    """Cross-validates the thresholds: each group of held-out images is counted at those that the others choose.

    Args:
        samples: The held-out images.
        held_out: The detections in them, before any threshold.
        trained: The detections in training images, as `choose_thresholds` takes them.
        class_count: The number of classes.

    Returns:
        The figures of `counting_error`, and a 95% `interval` for the `count_bias` on many new images, which is None if
        nothing was counted. If too few images show an object, it returns None.
    """
    groups = image_groups(samples)
    if len(groups) < FEWEST_GROUPS:
        return None
    needed_scores = np.zeros(len(held_out.scores))
    for group in groups:
        thresholds = choose_thresholds(held_out.in_images(~group), trained, class_count)
        is_in_group = group[held_out.images]
        needed_scores[is_in_group] = thresholds.by_class[held_out.classes[is_in_group]]
    kept = held_out.keeping(held_out.scores >= needed_scores)
    return counting_error(kept, len(samples)) | {"interval": _bias_interval(kept, groups)}


def _counts_by_image(kept: Verdicts, image_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the number of detections and the number of objects in each image."""
    return np.bincount(kept.images, minlength=image_count), np.bincount(kept.object_images, minlength=image_count)


def _bias_interval(kept: Verdicts, groups: np.ndarray) -> list[float] | None:
    """Returns the interval of a ratio estimate. It is symmetric in the logarithm, since no count falls below 0."""
    counted, labeled = (groups @ counts for counts in _counts_by_image(kept, groups.shape[1]))
    if not counted.any():
        return None
    ratio = counted.sum() / labeled.sum()
    variance = len(groups) * np.var(counted - ratio * labeled, ddof=1)
    # In a few images, misses and false detections may cancel by luck. Each is taken to vary like a Poisson count.
    mistakes = counted.sum() + labeled.sum() - 2 * kept.is_right.sum()
    margin = STUDENT_T[len(groups)] * np.sqrt(max(variance, mistakes, 1)) / counted.sum()
    margin = min(margin, _WIDEST_MARGIN)
    return [float(ratio * np.exp(sign * margin) - 1) for sign in (-1, 1)]
