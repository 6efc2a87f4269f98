"""How far the labelled boxes of each class lie outside other boxes: those of a detector, or those of masks."""

from collections.abc import Callable, Sequence

import numpy as np

from cst_d2.structures.boxes import box_iou
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections

LEAST_IOU = 0.5  # of two boxes of one object
_PRIOR_BOXES = 10  # all classes together count as so many further boxes of each class
_FIT_IMAGES, _FIT_BOXES = 30, 8  # at most; the boxes are those of one image
_OUTWARDS = np.array([-1, -1, 1, 1])


def _sides(boxes: np.ndarray) -> np.ndarray:
    """(N, 4): width, height, width, height."""
    return np.tile(boxes[:, 2:] - boxes[:, :2], 2).clip(min=1e-6)


def grown(boxes: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Both are (N, 4). The margins are left, top, right and bottom, as shares of a box's width or height."""
    return boxes + margins * _OUTWARDS * _sides(boxes)


def fit_margins(truth: np.ndarray, boxes: np.ndarray, own: np.ndarray, classes: int) -> np.ndarray:
    """(K, 4): by class, the median margins that make (N, 4) `boxes` their `truth`. `own` (N,) are their classes."""
    if not len(truth):
        return np.zeros((classes, 4))
    outside = (truth - boxes) * _OUTWARDS / _sides(boxes)
    return np.array([pooled(np.median, outside, own == each) for each in range(classes)])


def fitting_samples(samples: Sequence[Sample]) -> list[Sample]:
    """The few labelled images to fit on: in turn, one more of the class that the fewest of them show."""
    left = {sample.file: (sample, {label.category for label in sample.objects}) for sample in samples if sample.objects}
    shown = dict.fromkeys(sorted({category for _, own in left.values() for category in own}), 0)
    chosen: list[Sample] = []
    while left and len(chosen) < _FIT_IMAGES:
        rarest = min(shown, key=shown.__getitem__)
        if not (file := next((file for file, (_, own) in left.items() if rarest in own), None)):
            del shown[rarest]
            continue
        sample, own = left.pop(file)
        chosen.append(sample)
        shown.update({category: shown[category] + 1 for category in own})
    return chosen


def matched(found: Detections, sample: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A few of the sample's boxes, with each class in turn; their classes; and the detected box nearest to each."""
    boxes, classes = as_arrays(sample.objects)
    boxes = boxes.clip(0, (sample.width, sample.height) * 2)  # those of a tile may reach beyond it
    iou = np.column_stack([box_iou(boxes, found.boxes), np.zeros(len(boxes))])
    rows = np.flatnonzero(iou.max(axis=1) > LEAST_IOU)
    turn = np.tril(classes[rows, None] == classes[rows]).sum(axis=1)
    rows = rows[turn.argsort(kind="stable")[:_FIT_BOXES]]
    return boxes[rows], classes[rows], found.boxes[iou[rows].argmax(axis=1)]


def pooled(average: Callable[..., np.ndarray], values: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The `average` of the rows `own`, drawn towards that of all rows where they are few."""
    overall, share = average(values, axis=0), own.sum() / (own.sum() + _PRIOR_BOXES)
    return overall + share * (average(values[own], axis=0) - overall) if share else overall
