"""Pascal VOC's own AP50, which is not COCO-style AP50: it ignores `difficult` objects and counts whole pixels."""

from collections.abc import Sequence

import numpy as np

from cst_d2.evaluation.matching import ImageBatch, image_batches
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections


def voc_ap50(samples: Sequence[Sample], detections: Sequence[Detections], *, eleven_point: bool) -> float | None:
    """Returns the mean AP50 of the classes that occur, from 0 to 100, or None if there is no object.

    Args:
        samples: The labelled images.
        detections: Those in each image.
        eleven_point: Whether to take 11 recall levels, as VOC2007 does. Later years take all.
    """
    by_batch = [_judge(batch) for batch in image_batches(samples, detections)]
    scores, classes, is_right, object_classes = map(np.concatenate, zip(*by_batch, strict=True))
    order = np.argsort(-scores, kind="stable")
    classes, is_right = classes[order], is_right[order]
    by_class = []
    for category, objects in zip(*np.unique(object_classes, return_counts=True), strict=True):
        by_class.append(_average_precision(is_right[classes == category], objects, eleven_point))
    return float(100 * np.mean(by_class)) if by_class else None


def _judge(batch: ImageBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the scores and classes of the detections that count, which are right, and the classes of the objects."""
    is_difficult = np.array([label.difficult for label in batch.labels], dtype=bool)
    # Our boxes start one pixel before VOC's, which is the kit's "+ 1" in each width and height.
    pairs = batch.pairs(np.nextafter(0.5, 1), crowds=False)

    # A detection claims its nearest label, even if that is taken. Of the claims on a label, the best score is right.
    order = np.lexsort((pairs.labels, -pairs.iou, pairs.detections))
    claims = order[np.diff(pairs.detections[order], prepend=-1) > 0]
    claims = claims[np.argsort(-batch.detections.scores[pairs.detections[claims]], kind="stable")]
    claimants, claimed_labels = pairs.detections[claims], pairs.labels[claims]
    _, first_claims = np.unique(claimed_labels, return_index=True)

    is_right = np.zeros(len(batch.detections), dtype=bool)
    is_right[claimants[first_claims]] = True
    is_counted = np.ones(len(batch.detections), dtype=bool)
    is_counted[claimants] = ~is_difficult[claimed_labels]
    counted = batch.detections[is_counted]
    return counted.scores, counted.classes, is_right[is_counted], batch.label_classes[~is_difficult]


def _average_precision(is_right: np.ndarray, objects: int, eleven_point: bool) -> float:
    """Returns one class's AP from 0 to 1. `is_right` has the verdicts on its detections, by falling score."""
    hits = is_right.cumsum()
    recall = hits / objects
    precision = hits / np.arange(1, len(hits) + 1)
    if eleven_point:
        return float(np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)]))
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.diff(recall, prepend=0) @ best_from_here)
