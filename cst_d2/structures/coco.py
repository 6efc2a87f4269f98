"""The one writer of COCO JSON, for labels and for detections. Needs no PyTorch."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from cst_d2.structures.dataset import Annotation, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import encode
from cst_d2.utils.files import replacing

Entry = dict[str, Any]
"""A JSON object of a COCO file, such as an image or an annotation."""

MODEL_LABELLED = {"description": "Model-labelled by cst_d2"}
"""The `info` of a file whose boxes a detector made."""


class _Tables:
    """Numbers the categories, images and annotations of a data set from 1, unless their ids are given."""

    def __init__(self, classes: Sequence[str], category_ids: Sequence[int | str] | None = None) -> None:
        ids = category_ids or range(1, len(classes) + 1)
        self.categories = [{"id": number, "name": name} for number, name in zip(ids, classes, strict=True)]
        self.images: list[Entry] = []
        self._annotation_ids = count(1)

    def add_image(
        self, name: str | None, width: int, height: int, entries: Iterable[Entry], image_id: int | str | None = None
    ) -> list[Entry]:
        """Lists an image, and returns its `entries` with their ids."""
        if image_id is None:
            image_id = len(self.images) + 1
        self.images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        return [{"id": next(self._annotation_ids), "image_id": image_id, **entry} for entry in entries]


@contextmanager
def writing_coco(
    path: Path, classes: Sequence[str], info: Entry, category_ids: Sequence[int | str] | None = None
) -> Iterator[Callable[..., None]]:
    """Writes a COCO data set one image at a time, without holding its annotations in memory.

    Args:
        path: The JSON file, which appears only once it is complete.
        classes: The class names.
        info: The file's `info` section.
        category_ids: The id of each class. By default they count from 1.

    Yields:
        A function `add(name, width, height, entries, image_id=None)`, where `entries` are annotations without ids.
    """
    tables = _Tables(classes, category_ids)
    with replacing(path) as file:

        def add(*image: Any) -> None:
            for annotation in tables.add_image(*image):
                separator = "," if annotation["id"] > 1 else ""
                file.write(f"{separator}\n{json.dumps(annotation)}".encode())

        file.write(b'{"annotations": [')
        yield add
        categories = [category | {"supercategory": ""} for category in tables.categories]
        other_sections = json.dumps({"images": tables.images, "categories": categories, "info": info, "licenses": []})
        file.write(f"\n],\n{other_sections.removeprefix('{')}\n".encode())


def as_coco(dataset: Dataset, *, masks: bool = True) -> Entry:
    """Returns the content of a COCO file that reads back as exactly `dataset`. Its file names are absolute."""
    tables = _Tables(dataset.classes)
    annotations = []
    for sample in dataset.samples:
        file = os.path.abspath(sample.file)  # noqa: PTH100  (Path.resolve would follow links)
        entries = (_label_entry(annotation, masks) for annotation in sample.annotations)
        annotations += tables.add_image(file, sample.width, sample.height, entries)
    return {"categories": tables.categories, "images": tables.images, "annotations": annotations}


def _label_entry(annotation: Annotation, masks: bool) -> Entry:
    x1, y1, x2, y2 = map(float, annotation.box)
    entry: Entry = {
        "category_id": int(annotation.category) + 1,
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "corners": [x1, y1, x2, y2],  # in floating point, x1 + (x2 - x1) is not always x2
        "iscrowd": int(annotation.crowd),
    }
    if annotation.area is not None:
        entry["area"] = float(annotation.area)
    if masks and annotation.mask:
        entry["segmentation"] = annotation.mask.as_coco()
    if annotation.difficult:
        entry["difficult"] = 1
    return entry


def result_entries(detections: Detections, category_ids: Sequence[int | str]) -> Iterator[Entry]:
    """Yields the `category_id`, `bbox` and `score` of each detection, as in a file of COCO results."""
    top_left, bottom_right = detections.boxes[:, :2], detections.boxes[:, 2:]
    bboxes = np.hstack([top_left, bottom_right - top_left]).astype(float).round(4)  # a model's seal needs 4 decimals
    rows = zip(bboxes.tolist(), detections.scores.tolist(), detections.classes.tolist(), strict=True)
    for bbox, score, category in rows:
        yield {"category_id": category_ids[category], "bbox": bbox, "score": score}


def detection_entries(
    detections: Detections, category_ids: Sequence[int | str], width: int, height: int
) -> Iterator[Entry]:
    """Yields each detection as an annotation without ids, for an image of this size, with its mask if it has one."""
    for index, entry in enumerate(result_entries(detections, category_ids)):
        _, _, box_width, box_height = entry["bbox"]
        entry |= {"area": round(box_width * box_height, 2), "iscrowd": 0, "segmentation": []}
        if detections.masks is not None:
            code = encode(detections.masks[index], detections.boxes[index], height, width).as_coco()
            entry |= {"segmentation": code, "area": int(coco_mask.area(code))}
        yield entry
