"""Where a run is unsure, and which of its classes are weak."""

import copy
from typing import Any

import numpy as np

from cst_d2.inference.run import Trained, TrainedRun
from cst_d2.runs.folder import FUSED
from cst_d2.structures.detections import Detections


def class_amounts(found: Detections, threshold: float, classes: int) -> np.ndarray:
    """For each class, what its detections would teach: (C,). A box counts 1 at the `threshold`, and ½ if it is sure."""
    amounts = np.interp(found.scores, [threshold / 2, threshold, 1], [0, 1, 0.5])
    return np.bincount(found.classes, amounts, classes).astype(np.float32)


def class_weakness(figures: dict[str, Any], classes: list[str]) -> np.ndarray:
    """From a network's validation `figures`, the AP that each class lacks: (C,). One that was not scored lacks all."""
    return np.array([101 - (figures.get("AP_per_class", {}).get(name) or 0) for name in classes], np.float32)


class Doubt:
    """Called on (H, W, 3) RGB pixels, it gives the `class_amounts`.

    Several teachers are fused. A box on whose presence, class or corners they disagree then gets a middling score.
    """

    def __init__(self, run: Trained) -> None:
        self._run = run = copy.copy(run)
        if isinstance(run, TrainedRun) and FUSED in run.networks and run.network != FUSED:
            run.choose(FUSED)
        self._threshold, run.threshold = run.threshold, run.threshold / 2
        self.weakness = class_weakness(run.folder.read_results().get(run.network, {}), run.classes)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return class_amounts(self._run.detect(image), self._threshold, len(self.weakness))
