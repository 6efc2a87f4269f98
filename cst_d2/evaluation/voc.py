"""Pascal VOC's own AP50, which is not COCO-style AP50: it ignores `difficult` objects and counts whole pixels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cst_d2.structures.boxes import box_iou
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections


def voc_ap50(samples: Sequence[Sample], detections: Sequence[Detections], *, eleven_point: bool) -> float | None:
    """The mean over the classes that occur, from 0 to 100. VOC2007 takes 11 recall points; later years take all."""
    verdicts: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    totals: dict[int, int] = defaultdict(int)
    for sample, found in zip(samples, detections, strict=True):
        for label in sample.annotations:
            totals[label.category] += not label.difficult
        # Our boxes start one pixel before VOC's, which is the kit's "+ 1" in each width and height.
        boxes, classes = as_arrays(sample.annotations)
        taken = set()
        for index in np.argsort(-found.scores, kind="stable"):
            iou = box_iou(found.boxes[index : index + 1], boxes)[0] * (classes == found.classes[index])
            best = int(iou.argmax()) if (iou > 0.5).any() else None
            if best is None or not sample.annotations[best].difficult:
                verdicts[found.classes[index]].append((found.scores[index], best is not None and best not in taken))
                taken.add(best)
    values = [_average_precision(verdicts[name], total, eleven_point) for name, total in totals.items() if total]
    return float(100 * np.mean(values)) if values else None


def _average_precision(verdicts: list[tuple[float, bool]], objects: int, eleven_point: bool) -> float:
    hits = np.cumsum([right for _, right in sorted(verdicts, key=lambda verdict: -verdict[0])])
    recall, precision = hits / objects, hits / np.arange(1, len(hits) + 1)
    if eleven_point:
        return float(np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)]))
    return float(np.diff(recall, prepend=0) @ np.maximum.accumulate(precision[::-1])[::-1])
