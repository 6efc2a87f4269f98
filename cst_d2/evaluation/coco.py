"""COCO-style AP of boxes and of masks, from labels in memory.

This is pycocotools' algorithm on whole arrays, and the tests hold its figures to those of pycocotools itself. That
library and faster-coco-eval both need a Python object for each box, which takes longer than all the work here.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks

from cst_d2.evaluation.matching import ImageBatch, Pairs, image_batches
from cst_d2.structures.boxes import areas
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import encode
from cst_d2.structures.masks import Mask, Polygons

_IOUS = np.linspace(0.5, 0.95, 10)
_IOU_50, _IOU_75 = 0, 5  # positions in `_IOUS`
_RECALLS = np.linspace(0, 1, 101)
_AREA_RANGES = np.array([[0, 1e5], [0, 32], [32, 96], [96, 1e5]]) ** 2
_ALL, _SMALL, _MEDIUM, _LARGE = range(4)  # positions in `_AREA_RANGES`
_WRONG, _RIGHT, _IGNORED = np.arange(3, dtype=np.int8)


def coco_ap(samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]) -> dict[str, Any]:
    """Scores boxes. Unlike pycocotools, it takes any number of detections in an image.

    Args:
        samples: The labelled images.
        detections: Those in each image.
        classes: The names of the classes.

    Returns:
        `AP`, `AP50`, `AP75`, `APs`, `APm`, `APl` and `AP_per_class`, from 0 to 100, or None where there is no object.
    """
    judged = (_judge(batch, batch.pairs(_IOUS[0])) for batch in image_batches(samples, detections))
    precisions = _average_precisions(judged, len(classes))
    return {
        "AP": _percent(precisions[:, :, _ALL]),
        "AP50": _percent(precisions[_IOU_50, :, _ALL]),
        "AP75": _percent(precisions[_IOU_75, :, _ALL]),
        "APs": _percent(precisions[:, :, _SMALL]),
        "APm": _percent(precisions[:, :, _MEDIUM]),
        "APl": _percent(precisions[:, :, _LARGE]),
        "AP_per_class": {name: _percent(precisions[:, index, _ALL]) for index, name in enumerate(classes)},
    }


def partial_aps(
    samples: Sequence[Sample], detections: Sequence[Detections], class_count: int, subsets: np.ndarray
) -> np.ndarray:
    """Returns (S,): the AP of boxes on each of S subsets of the N images, which (S, N) booleans select."""
    judged = _joined(_judge(batch, batch.pairs(_IOUS[0])) for batch in image_batches(samples, detections))
    detection_counts = [len(image_detections) for image_detections in detections]
    label_counts = [len(sample.annotations) for sample in samples]
    all_sizes = slice(_ALL, _ALL + 1)
    aps = []
    for subset in subsets:
        rows, labels = subset.repeat(detection_counts), subset.repeat(label_counts)
        part = _Judged(
            judged.scores[rows],
            judged.classes[rows],
            judged.verdicts[rows, all_sizes],
            judged.label_classes[labels],
            judged.is_counted[labels, all_sizes],
        )
        aps.append(_percent(_average_precisions([part], class_count)))
    return np.array(aps)


def mask_ap(samples: Sequence[Sample], detections: Sequence[Detections], class_count: int) -> dict[str, Any]:
    """Scores masks, on the images in which every object has one.

    Returns:
        `mask_AP`, `mask_AP50` and `mask_AP75`; or nothing, if no label or no detection has a mask.
    """
    usable_samples, usable_detections = [], []
    for sample, image_detections in zip(samples, detections, strict=True):
        if image_detections.masks is not None and all(label.mask for label in sample.objects):
            usable_samples.append(sample)
            usable_detections.append(image_detections)
    if not any(sample.annotations for sample in usable_samples):
        return {}
    judged = (_judge(batch, _mask_pairs(batch)) for batch in image_batches(usable_samples, usable_detections))
    precisions = _average_precisions(judged, class_count)[:, :, _ALL]
    return {
        "mask_AP": _percent(precisions),
        "mask_AP50": _percent(precisions[_IOU_50]),
        "mask_AP75": _percent(precisions[_IOU_75]),
    }


class _Judged(NamedTuple):
    """What the matching made of D detections and L labels."""

    scores: np.ndarray  # (D,)
    classes: np.ndarray  # (D,)
    verdicts: np.ndarray  # (D, area ranges, IoUs): `_WRONG`, `_RIGHT` or `_IGNORED`
    label_classes: np.ndarray  # (L,)
    is_counted: np.ndarray  # (L, area ranges)


def _judge(batch: ImageBatch, pairs: Pairs) -> _Judged:
    """Matches a batch along its overlapping `pairs`, and gives each detection a verdict by area range and IoU."""
    stated_areas = np.array([label.area for label in batch.labels], dtype=float)  # NaN where a file states none
    label_areas = np.where(np.isnan(stated_areas), areas(batch.label_boxes), stated_areas)
    is_counted = _in_area_ranges(label_areas) & ~batch.is_crowd[:, None]

    # Without a label, a detection is wrong in the ranges of its own area. With one, it is right where that counts.
    detections = batch.detections
    unmatched_verdicts = np.where(_in_area_ranges(areas(detections.boxes)), _WRONG, _IGNORED)
    verdicts = unmatched_verdicts[:, :, None].repeat(len(_IOUS), axis=2)
    involved, labels = batch.match(pairs, _IOUS, is_counted)
    area_ranges = np.arange(len(_AREA_RANGES))[:, None]
    matched_verdicts = np.where(is_counted, _RIGHT, _IGNORED)[labels, area_ranges]
    verdicts[involved] = np.where(labels >= 0, matched_verdicts, verdicts[involved])
    return _Judged(detections.scores, detections.classes, verdicts, batch.label_classes, is_counted)


def _in_area_ranges(box_areas: np.ndarray) -> np.ndarray:
    return (box_areas[:, None] >= _AREA_RANGES[:, 0]) & (box_areas[:, None] <= _AREA_RANGES[:, 1])


def _joined(by_batch: Iterable[_Judged]) -> _Judged:
    return _Judged(*map(np.concatenate, zip(*by_batch, strict=True)))


def _average_precisions(by_batch: Iterable[_Judged], class_count: int) -> np.ndarray:
    """Returns (IoUs, classes, area ranges): the mean precision over the recall levels, or NaN without an object."""
    judged = _joined(by_batch)
    precisions = np.full((len(_IOUS), class_count, len(_AREA_RANGES)), np.nan)
    for category in np.unique(judged.label_classes):
        rows = np.flatnonzero(judged.classes == category)
        rows = rows[np.argsort(-judged.scores[rows], kind="stable")]
        ranked_verdicts = judged.verdicts[rows].transpose(1, 2, 0).copy()
        object_counts = judged.is_counted[judged.label_classes == category].sum(axis=0)
        for area_range in np.flatnonzero(object_counts):
            objects = object_counts[area_range]
            hits_for_recalls = (np.arange(1, objects + 1) / objects).searchsorted(_RECALLS)
            for iou_index, verdicts in enumerate(ranked_verdicts[area_range]):
                precisions[iou_index, category, area_range] = _mean_precision(verdicts, hits_for_recalls)
    return precisions


def _mean_precision(verdicts: np.ndarray, hits_for_recalls: np.ndarray) -> float:
    """Returns the mean, over COCO's recall levels, of the best precision at that recall or a higher one.

    Args:
        verdicts: (D,) for one class's detections, by falling score.
        hits_for_recalls: For each recall level, which hit reaches it: 0 for the first, and so on.
    """
    hit_ranks = 1 + np.flatnonzero(verdicts[verdicts != _IGNORED] == _RIGHT)
    precisions = np.arange(1, len(hit_ranks) + 1) / hit_ranks
    best_from_here = np.maximum.accumulate(precisions[::-1])[::-1]
    reached = hits_for_recalls[hits_for_recalls < len(hit_ranks)]
    return best_from_here[reached].sum() / len(_RECALLS)


def _percent(precisions: np.ndarray) -> float | None:
    known = precisions[~np.isnan(precisions)]
    return float(100 * known.mean()) if known.size else None


def _mask_pairs(batch: ImageBatch) -> Pairs:
    """Returns the pairs of a detection and a label of its class whose masks reach the lowest IoU."""
    parts = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    first_detection, first_label = 0, 0
    for sample, detections in zip(batch.samples, batch.by_image, strict=True):
        labels = sample.annotations
        if detections.masks is not None and len(detections) and labels:
            size = sample.height, sample.width
            grids_and_boxes = zip(detections.masks, detections.boxes, strict=True)
            detected_masks = [encode(grid, box, *size).as_coco() for grid, box in grids_and_boxes]
            label_masks = [_mask_of(label).encoded(*size) for label in labels]
            iou = coco_masks.iou(detected_masks, label_masks, [label.crowd for label in labels])
            same_class = detections.classes[:, None] == [label.category for label in labels]
            rows, columns = np.nonzero((iou >= _IOUS[0]) & same_class)
            parts.append(Pairs(first_detection + rows, first_label + columns, iou[rows, columns]))
        first_detection += len(detections)
        first_label += len(labels)
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _mask_of(label: Annotation) -> Mask:
    """Returns a label's mask. A crowd region without one fills its box."""
    x1, y1, x2, y2 = label.box
    mask = label.mask or Polygons.of([[x1, y1, x2, y1, x2, y2, x1, y2]])
    assert mask is not None
    return mask
