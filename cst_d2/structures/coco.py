"""The one writer of COCO JSON, for labels and for detections. Needs no PyTorch."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from cst_d2.structures.dataset import Annotation, Dataset
from cst_d2.structures.detections import Detections
from cst_d2.structures.mask_grids import encode
from cst_d2.utils.files import replacing

Entry = dict[str, Any]
MODEL_LABELLED = {"description": "Model-labelled by cst_d2"}


class CocoTables:
    """Numbers the categories, images and annotations of a data set from 1, unless their ids are given."""

    def __init__(self, classes: Sequence[str], category_ids: Sequence[int | str] | None = None) -> None:
        ids = category_ids or range(1, len(classes) + 1)
        self.categories = [{"id": number, "name": name} for number, name in zip(ids, classes, strict=True)]
        self.images: list[Entry] = []
        self._numbers = count(1)

    def add(
        self, name: str | None, width: int, height: int, entries: Iterable[Entry], image_id: int | str | None = None
    ) -> list[Entry]:
        """List an image, and return its `entries` as annotations."""
        image_id = len(self.images) + 1 if image_id is None else image_id
        self.images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        return [{"id": next(self._numbers), "image_id": image_id, **entry} for entry in entries]


@contextmanager
def writing_coco(
    path: Path, classes: Sequence[str], info: Entry, category_ids: Sequence[int | str] | None = None
) -> Iterator[Callable[..., None]]:
    """Yields a function with the arguments of `CocoTables.add`. Annotations go to the disk at once, to save memory."""
    tables = CocoTables(classes, category_ids)
    with replacing(path) as file:

        def add(*image: Any) -> None:
            for entry in tables.add(*image):
                file.write(f"{',' * (entry['id'] > 1)}\n{json.dumps(entry)}".encode())

        file.write(b'{"annotations": [')
        yield add
        categories = [category | {"supercategory": ""} for category in tables.categories]
        rest = {"images": tables.images, "categories": categories, "info": info, "licenses": []}
        file.write(f"\n],\n{json.dumps(rest)[1:]}\n".encode())


def as_coco(dataset: Dataset, *, masks: bool = True) -> Entry:
    """The data set with absolute file names, in a form that reads back exactly."""
    tables, annotations = CocoTables(dataset.classes), []
    for sample in dataset.samples:
        entries = (_label_entry(annotation, masks) for annotation in sample.annotations)
        annotations += tables.add(os.path.abspath(sample.file), sample.width, sample.height, entries)  # noqa: PTH100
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


def result_entries(found: Detections, category_ids: Sequence[int | str]) -> Iterator[Entry]:
    """The `category_id`, `bbox` and `score` of each detection, as in a file of COCO results."""
    sides = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]]).astype(float).round(4)
    for box, score, category in zip(sides.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True):
        yield {"category_id": category_ids[category], "bbox": box, "score": score}


def detection_entries(found: Detections, category_ids: Sequence[int | str], width: int, height: int) -> Iterator[Entry]:
    """`result_entries` with the other fields of an annotation, and with the masks if `found` has them."""
    for index, entry in enumerate(result_entries(found, category_ids)):
        entry |= {"area": round(entry["bbox"][2] * entry["bbox"][3], 2), "iscrowd": 0, "segmentation": []}
        if found.masks is not None:
            code = encode(found.masks[index], found.boxes[index], height, width).as_coco()
            entry |= {"segmentation": code, "area": int(rle.area(code))}
        yield entry
