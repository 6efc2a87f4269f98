"""Files of scored boxes: COCO results, the egg challenge's submissions, and COCO labels with scores."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cst_d2.datasets.labels import class_name, each_object, id_text, parsing, read_lazily, stated_size
from cst_d2.datasets.listing import Id, Listing
from cst_d2.structures.coco import MODEL_LABELLED, detection_entries, result_entries, writing_coco
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing
from cst_d2.utils.hardware import collector_paused

_TRUE_IDS = "category_ids_are_those_of_the_data"
_AT_ONCE = 1024  # boxes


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
    content = read_lazily(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise UserError(f'{path} holds no predictions: it is neither a list of boxes nor has "annotations".')
    tables = content if isinstance(content, dict) else {}
    with parsing(path, "in its images or categories"):
        names = {id_text(each["id"]): class_name(each["name"]) for each in tables.get("categories") or ()}
        images = {id_text(each["id"]): _listed(each) for each in tables.get("images") or ()}
    listed, categories = bool(images), {key: at for at, key in enumerate(names)}
    by_name = not listed and all("file_name" in entry for entry in each_object(path, entries))
    positions = {key: at for at, key in enumerate(images)}

    def table(part: list[dict[str, Any]]) -> np.ndarray:
        """(N, 7): corners, score, and the positions of the class and of the image."""
        keys = [*map(itemgetter("file_name" if by_name else "image_id"), part)]
        owners = _positions(keys, positions, "image_id" * listed)
        classes = _positions([*map(itemgetter("category_id"), part)], categories, "category_id" * bool(names))
        for at in np.unique(owners, return_index=True)[1]:
            if (key := id_text(keys[at])) not in images:
                images[key] = ImagePredictions(key if by_name else None, part[at].get("image_id"))
        return np.column_stack([_scored_boxes(part), classes, owners])

    rows, parsed = np.empty((len(entries), 7)), each_object(path, entries)
    for start in range(0, len(entries), _AT_ONCE):
        part = list(islice(parsed, _AT_ONCE))
        try:
            with parsing(path):
                rows[start : start + _AT_ONCE] = table(part)
        except UserError:
            for number, entry in enumerate(part, start + 1):  # to name the faulty one
                with parsing(path, f"box {number}"):
                    table([entry])
            raise
    order = np.argsort(rows[:, 6], kind="stable")
    found = Detections(rows[order, :4], rows[order, 4], rows[order, 5].astype(np.int64))
    starts = rows[order, 6].searchsorted(np.arange(len(images) + 1)).tolist()
    for at, image in enumerate(images.values()):
        image.found = found[starts[at] : starts[at + 1]]
    numbered = not tables and all(image.id is not None for image in images.values())
    kind = "labels" if listed else "challenge" if by_name and not numbered else "coco"
    true_ids = not listed or (isinstance(info := tables.get("info"), dict) and _TRUE_IDS in info)
    return Predictions(path, kind, list(images.values()), list(categories), list(names.values()) or None, true_ids)


def _listed(image: dict[str, Any]) -> ImagePredictions:
    return ImagePredictions(str(image["file_name"]), image["id"], stated_size(image.get("width"), image.get("height")))


def _positions(ids: list[Any], known: dict[str, int], listed_as: str) -> np.ndarray:
    """Where each id is in `known`. A new one is added, unless the file lists the ids of this key."""
    found = {}
    for value in dict.fromkeys(ids):
        if listed_as and id_text(value) not in known:
            raise ValueError(f"its {listed_as} {id_text(value)} is not listed in the file")
        found[value] = known.setdefault(id_text(value), len(known))
    return np.fromiter(map(found.get, ids), np.int64, len(ids))


def _scored_boxes(entries: list[dict[str, Any]]) -> np.ndarray:
    """(N, 5): corners and score. A message is about the first entry."""
    if "score" not in entries[0]:
        raise ValueError("it has no score, so it is a label and not a prediction")
    boxes = [*map(itemgetter("bbox"), entries)]
    if {*map(type, boxes)} != {list} or {*map(len, boxes)} != {4}:
        raise ValueError("bbox is not the four numbers x, y, width, height")
    sides = np.fromiter(chain.from_iterable(boxes), float, 4 * len(boxes)).reshape(-1, 4)
    scores = np.fromiter(map(itemgetter("score"), entries), float, len(entries))
    if not ((np.abs(sides) < 1e300).all() and (sides[:, 2:] >= 0).all()):
        raise ValueError("bbox has a negative side, or a value that is not a number")
    if not ((scores >= 0) & (scores <= 1.001)).all():
        raise ValueError(f"the score {scores[0]:g} is not between 0 and 1")
    return np.column_stack([sides[:, :2], sides[:, :2] + sides[:, 2:], scores])


def write_predictions(path: Path, kind: str, listing: Listing, detections: Iterable[Detections]) -> None:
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
    numbers, comma = count(), b""
    with replacing(path) as file:
        file.write(b"[" if kind == "coco" else b'{"annotations": [')
        for value, sample, found in zip(values, samples, detections, strict=True):
            own = result_entries(found.rescaled((sample.width, sample.height), sample.stated_size), categories)
            text = msgspec.Raw(json.dumps(value))  # msgspec refuses a file name that is not valid Unicode
            boxes = [{key: text, **entry} for entry in own]
            if boxes := boxes if kind == "coco" else [{"id": next(numbers)} | box for box in boxes]:
                file.write(comma + msgspec.json.encode(boxes)[1:-1])
                comma = b",\n"
        file.write(b"]\n" if kind == "coco" else b"]}\n")
