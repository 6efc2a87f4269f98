"""COCO-style AP, from labels in memory: nothing is cached, so nothing goes stale.

faster-coco-eval is pycocotools' algorithm in C++. The tests hold its figures to those of pycocotools itself.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from cst_d2.structures.boxes import overlapping_pairs, require_few_pairs
from cst_d2.structures.dataset import Annotation, Sample, as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import encode
from cst_d2.structures.masks import Polygons

_PART = 1000  # boxes


def _record(image: int, box: Sequence[float], category: int, area: float | None = None, **more: Any) -> dict[str, Any]:
    width, height = box[2] - box[0], box[3] - box[1]
    size = width * height if area is None else area
    return {"image_id": image, "bbox": [box[0], box[1], width, height], "category_id": category, "area": size, **more}


def _index(images: Iterable[int], records: Iterable[dict[str, Any]]) -> COCO:
    """The library's index of the `records` of one class."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index, "height": 0, "width": 0} for index in images],
        "categories": [{"id": 0}],
        # From 1, because a match with the id 0 is taken for no match.
        "annotations": [record | {"id": number, "category_id": 0} for number, record in enumerate(records, start=1)],
    }
    coco.createIndex()
    return coco


def _percent(precision: np.ndarray) -> float | None:
    known = precision[precision >= 0]
    return float(100 * known.mean()) if known.size else None


def _precision(classes: int, truth: Iterable[dict[str, Any]], found: Iterable[dict[str, Any]], kind: str) -> np.ndarray:
    """By IoU, recall, class and size, the first size being "all"; -1 where there is no object.

    Class by class, on the images that have it: the library takes a kilobyte for each pair of image and class.
    """
    by_class: list[tuple[list[dict[str, Any]], ...]] = [([], []) for _ in range(classes)]
    for side, records in enumerate((truth, found)):
        for record in records:
            by_class[record["category_id"]][side].append(record)
    precision = np.full((10, 101, classes, 4), -1.0)
    for category, sides in enumerate(by_class):
        if sides[0]:
            images = sorted({record["image_id"] for records in sides for record in records})
            scorer = COCOeval_faster(*(_index(images, records) for records in sides), kind)
            scorer.params.maxDets = [max(1, len(sides[1]))]  # every detection counts
            scorer.evaluate()
            scorer.accumulate()
            precision[:, :, category] = scorer.eval["precision"][:, :, 0, :, 0]
    return precision


def _parts(labels: Sequence[Annotation], found: Detections) -> Iterator[tuple[Sequence[Annotation], Detections]]:
    """Splits a crowded image into groups of labels and detections that can match. The library compares all pairs."""
    if len(labels) * len(found) <= _PART**2:
        yield labels, found
        return
    objects, crowds = ([label for label in labels if label.crowd == crowd] for crowd in (False, True))
    boxes, classes = as_arrays(objects)
    rows, columns, _ = overlapping_pairs(boxes, found.boxes, 0.499)  # a little under COCO's lowest IoU
    same = classes[rows] == found.classes[columns]
    ends = np.stack([rows[same], columns[same] + len(objects)])
    group = np.arange(len(objects) + len(found))  # of each object, then of each detection
    while (group[ends[0]] != group[ends[1]]).any():
        np.minimum.at(group, group[ends], np.tile(group[ends].min(axis=0), (2, 1)))
        group = group[group]
    part = np.bincount(group).cumsum()[group] // _PART
    for number in np.unique(part):
        own, own_found = np.flatnonzero(part[: len(objects)] == number), found[part[len(objects) :] == number]
        require_few_pairs(len(own) * len(own_found))
        yield [objects[at] for at in own] + crowds, own_found


def coco_ap(samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]) -> dict[str, Any]:
    """AP, AP50, AP75, AP by size and by class, from 0 to 100; None where there is no object to find."""
    pairs = zip(samples, detections, strict=True)
    images = list(enumerate(part for sample, each in pairs for part in _parts(sample.annotations, each)))
    truth = (
        _record(image, label.box, label.category, label.area, iscrowd=int(label.crowd))
        for image, (labels, _) in images
        for label in labels
    )
    found = (
        _record(image, box, category, score=score)
        for image, (_, each) in images
        for box, score, category in zip(each.boxes.tolist(), each.scores.tolist(), each.classes.tolist(), strict=True)
    )
    precision = _precision(len(classes), truth, found, "bbox")
    return {
        "AP": _percent(precision[..., 0]),
        "AP50": _percent(precision[0, ..., 0]),
        "AP75": _percent(precision[5, ..., 0]),
        **{name: _percent(precision[..., size]) for size, name in enumerate(("APs", "APm", "APl"), start=1)},
        "AP_per_class": {name: _percent(precision[:, :, index, 0]) for index, name in enumerate(classes)},
    }


def mask_ap(samples: Sequence[Sample], detections: Sequence[Detections], classes: int) -> dict[str, Any]:
    """On the images in which every object has a mask. Nothing if there is no such object, or no detected mask."""
    truth, found, images = [], [], 0
    for sample, each in zip(samples, detections, strict=True):
        if each.masks is None or not all(label.mask for label in sample.objects):
            continue
        size = sample.height, sample.width
        for label in sample.annotations:
            mask = label.mask or Polygons.of([np.take(label.box, [0, 1, 2, 1, 2, 3, 0, 3]).tolist()])  # a crowd's box
            code = mask.encoded(*size) if mask else None
            truth.append(_record(images, label.box, label.category, segmentation=code, iscrowd=int(label.crowd)))
        for box, score, category, grid in zip(
            each.boxes, each.scores.tolist(), each.classes.tolist(), each.masks, strict=True
        ):
            code = encode(grid, box, *size).as_coco()
            found.append(_record(images, box.tolist(), category, score=score, segmentation=code))
        images += 1
    if not truth:
        return {}
    precision = _precision(classes, truth, found, "segm")[..., 0]
    return {"mask_AP": _percent(precision), "mask_AP50": _percent(precision[0]), "mask_AP75": _percent(precision[5])}
