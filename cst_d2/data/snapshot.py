"""A data set as it was read and checked, in one file that reads back exactly."""

import filecmp
import os
from pathlib import Path
from typing import Any

from cst_d2.data.dataset import Annotation, Dataset
from cst_d2.files import write_json


def write_coco(dataset: Dataset, path: Path, *, masks: bool = True, description: str | None = None) -> None:
    info = {"description": description} if description else {}
    write_json(path, {"info": info, **as_coco(dataset, masks=masks)}, indent=None)


def as_coco(dataset: Dataset, *, masks: bool = True) -> dict[str, Any]:
    """With absolute file names."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, sample in enumerate(dataset.samples, start=1):
        file = os.path.abspath(sample.file)  # noqa: PTH100
        images.append({"id": number, "file_name": file, "width": sample.width, "height": sample.height})
        for annotation in sample.annotations:
            annotations.append({"id": len(annotations) + 1, "image_id": number, **_entry(annotation, masks)})
    categories = [{"id": number, "name": name} for number, name in enumerate(dataset.classes, start=1)]
    return {"categories": categories, "images": images, "annotations": annotations}


def relocated(snapshot: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """`snapshot` with the paths of `dataset`. A ValueError says how else they differ."""
    images, entries = snapshot.get("images", []), snapshot.get("annotations", [])
    now = as_coco(dataset, masks=any("segmentation" in entry for entry in entries))
    if len(now["images"]) != len(images):
        raise ValueError(f"{len(now['images']):,} images, not {len(images):,}")
    for old, new in zip(images, now["images"], strict=True):
        was, file = Path(old["file_name"]), Path(new["file_name"])
        alike = was.name == file.name and old == new | {"file_name": old["file_name"]}
        if not alike or (was != file and was.is_file() and not filecmp.cmp(was, file, shallow=False)):
            raise ValueError(f"{file} in place of {was}")
    if images and (now["categories"], now["annotations"]) != (snapshot["categories"], entries):
        raise ValueError("other classes or labels")
    return snapshot | {"images": now["images"]}


def _entry(annotation: Annotation, masks: bool) -> dict[str, Any]:
    x1, y1, x2, y2 = map(float, annotation.box)
    entry: dict[str, Any] = {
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
