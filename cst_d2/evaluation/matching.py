"""Which detections are right at IoU 0.5, and the figures that follow from it: F1, a score threshold, mean IoU."""

from collections.abc import Sequence

import numpy as np

from cst_d2.structures.boxes import areas, intersections, overlapping_pairs
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections

FALSE_ALARM, IN_CROWD = -1, -2


def match_objects(found: Detections, sample: Sample, *, same_class: bool = True) -> np.ndarray:
    """For each detection, its position in `sample.objects`, FALSE_ALARM or IN_CROWD. The best score chooses first."""
    boxes, classes = as_arrays(sample.objects)
    matches = np.full(len(found), FALSE_ALARM)
    rows, columns, iou = overlapping_pairs(found.boxes, boxes, 0.5)
    order = np.lexsort((columns, -iou, rows, -found.scores[rows]))
    order = order[found.classes[rows[order]] == classes[columns[order]]] if same_class else order
    taken = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if matches[row] == FALSE_ALARM and column not in taken:
            matches[row] = column
            taken.add(column)
    crowds, crowd_classes = as_arrays([annotation for annotation in sample.annotations if annotation.crowd])
    inside = intersections(found.boxes, crowds) >= 0.5 * areas(found.boxes)[:, None]
    matches[(matches == FALSE_ALARM) & (inside & (found.classes[:, None] == crowd_classes)).any(axis=1)] = IN_CROWD
    return matches


def best_f1(samples: Sequence[Sample], detections: Sequence[Detections]) -> tuple[float, float]:
    """The highest F1 over all classes together, and the score threshold that gives it (0.5 if nothing is right)."""
    matches = np.concatenate([match_objects(found, sample) for found, sample in zip(detections, samples, strict=True)])
    scores = np.concatenate([found.scores for found in detections])[matches != IN_CROWD].astype(np.float64)
    right = matches[matches != IN_CROWD] >= 0
    if not right.any():
        return 0.0, 0.5
    order = np.argsort(-scores, kind="stable")
    f1 = 2 * right[order].cumsum() / (np.arange(1, len(order) + 1) + sum(len(sample.objects) for sample in samples))
    scores = scores[order]
    f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold parts equal scores
    best = int(f1.argmax())
    # Half-way to the next score: the same detections, and a margin for rounding and for other images.
    return float(f1[best]), float(scores[best : best + 2].mean())


def precision_recall_f1(samples: Sequence[Sample], detections: Sequence[Detections]) -> dict[str, float]:
    """Over all classes together, from 0 to 1. Every detection counts, whatever its score."""
    matches = np.concatenate([match_objects(found, sample) for found, sample in zip(detections, samples, strict=True)])
    right, found = int((matches >= 0).sum()), int((matches != IN_CROWD).sum())
    objects = sum(len(sample.objects) for sample in samples)
    return {"precision": right / max(found, 1), "recall": right / objects, "F1": 2 * right / (found + objects)}


def macro_f1(samples: Sequence[Sample], detections: Sequence[Detections], classes: int) -> float:
    """The mean F1 of the classes that have an object or a detection. Every detection counts, whatever its score."""
    right, both = np.zeros(classes), np.zeros(classes)
    for sample, found in zip(samples, detections, strict=True):
        matches = match_objects(found, sample)
        np.add.at(right, found.classes[matches >= 0], 1)
        np.add.at(both, np.concatenate([found.classes[matches != IN_CROWD], as_arrays(sample.objects)[1]]), 1)
    return float((2 * right[both > 0] / both[both > 0]).mean())


def mean_iou(samples: Sequence[Sample], detections: Sequence[Detections]) -> float:
    """Over all objects, the highest IoU with a detection of the same class; 0 for an object that has none."""
    best = []
    for sample, found in zip(samples, detections, strict=True):
        boxes, classes = as_arrays(sample.objects)
        rows, columns, iou = overlapping_pairs(boxes, found.boxes, 1e-9)
        best.append(np.zeros(len(boxes)))
        np.maximum.at(best[-1], rows, iou * (classes[rows] == found.classes[columns]))
    return float(np.concatenate(best).mean())
