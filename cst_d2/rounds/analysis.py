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
from cst_d2.report.evidence import mistakes_of
from cst_d2.runs.folder import FUSED
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections

ByMember = dict[str, list[Detections]]  # for each member, its detections in each image
_THRESHOLDS = np.arange(1, 20) / 20


def fuse_all(ensemble: Ensemble, found: ByMember) -> list[Detections]:
    return [ensemble(image) for image in zip(*found.values(), strict=True)]


def score_round(ensemble: Ensemble, val: Dataset, found: ByMember) -> dict[str, Any]:
    """The threshold for the fused scores, every network's figures, and the ensemble's mistakes."""
    fused = fuse_all(replace(ensemble, threshold=0), found)  # AP takes every box, as it does of the members
    threshold = ensemble.threshold or best_f1(val.samples, fused)[1]
    kept = fuse_all(replace(ensemble, threshold=threshold), found)
    scores = {}
    for name, own in found.items():
        best = best_f1(val.samples, own)[1]
        scores[name] = score_boxes(val, own, [image.above(best) for image in own])
    scores[FUSED] = score_boxes(val, fused, kept) | {"threshold": threshold}
    mistakes = mistakes_of(FUSED, Evaluation(val, {FUSED: fused}, scores), kept)
    return {"threshold": threshold, "scores": scores, "mistakes": mistakes, "sizes": _objects_by_size(val)}


def _objects_by_size(dataset: Dataset) -> dict[str, int]:
    objects = [label for sample in dataset.samples for label in sample.objects]
    areas = [label.area or (label.box[2] - label.box[0]) * (label.box[3] - label.box[1]) for label in objects]
    counts = Counter(np.searchsorted([32**2, 96**2], areas, side="right").tolist())
    return {key: counts[at] for at, key in enumerate(("APs", "APm", "APl"))}


def against_threshold(ensemble: Ensemble, found: ByMember) -> dict[str, list[list[float]]]:
    """For each network, 19 rows of a score threshold, the mean boxes above it, and the share of images without one."""
    everything = found | {FUSED: fuse_all(replace(ensemble, threshold=0, fill_empty=False), found)}
    return {name: _counts(own) for name, own in everything.items()}


def _counts(detections: Sequence[Detections]) -> list[list[float]]:
    above = np.array([(found.scores[:, None] >= _THRESHOLDS).sum(axis=0) for found in detections])
    return np.stack([_THRESHOLDS, above.mean(axis=0), (above == 0).mean(axis=0)], axis=1).tolist()
