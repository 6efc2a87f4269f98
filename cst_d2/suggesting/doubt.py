"""What a trained run would learn from an image: most from the boxes that it is unsure of, in its weakest classes.

docs/suggest.md has the measured gain over choosing by coverage alone.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from cst_d2.inference.run import Trained
from cst_d2.structures.detections import Detections


class Doubts(NamedTuple):
    """A run's doubts about N images, for C classes."""

    amounts: np.ndarray  # (N, C): the `class_amounts` of each image
    weakness: np.ndarray  # (C,): the `class_weakness`


def class_amounts(detections: Detections, thresholds: np.ndarray) -> np.ndarray:
    """Counts the detections of each class, weighted by doubt.

    A box counts 1 at its class's entry in the (C,) `thresholds`. That falls to ½ at a score of 1, and to 0 at half
    the threshold.

    Returns:
        (C,) amounts.
    """
    amounts = np.zeros(len(thresholds), np.float32)
    for category in np.unique(detections.classes):
        threshold = thresholds[category]
        scores = detections.scores[detections.classes == category]
        amounts[category] = np.interp(scores, [threshold / 2, threshold, 1], [0, 1, 0.5]).sum()
    return amounts


def class_weakness(figures: dict[str, Any], classes: list[str]) -> np.ndarray:
    """Returns (C,): 101 less the AP of each class in a network's validation `figures`, or 101 if it has none."""
    class_aps = figures.get("AP_per_class", {})
    return np.array([101 - (class_aps.get(name) or 0) for name in classes], np.float32)


class DoubtMeter:
    """Measures the doubts of a run's network about one image at a time.

    Attributes:
        weakness: The (C,) `class_weakness` of that network.
    """

    def __init__(self, run: Trained) -> None:
        self._thresholds = run.thresholds
        self._run = copy.copy(run)  # the caller's keeps its thresholds
        self._run.threshold = run.threshold / 2  # which is all that an ensemble reads
        self._run.thresholds = run.thresholds / 2
        self.weakness = class_weakness(run.folder.read_results().get(run.network, {}), run.classes)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Returns the (C,) `class_amounts` of an (H, W, 3) RGB image."""
        return class_amounts(self._run.detect(image), self._thresholds)
