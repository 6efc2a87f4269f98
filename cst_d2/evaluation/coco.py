"""COCO-style AP, from labels in memory: nothing is cached, so nothing goes stale.

This is pycocotools' algorithm on whole arrays, and the tests hold its figures to those of pycocotools itself. That
library and faster-coco-eval both need a Python object for each box, which takes longer than all the work here.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle

from cst_d2.evaluation.matching import Batch, batches
from cst_d2.structures.boxes import areas
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import encode
from cst_d2.structures.masks import Polygons

_IOUS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_SIZES = np.array([[0, 1e5], [0, 32], [32, 96], [96, 1e5]]) ** 2  # the areas of all, small, medium and large objects
_WRONG, _RIGHT, _IGNORED = np.arange(3, dtype=np.int8)


def _judged(batch: Batch, pairs: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """Detections' scores, classes and verdicts, (D, size, IoU); labels' classes and where they count, (L, size)."""

    def fits(values: np.ndarray) -> np.ndarray:
        return (values[:, None] >= _SIZES[:, 0]) & (values[:, None] <= _SIZES[:, 1])

    stated = np.array([label.area for label in batch.labels], dtype=float)
    counted = fits(np.where(np.isnan(stated), areas(batch.boxes), stated)) & ~batch.crowd[:, None]
    verdicts = np.where(fits(areas(batch.found.boxes)), _WRONG, _IGNORED)[:, :, None].repeat(len(_IOUS), axis=2)
    involved, labels = batch.match(pairs, _IOUS, counted)
    matched = np.where(counted, _RIGHT, _IGNORED)[labels, np.arange(len(_SIZES))[:, None]]
    verdicts[involved] = np.where(labels >= 0, matched, verdicts[involved])
    return batch.found.scores, batch.found.classes, verdicts, batch.classes, counted


def _precision(parts: Iterable[Batch], pairs: Callable[[Batch], tuple[np.ndarray, ...]], classes: int) -> np.ndarray:
    """The mean over the recall levels, by IoU, class and size; NaN where there is no object."""
    judged = zip(*(_judged(batch, pairs(batch)) for batch in parts), strict=True)
    scores, found, verdicts, labels, counted = map(np.concatenate, judged)
    precision = np.full((len(_IOUS), classes, len(_SIZES)), np.nan)
    for category in np.unique(labels):
        own = np.flatnonzero(found == category)
        ranked = verdicts[own[np.argsort(-scores[own], kind="stable")]].transpose(1, 2, 0).copy()
        for size, objects in enumerate(counted[labels == category].sum(axis=0)):
            needed = (np.arange(1, objects + 1) / objects).searchsorted(_RECALLS)  # hits, less one, for each level
            for at, row in enumerate(ranked[size] if objects else ()):
                ranks = 1 + np.flatnonzero(row[row != _IGNORED])
                best_from_here = np.maximum.accumulate((np.arange(1, len(ranks) + 1) / ranks)[::-1])[::-1]
                precision[at, category, size] = best_from_here[needed[needed < len(ranks)]].sum() / len(_RECALLS)
    return precision


def _percent(precision: np.ndarray) -> float | None:
    known = precision[~np.isnan(precision)]
    return float(100 * known.mean()) if known.size else None


def coco_ap(samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]) -> dict[str, Any]:
    """AP, AP50, AP75, AP by size and by class, from 0 to 100; None where there is no object to find."""
    precision = _precision(batches(samples, detections), lambda batch: batch.pairs(_IOUS[0]), len(classes))
    return {
        "AP": _percent(precision[..., 0]),
        "AP50": _percent(precision[0, :, 0]),
        "AP75": _percent(precision[5, :, 0]),
        **{name: _percent(precision[..., size]) for size, name in enumerate(("APs", "APm", "APl"), start=1)},
        "AP_per_class": {name: _percent(precision[:, index, 0]) for index, name in enumerate(classes)},
    }


def _mask_pairs(batch: Batch) -> tuple[np.ndarray, ...]:
    """As `Batch.pairs`, by the masks' IoU. A crowd without a mask fills its box."""
    pairs, first_row, first_column = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))], 0, 0
    for sample, found in zip(batch.samples, batch.detections, strict=True):
        if found.masks is not None and len(found) and (labels := sample.annotations):
            size = sample.height, sample.width
            masks = (
                each.mask or Polygons.of([np.take(each.box, [0, 1, 2, 1, 2, 3, 0, 3]).tolist()]) for each in labels
            )
            codes = [encode(grid, box, *size).as_coco() for grid, box in zip(found.masks, found.boxes, strict=True)]
            iou = rle.iou(codes, [mask.encoded(*size) for mask in masks if mask], [each.crowd for each in labels])
            rows, columns = np.nonzero((iou >= _IOUS[0]) & (found.classes[:, None] == [a.category for a in labels]))
            pairs.append((first_row + rows, first_column + columns, iou[rows, columns]))
        first_row, first_column = first_row + len(found), first_column + len(sample.annotations)
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


def mask_ap(samples: Sequence[Sample], detections: Sequence[Detections], classes: int) -> dict[str, Any]:
    """On the images in which every object has a mask. Nothing if there is no such object, or no detected mask."""
    usable = [
        (sample, found)
        for sample, found in zip(samples, detections, strict=True)
        if found.masks is not None and all(label.mask for label in sample.objects)
    ]
    if not any(sample.annotations for sample, _ in usable):
        return {}
    precision = _precision(batches(*zip(*usable, strict=True)), _mask_pairs, classes)[..., 0]
    return {"mask_AP": _percent(precision), "mask_AP50": _percent(precision[0]), "mask_AP75": _percent(precision[5])}
