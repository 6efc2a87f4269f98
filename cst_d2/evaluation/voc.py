"""Pascal VOC's own AP50, which is not COCO-style AP50: it ignores `difficult` objects and counts whole pixels."""

from collections.abc import Sequence

import numpy as np

from cst_d2.evaluation.matching import batches
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections


def voc_ap50(samples: Sequence[Sample], detections: Sequence[Detections], *, eleven_point: bool) -> float | None:
    """The mean over the classes that occur, from 0 to 100. VOC2007 takes 11 recall points; later years take all."""
    parts = []
    for batch in batches(samples, detections):
        difficult = np.array([label.difficult for label in batch.labels], dtype=bool)
        # Our boxes start one pixel before VOC's, which is the kit's "+ 1" in each width and height.
        rows, columns, iou = batch.pairs(np.nextafter(0.5, 1), crowds=False)
        order = np.lexsort((columns, -iou, rows))
        best = order[np.diff(rows[order], prepend=-1) > 0]  # each detection's nearest label, even if that is taken
        best = best[np.argsort(-batch.found.scores[rows[best]], kind="stable")]
        right, counted = np.zeros(len(batch.found), dtype=bool), np.ones(len(batch.found), dtype=bool)
        right[rows[best][np.unique(columns[best], return_index=True)[1]]] = True
        counted[rows[best]] = ~difficult[columns[best]]
        found = batch.found[counted]
        parts.append((found.scores, found.classes, right[counted], batch.classes[~difficult]))
    scores, classes, right, objects = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    values = [
        _average_precision(right[order[classes[order] == category]], total, eleven_point)
        for category, total in zip(*np.unique(objects, return_counts=True), strict=True)
    ]
    return float(100 * np.mean(values)) if values else None


def _average_precision(right: np.ndarray, objects: int, eleven_point: bool) -> float:
    hits = right.cumsum()
    recall, precision = hits / objects, hits / np.arange(1, len(hits) + 1)
    if eleven_point:
        return float(np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)]))
    return float(np.diff(recall, prepend=0) @ np.maximum.accumulate(precision[::-1])[::-1])
