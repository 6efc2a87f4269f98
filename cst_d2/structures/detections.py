"""The detections in one image, as plain arrays."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Detections:
    """The N objects that a detector found in one image. Indexing by a slice, positions or booleans selects some.

    Attributes:
        boxes: (N, 4) corners x1, y1, x2, y2, in pixels of the upright original.
        scores: (N,) confidences from 0 to 1.
        classes: (N,) positions in the list of class names.
        masks: (N, S, S) uint8, 255 times the probability on a grid over each box, or None.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    masks: np.ndarray | None = None

    @classmethod
    def empty(cls) -> Detections:
        """Returns the detections of an image in which nothing was found."""
        return cls(np.zeros((0, 4)), np.zeros(0), np.zeros(0, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, selection: np.ndarray | slice) -> Detections:
        masks = None if self.masks is None else self.masks[selection]
        return Detections(self.boxes[selection], self.scores[selection], self.classes[selection], masks)

    def above(self, threshold: float | np.ndarray) -> Detections:
        """Returns the detections that score at least `threshold`, which is one number, or (N,) with one for each."""
        # Compared in 32 bits, a threshold between two neighbouring scores would be rounded to one of them.
        return self[self.scores.astype(np.float64) >= threshold]

    def rescaled(self, old: tuple[float, float] | None, new: tuple[float, float] | None) -> Detections:
        """Returns the detections in an image that was resized from the width and height `old` to `new`.

        They stay as they are if either size is None or has a side of 0.
        """
        if old is None or new is None or old == new or 0 in (*old, *new):
            return self
        return replace(self, boxes=self.boxes * np.tile(np.divide(new, old), 2))
