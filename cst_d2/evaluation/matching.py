"""Which detections are right at IoU 0.5, and the score threshold that follows from it."""

from collections.abc import Sequence

import numpy as np

from cst_d2.data.dataset import Sample, as_arrays
from cst_d2.inference.detections import Detections

FALSE_ALARM, IN_CROWD = -1, -2


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) areas from (A, 4) and (B, 4) corners."""
    sides = np.minimum(first[:, None, 2:], second[None, :, 2:]) - np.maximum(first[:, None, :2], second[None, :, :2])
    return sides.clip(min=0).prod(axis=2)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = intersections(first, second)
    return shared / (areas(first)[:, None] + areas(second)[None] - shared).clip(min=1e-12)


def match_objects(found: Detections, sample: Sample, *, same_class: bool = True) -> np.ndarray:
    """For each detection, its position in `sample.objects`, FALSE_ALARM or IN_CROWD. The best score chooses first."""
    boxes, classes = as_arrays(sample.objects)
    matches = np.full(len(found), FALSE_ALARM)
    if len(boxes):
        iou = box_iou(found.boxes, boxes)
        if same_class:
            iou *= found.classes[:, None] == classes[None]
        order = np.argsort(-found.scores, kind="stable")
        for index in order[iou.max(axis=1)[order] >= 0.5]:
            if iou[index, best := iou[index].argmax()] >= 0.5:
                matches[index] = best
                iou[:, best] = 0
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
