"""A round's scores and error analysis, from its members' detections."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.matching import best_f1
from cst_d2.evaluation.scores import score_boxes
from cst_d2.report.mistakes import mistakes_of
from cst_d2.runs.folder import FUSED
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections

type DetectionsByMember = dict[str, list[Detections]]  # for each member, its detections in each image
_THRESHOLDS = np.arange(1, 20) / 20
_COCO_AREA_LIMITS = (32**2, 96**2)  # between small, medium and large objects


def fuse_all(ensemble: Ensemble, detections: DetectionsByMember) -> list[Detections]:
    """Returns the fusion of the members' detections in each image."""
    return [ensemble(of_one_image) for of_one_image in zip(*detections.values(), strict=True)]


def score_round(ensemble: Ensemble, val: Dataset, detections: DetectionsByMember) -> dict[str, Any]:
    """Scores the members and their fusion on the validation set.

    Returns:
        A dict with the `threshold` for fused scores, the `scores` of every network, the ensemble's `mistakes`, and the
        number of objects in each of COCO's `sizes`.
    """
    scores = {}
    for member, member_detections in detections.items():
        _, member_threshold = best_f1(val.samples, member_detections)
        confident = [image.above(member_threshold) for image in member_detections]
        scores[member] = score_boxes(val, member_detections, confident)

    fused = fuse_all(replace(ensemble, threshold=0), detections)  # AP takes every box, as it does of the members
    threshold = ensemble.threshold or best_f1(val.samples, fused)[1]
    confident = fuse_all(replace(ensemble, threshold=threshold), detections)
    scores[FUSED] = score_boxes(val, fused, confident) | {"threshold": threshold}
    mistakes = mistakes_of(FUSED, Evaluation(val, {FUSED: fused}, scores), confident)
    return {"threshold": threshold, "scores": scores, "mistakes": mistakes, "sizes": _objects_by_size(val)}


def _objects_by_size(dataset: Dataset) -> dict[str, int]:
    """Counts the small, medium and large objects, under the names of their APs."""
    areas = []
    for sample in dataset.samples:
        for label in sample.objects:
            x1, y1, x2, y2 = label.box
            areas.append(label.area or (x2 - x1) * (y2 - y1))
    counts = Counter(np.searchsorted(_COCO_AREA_LIMITS, areas, side="right").tolist())
    return {name: counts[size] for size, name in enumerate(("APs", "APm", "APl"))}


def against_threshold(ensemble: Ensemble, detections: DetectionsByMember) -> dict[str, list[list[float]]]:
    """Tabulates what each score threshold would leave of each network's boxes.

    Returns:
        For each member and the fusion, 19 rows of a threshold, the mean boxes above it, and the share of images
        without one.
    """
    fused = fuse_all(replace(ensemble, threshold=0, fill_empty=False), detections)
    return {network: _threshold_table(images) for network, images in (detections | {FUSED: fused}).items()}


def _threshold_table(detections: Sequence[Detections]) -> list[list[float]]:
    boxes_above = np.array([(image.scores[:, None] >= _THRESHOLDS).sum(axis=0) for image in detections])
    mean_boxes = boxes_above.mean(axis=0)
    empty_share = (boxes_above == 0).mean(axis=0)
    return np.column_stack([_THRESHOLDS, mean_boxes, empty_share]).tolist()
