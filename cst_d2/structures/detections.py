"""The detections in one image, as plain arrays."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray  # (N, 4): x1, y1, x2, y2, in pixels of the upright original
    scores: np.ndarray  # (N,)
    classes: np.ndarray  # (N,)
    masks: np.ndarray | None = None  # (N, S, S): 255 times the probability, on a grid over each box

    @classmethod
    def empty(cls) -> Detections:
        return cls(np.zeros((0, 4)), np.zeros(0), np.zeros(0, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, selection: np.ndarray | slice) -> Detections:
        masks = None if self.masks is None else self.masks[selection]
        return Detections(self.boxes[selection], self.scores[selection], self.classes[selection], masks)

    def above(self, threshold: float) -> Detections:
        """Those that score at least `threshold`, which may lie between two neighbouring 32-bit scores."""
        return self[self.scores.astype(np.float64) >= threshold]

    def rescaled(self, old: tuple[float, float] | None, new: tuple[float, float] | None) -> Detections:
        """In an image that was resized from the width and height `old` to `new`; unchanged if either is unknown."""
        if old is None or new is None or old == new or not all((*old, *new)):
            return self
        return replace(self, boxes=self.boxes * np.tile(np.divide(new, old), 2))
