"""The scores from which a detector's boxes count, for loaded runs and exported files alike. It needs no PyTorch."""

import numpy as np


class Thresholded:
    """A detector that keeps the detections that reach the threshold of their class.

    Attributes:
        classes: The names that class numbers stand for.
        thresholds: (K,) the score that a detection of each class must reach.
    """

    classes: list[str]
    thresholds: np.ndarray
    _threshold: float

    @property
    def threshold(self) -> float:
        """The one score that best stands for all `thresholds`. Setting it gives every class that score."""
        return self._threshold

    @threshold.setter
    def threshold(self, score: float) -> None:
        self._threshold = score
        self.thresholds = np.full(len(self.classes), score, float)
