"""Generated labels and predictions that are shaped like COCO's, for images that are links to a few files."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from PIL import Image

CLASSES = 80
_OUTLINE = np.stack([np.cos(angles := np.arange(24) * np.pi / 12), np.sin(angles)], axis=1) / 2 + 0.5


class Objects(NamedTuple):
    images: np.ndarray  # (N,) ids, from 0
    classes: np.ndarray  # (N,) ids
    boxes: np.ndarray  # (N, 4): x, y, width, height


def write_labels(
    path: Path,
    folder: Path,
    files: list[Path],
    count: int,
    boxes: int,
    usable: int,
    categories: list[dict] | None = None,
) -> Objects:
    """`count` images in the new `folder`, with `boxes` outlined objects in the first `usable` of them."""
    categories = categories or [{"id": number, "name": f"class {number}"} for number in range(1, CLASSES + 1)]
    rng, sizes, images = np.random.default_rng(0), [Image.open(file).size for file in files[:count]], []
    folder.mkdir(parents=True)
    for number in range(count):
        file, (width, height) = files[number % len(files)], sizes[number % len(files)]
        images.append({"id": number, "file_name": f"{number:012}{file.suffix}", "width": width, "height": height})
        (folder / f"{number:012}{file.suffix}").symlink_to(file)
    owners = np.concatenate([np.arange(usable), rng.integers(max(usable, 1), size=boxes - usable)])
    fractions = np.c_[rng.uniform(0, 0.6, (boxes, 2)), rng.uniform(0.03, 0.4, (boxes, 2))]
    sides = (fractions * np.tile(np.array(sizes)[owners % len(files)], 2)).round(2)
    classes = np.array([each["id"] for each in categories])[(owners + rng.integers(3, size=boxes)) % len(categories)]
    outlines = (sides[:, None, :2] + sides[:, None, 2:] * _OUTLINE).round(2).reshape(boxes, 1, _OUTLINE.size)
    rows = zip(owners.tolist(), classes.tolist(), sides.tolist(), outlines, strict=True)
    entries = [
        msgspec.Raw(
            msgspec.json.encode(
                {"id": number, "image_id": image, "category_id": category, "bbox": box, "iscrowd": 0}
                | {"area": round(box[2] * box[3], 2), "segmentation": outline.tolist()}
            )
        )
        for number, (image, category, box, outline) in enumerate(rows, start=1)
    ]
    content = {"info": {}, "categories": categories, "images": images, "annotations": entries}
    path.write_bytes(msgspec.json.encode(content))
    return Objects(owners, classes, sides)


def write_results(path: Path, objects: Objects, per_object: int, model: int) -> None:
    """COCO results: a close box for each object, and looser ones with lower scores, most of them of other classes.

    Every `model` sees the same things, each with noise of its own.
    """
    shared, own = np.random.default_rng(1), np.random.default_rng(2 + model)
    order = np.argsort(objects.images, kind="stable").repeat(per_object)
    images, classes, boxes = (column[order] for column in objects)
    loose = np.arange(len(order)) % per_object > 0
    known = np.unique(classes)
    others = known[(images + shared.integers(12, size=len(order))) % len(known)]
    classes = np.where(loose & (shared.random(len(order)) < 0.8), others, classes)
    noise = 0.25 * loose[:, None] * shared.normal(size=boxes.shape) + 0.05 * own.normal(size=boxes.shape)
    boxes = np.abs(boxes + noise * np.tile(boxes[:, 2:], 2)).clip(min=1).round(2)
    scores = (own.uniform(0.05, 0.6, len(order)) + 0.4 * ~loose).round(5)
    rows = zip(images.tolist(), classes.tolist(), boxes.tolist(), scores.tolist(), strict=True)
    path.write_bytes(
        msgspec.json.encode([{"image_id": i, "category_id": c, "bbox": b, "score": s} for i, c, b, s in rows])
    )
