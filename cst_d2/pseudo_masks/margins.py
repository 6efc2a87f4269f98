"""Measures, for each class, how far the labelled boxes lie outside other boxes: a detector's, or those of masks.

Margins are the four distances left, top, right and bottom, as shares of a box's width or height.
"""

from collections.abc import Callable, Sequence

import numpy as np

from cst_d2.structures.boxes import box_iou
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections

SAME_OBJECT_IOU = 0.5  # two boxes that overlap by more are taken to be of one object
_PRIOR_BOXES = 10  # all classes together count as so many further boxes of each class
_MOST_IMAGES = 30
_MOST_BOXES_PER_IMAGE = 8
_OUTWARDS = np.array([-1, -1, 1, 1])


def _side_lengths(boxes: np.ndarray) -> np.ndarray:
    """Returns (N, 4): the width, height, width and height of each box."""
    return np.tile(boxes[:, 2:] - boxes[:, :2], 2).clip(min=1e-6)


def grown(boxes: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Returns the (N, 4) XYXY `boxes`, each enlarged by its row of the (N, 4) `margins`."""
    return boxes + margins * _OUTWARDS * _side_lengths(boxes)


def fit_margins(true_boxes: np.ndarray, boxes: np.ndarray, classes: np.ndarray, class_count: int) -> np.ndarray:
    """Finds the median margins that turn boxes into their labels, for each class.

    Args:
        true_boxes: (N, 4) XYXY labels.
        boxes: (N, 4) XYXY, the box that belongs to each label.
        classes: (N,), the class of each label.
        class_count: The number of classes, K.

    Returns:
        (K, 4) margins, which are zero if N is.
    """
    if not len(true_boxes):
        return np.zeros((class_count, 4))
    margins = (true_boxes - boxes) * _OUTWARDS / _side_lengths(boxes)
    return np.array([pooled(np.median, margins, classes == category) for category in range(class_count)])


def fitting_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Chooses up to 30 labelled images to fit on. Each next one shows the class that the fewest chosen ones show."""
    remaining = {sample.file: sample for sample in samples if sample.objects}
    classes_in = {file: {label.category for label in sample.objects} for file, sample in remaining.items()}
    image_counts = dict.fromkeys(sorted(set().union(*classes_in.values())), 0)
    chosen: list[Sample] = []
    while remaining and len(chosen) < _MOST_IMAGES:
        rarest = min(image_counts, key=image_counts.__getitem__)
        file = next((file for file in remaining if rarest in classes_in[file]), None)
        if file is None:
            del image_counts[rarest]
            continue
        chosen.append(remaining.pop(file))
        for category in classes_in[file]:
            image_counts[category] += 1
    return chosen


def matched(detections: Detections, sample: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs up to 8 labels of an image with the detections that overlap them most. The classes take turns.

    Returns:
        The (N, 4) labelled boxes, their (N,) classes, and the (N, 4) detected boxes.
    """
    true_boxes, classes = as_arrays(sample.objects)
    true_boxes = true_boxes.clip(0, (sample.width, sample.height) * 2)  # those of a tile may reach beyond it
    no_detection = np.zeros(len(true_boxes))
    iou = np.column_stack([box_iou(true_boxes, detections.boxes), no_detection])
    detected = np.flatnonzero(iou.max(axis=1) > SAME_OBJECT_IOU)

    rank_in_class = np.tril(classes[detected, None] == classes[detected]).sum(axis=1)
    chosen = detected[rank_in_class.argsort(kind="stable")[:_MOST_BOXES_PER_IMAGE]]
    return true_boxes[chosen], classes[chosen], detections.boxes[iou[chosen].argmax(axis=1)]


def pooled(average: Callable[..., np.ndarray], values: np.ndarray, in_class: np.ndarray) -> np.ndarray:
    """Averages the rows of one class, drawn towards the average of all rows where the class has few.

    Args:
        average: `np.mean` or `np.median`.
        values: (N, D).
        in_class: (N,) booleans that mark the rows of the class.

    Returns:
        (D,).
    """
    overall = average(values, axis=0)
    count = in_class.sum()
    if not count:
        return overall
    trust = count / (count + _PRIOR_BOXES)
    return overall + trust * (average(values[in_class], axis=0) - overall)
