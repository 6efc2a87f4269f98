"""Files of scored boxes: COCO results, the egg challenge's submissions, and COCO labels with scores."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.data.listing import Id, Listing
from cst_d2.data.readers.labels import class_name, id_text, parsing, read_json, stated_size
from cst_d2.structures.coco import MODEL_LABELLED, detection_entries, result_entries, writing_coco
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import write_json
from cst_d2.utils.hardware import collector_paused

_TRUE_IDS = "category_ids_are_those_of_the_data"


@dataclass
class ImagePredictions:
    name: str | None  # a file gives this, or the id, or both
    id: Id | None
    size: tuple[float, float] = (0, 0)  # width and height, if they are given
    found: Detections = field(default_factory=Detections.empty)


@dataclass
class Predictions:
    """The content of one prediction file. The classes of the detections are positions in `category_ids`."""

    source: Path
    format: str  # coco, challenge or labels
    images: list[ImagePredictions]
    category_ids: list[str]
    class_names: list[str] | None = None
    true_category_ids: bool = False  # `predict` numbers classes and images itself


@collector_paused()
def read_predictions(path: Path) -> Predictions:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UserError(f'{path} holds no predictions: it is neither a list of boxes nor has "annotations".')
    tables = content if isinstance(content, dict) else {}
    with parsing(path, "in its images or categories"):
        names = {id_text(each["id"]): class_name(each["name"]) for each in tables.get("categories") or ()}
        images = {id_text(each["id"]): _listed(each) for each in tables.get("images") or ()}
    listed, categories = bool(images), {key: at for at, key in enumerate(names)}
    by_name = not listed and all(isinstance(entry, dict) and "file_name" in entry for entry in entries)

    rows = defaultdict(list)
    for number, entry in enumerate(entries, start=1):
        with parsing(path, f"box {number}"):
            image, category = id_text(entry["file_name" if by_name else "image_id"]), id_text(entry["category_id"])
            if (listed and image not in images) or (names and category not in names):
                raise ValueError(f"its image_id {image} or its category_id {category} is not listed in the file")
            if image not in images:
                images[image] = ImagePredictions(image if by_name else None, entry.get("image_id"))
            rows[image].append((*_scored_box(entry), categories.setdefault(category, len(categories))))
    for image, own in rows.items():
        table = np.array(own)
        images[image].found = Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))
    numbered = not tables and all(image.id is not None for image in images.values())
    kind = "labels" if listed else "challenge" if by_name and not numbered else "coco"
    true_ids = not listed or (isinstance(info := tables.get("info"), dict) and _TRUE_IDS in info)
    return Predictions(path, kind, list(images.values()), list(categories), list(names.values()) or None, true_ids)


def _listed(image: dict[str, Any]) -> ImagePredictions:
    return ImagePredictions(str(image["file_name"]), image["id"], stated_size(image.get("width"), image.get("height")))


def _scored_box(entry: dict[str, Any]) -> tuple[float, ...]:
    if "score" not in entry:
        raise ValueError("it has no score, so it is a label and not a prediction")
    if not isinstance(box := entry["bbox"], list) or len(box) != 4:
        raise ValueError("bbox is not the four numbers x, y, width, height")
    x, y, width, height, score = map(float, (*box, entry["score"]))
    if not (math.isfinite(x + y + width + height) and width >= 0 and height >= 0):
        raise ValueError("bbox has a negative side, or a value that is not a number")
    if not 0 <= score <= 1.001:
        raise ValueError(f"the score {score:g} is not between 0 and 1")
    return x, y, x + width, y + height, score


def write_predictions(path: Path, kind: str, listing: Listing, detections: Sequence[Detections]) -> None:
    """`detections` has an entry for each image of `listing`, and its classes."""
    categories, samples = listing.category_ids(), listing.dataset.samples
    if kind == "labels":
        info = MODEL_LABELLED | ({_TRUE_IDS: True} if listing.is_data and listing.dataset.class_ids else {})
        usable = len(set(listing.image_ids) - {None}) == len(samples)
        with writing_coco(path, listing.dataset.classes, info, categories) as add:
            for name, own_id, sample, found in zip(listing.names, listing.image_ids, samples, detections, strict=True):
                entries = detection_entries(replace(found, masks=None), categories, sample.width, sample.height)
                add(name, sample.width, sample.height, entries, own_id if usable else None)
        return
    # These formats state no image sizes, so their boxes are in the sizes that the label file states.
    key, values = ("image_id", listing.image_ids) if kind == "coco" else ("file_name", listing.names)
    boxes = [
        {key: value, **entry}
        for value, sample, found in zip(values, samples, detections, strict=True)
        for entry in result_entries(found.rescaled((sample.width, sample.height), sample.stated_size), categories)
    ]
    content = boxes if kind == "coco" else {"annotations": [{"id": at} | box for at, box in enumerate(boxes)]}
    write_json(path, content, indent=None)
