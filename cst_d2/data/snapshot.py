"""A data set as it was read and checked, in one file that reads back exactly."""

import os
from pathlib import Path
from typing import Any

from cst_d2.structures.dataset import Annotation, Dataset
from cst_d2.utils.digests import file_digest
from cst_d2.utils.files import write_json


def write_coco(
    dataset: Dataset, path: Path, *, masks: bool = True, description: str | None = None, checksums: bool = False
) -> None:
    """By the images' `checksums`, `relocated` knows them again."""
    content: dict[str, Any] = {
        "info": {"description": description} if description else {},
        **as_coco(dataset, masks=masks),
    }
    for image in content["images"] if checksums else ():
        image["sha256"] = file_digest(image["file_name"])
    write_json(path, content, indent=None)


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
    moved = [old | {"file_name": new["file_name"]} for old, new in zip(images, now["images"], strict=True)]
    for old, image, new in zip(images, moved, now["images"], strict=True):
        was, file = Path(old["file_name"]), Path(new["file_name"])
        if was.name != file.name or image != new | ({"sha256": file_digest(file)} if "sha256" in old else {}):
            raise ValueError(f"{file} in place of {was}")
    if images and (now["categories"], now["annotations"]) != (snapshot["categories"], entries):
        raise ValueError("other classes or labels")
    return snapshot | {"images": moved}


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
