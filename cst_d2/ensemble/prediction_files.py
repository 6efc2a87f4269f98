"""Reads and writes files of scored boxes.

There are three formats:

- `coco`: COCO's results, a list of boxes that name their image and class by id.
- `challenge`: the egg challenge's submissions, `{"annotations": [...]}` with a `file_name` on each box.
- `labels`: a whole COCO data set with a score on each box, as `cst-d2 predict` writes it.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import batched, chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cst_d2.datasets.formats.foreign import foreign_format
from cst_d2.datasets.listing import Id, Listing
from cst_d2.datasets.parsers import class_name, each_object, id_text, parsing, read_lazily, stated_size
from cst_d2.structures.coco import MODEL_LABELLED, detection_entries, result_entries, writing_coco
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import replacing
from cst_d2.utils.hardware import collector_paused

# Keys in the `info` of a file in the `labels` format.
THRESHOLD_KEY = "score_threshold"  # boxes with lower scores were left out
SPLIT_KEY = "split_of_images"  # the split whose folder held the images, which their names may no longer say
_TRUE_IDS_KEY = "category_ids_are_those_of_the_data"

_BOXES_AT_ONCE = 1024

type _Entry = dict[str, Any]


@dataclass
class ImagePredictions:
    """One image of a prediction file. The file gives its name, its id or both."""

    name: str | None
    id: Id | None
    size: tuple[float, float] = (0, 0)  # width and height; zeros if the file does not state them
    detections: Detections = field(default_factory=Detections.empty)


@dataclass
class Predictions:
    """The content of one prediction file.

    Attributes:
        source: The file, or the folder of the run that made the predictions.
        format: `coco`, `challenge` or `labels`.
        images: Each image with its detections, whose classes are positions in `category_ids`.
        category_ids: The file's id of each class.
        class_names: The name of each class, if the file has names.
        true_category_ids: Whether the ids are those of a data set. `predict` numbers the classes itself.
        threshold: The score under which boxes were left out, if the file says so. It is 0 if it says that none were.
        split: The split that the file says its images came from.
    """

    source: Path
    format: str
    images: list[ImagePredictions]
    category_ids: list[str]
    class_names: list[str] | None = None
    true_category_ids: bool = False
    threshold: float | None = None
    split: str | None = None


@collector_paused()
def read_predictions(path: Path) -> Predictions:
    """Reads a prediction file in any of the three formats.

    Raises:
        UserError: If the file holds no predictions, or a box in it is malformed. The message gives the box's number.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    content = read_lazily(path)
    sections = content if isinstance(content, dict) else {"annotations": content}
    entries = sections.get("annotations")
    if not isinstance(entries, list):
        format_name = foreign_format(path)
        if format_name:
            raise UserError(f"{path} is in a format that is not read ({format_name}). Convert it to COCO results.")
        raise UserError(f'{path} holds no predictions: it is neither a list of boxes nor has "annotations".')

    reader = _BoxReader(path, sections, entries)
    images = reader.read_images()
    if reader.lists_images:
        file_format = "labels"
    elif not reader.by_file_name or (isinstance(content, list) and all(image.id is not None for image in images)):
        file_format = "coco"
    else:
        file_format = "challenge"

    info = sections["info"] if isinstance(sections.get("info"), dict) else {}
    with parsing(path, "in its info"):
        threshold = None if info.get(THRESHOLD_KEY) is None else float(info[THRESHOLD_KEY])
    class_names = reader.class_names()
    has_own_numbering = reader.lists_images or (reader.boxes_name_classes and class_names is not None)
    return Predictions(
        path,
        file_format,
        images,
        list(reader.class_positions),
        class_names,
        true_category_ids=not has_own_numbering or _TRUE_IDS_KEY in info,
        threshold=threshold,
        split=info.get(SPLIT_KEY),
    )


class _BoxReader:
    """Turns a file's boxes into arrays, many at a time, and collects the images and classes that they refer to."""

    def __init__(self, path: Path, sections: dict[str, Any], entries: list[Any]) -> None:
        self._path = path
        self._entries = entries
        with parsing(path, "in its images or categories"):
            self._names = {id_text(row["id"]): class_name(row["name"]) for row in sections.get("categories") or ()}
            self._images = {id_text(row["id"]): _listed_image(row) for row in sections.get("images") or ()}
        self._image_positions = {key: position for position, key in enumerate(self._images)}
        self.class_positions = {key: position for position, key in enumerate(self._names)}

        self.lists_images = bool(self._images)
        self._lists_classes = bool(self._names)
        self.by_file_name = not self.lists_images and self._every_box_has("file_name")
        self.boxes_name_classes = not self._lists_classes and self._every_box_has("category_name")  # as SAHI's do

    def _every_box_has(self, key: str) -> bool:
        return all(key in entry for entry in each_object(self._path, self._entries))

    def class_names(self) -> list[str] | None:
        """Returns the name of each class that was read. Names that only repeat the ids are no names."""
        if self.boxes_name_classes and all(key == name for key, name in self._names.items()):
            return None
        return [self._names[key] for key in self.class_positions] if self._names else None

    def read_images(self) -> list[ImagePredictions]:
        """Reads all boxes, and returns each image with its own."""
        rows = np.empty((len(self._entries), 7))
        start = 0
        for entries in batched(each_object(self._path, self._entries), _BOXES_AT_ONCE, strict=False):
            rows[start : start + len(entries)] = self._rows_or_error(entries, start)
            start += len(entries)

        order = np.argsort(rows[:, 6], kind="stable")
        detections = Detections(rows[order, :4], rows[order, 4], rows[order, 5].astype(np.int64))
        starts = rows[order, 6].searchsorted(np.arange(len(self._images) + 1)).tolist()
        for position, image in enumerate(self._images.values()):
            image.detections = detections[starts[position] : starts[position + 1]]
        return list(self._images.values())

    def _rows_or_error(self, entries: tuple[_Entry, ...], start: int) -> np.ndarray:
        """Calls `_rows`. If that fails, reads the boxes one by one, so that the error names the faulty one."""
        try:
            with parsing(self._path):
                return self._rows(entries)
        except UserError:
            for number, entry in enumerate(entries, start + 1):
                with parsing(self._path, f"box {number}"):
                    self._rows((entry,))
            raise

    def _rows(self, entries: tuple[_Entry, ...]) -> np.ndarray:
        """Returns (N, 7): each box's corners and score, and the positions of its class and of its image."""
        image_keys = list(map(itemgetter("file_name" if self.by_file_name else "image_id"), entries))
        category_ids = list(map(itemgetter("category_id"), entries))
        images = _positions(image_keys, self._image_positions, "image_id", is_listed=self.lists_images)
        classes = _positions(category_ids, self.class_positions, "category_id", is_listed=self._lists_classes)

        _, first_boxes = np.unique(images, return_index=True)
        for index in first_boxes:
            key = id_text(image_keys[index])
            if key not in self._images:
                self._images[key] = ImagePredictions(key if self.by_file_name else None, entries[index].get("image_id"))
        if self.boxes_name_classes:
            self._collect_class_names(entries)
        return np.column_stack([_scored_boxes(entries), classes, images])

    def _collect_class_names(self, entries: tuple[_Entry, ...]) -> None:
        for category_id, stated_name in dict.fromkeys(map(itemgetter("category_id", "category_name"), entries)):
            name = class_name(stated_name)
            earlier_name = self._names.setdefault(id_text(category_id), name)
            if name != earlier_name:
                raise ValueError(f"its category_id {category_id} is called both {earlier_name} and {name}")


def _listed_image(row: _Entry) -> ImagePredictions:
    return ImagePredictions(str(row["file_name"]), row["id"], stated_size(row.get("width"), row.get("height")))


def _positions(ids: list[Any], known: dict[str, int], key: str, *, is_listed: bool) -> np.ndarray:
    """Looks each id up in `known`. A new id is added to it, unless the file has listed all ids of this `key`."""
    position_of = {}
    for value in dict.fromkeys(ids):
        if is_listed and id_text(value) not in known:
            raise ValueError(f"its {key} {id_text(value)} is not listed in the file")
        position_of[value] = known.setdefault(id_text(value), len(known))
    return np.fromiter(map(position_of.get, ids), np.int64, len(ids))


def _scored_boxes(entries: tuple[_Entry, ...]) -> np.ndarray:
    """Returns (N, 5): the corners and the score of each entry. An error's message speaks of the first entry."""
    if "score" not in entries[0]:
        raise ValueError("it has no score, so it is a label and not a prediction")
    bboxes = list(map(itemgetter("bbox"), entries))
    if set(map(type, bboxes)) != {list} or set(map(len, bboxes)) != {4}:
        raise ValueError("bbox is not the four numbers x, y, width, height")
    xywh = np.fromiter(chain.from_iterable(bboxes), float, 4 * len(bboxes)).reshape(-1, 4)
    scores = np.fromiter(map(itemgetter("score"), entries), float, len(entries))
    if not ((np.abs(xywh) < 1e300).all() and (xywh[:, 2:] >= 0).all()):
        raise ValueError("bbox has a negative side, or a value that is not a number")
    if not ((scores >= 0) & (scores <= 1.001)).all():
        raise ValueError(f"the score {scores[0]:g} is not between 0 and 1")
    return np.column_stack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:], scores])


def write_predictions(
    path: Path,
    file_format: str,
    listing: Listing,
    detections: Iterable[Detections],
    *,
    threshold: float = 0.0,
    split: str | None = None,
    name_classes: bool = False,
) -> None:
    """Writes a prediction file, without masks.

    Args:
        path: The JSON file to write.
        file_format: `coco`, `challenge` or `labels`.
        listing: The images and classes, with the names and ids that the file is to use.
        detections: Those of each image of `listing`, in its pixels and with its classes.
        threshold: The score under which boxes were left out. Only the `labels` format can state it.
        split: The split that the images are from, which likewise only that format can state.
        name_classes: Whether each box of the other two formats also gets a `category_name`.
    """
    if file_format == "labels":
        _write_data_set(path, listing, detections, threshold, split)
    else:
        _write_box_list(path, file_format, listing, detections, name_classes)


def _write_data_set(
    path: Path, listing: Listing, detections: Iterable[Detections], threshold: float, split: str | None
) -> None:
    dataset = listing.dataset
    info: _Entry = dict(MODEL_LABELLED)
    if listing.is_data and dataset.class_ids:
        info[_TRUE_IDS_KEY] = True
    if threshold:
        info[THRESHOLD_KEY] = threshold
    if split:
        info[SPLIT_KEY] = split
    category_ids = listing.category_ids()
    ids_are_distinct = len(set(listing.image_ids) - {None}) == len(dataset.samples)

    images = zip(listing.names, listing.image_ids, dataset.samples, detections, strict=True)
    with writing_coco(path, dataset.classes, info, category_ids) as add_image:
        for name, image_id, sample, image_detections in images:
            boxes_only = replace(image_detections, masks=None)
            entries = detection_entries(boxes_only, category_ids, sample.width, sample.height)
            add_image(name, sample.width, sample.height, entries, image_id if ids_are_distinct else None)


def _write_box_list(
    path: Path, file_format: str, listing: Listing, detections: Iterable[Detections], name_classes: bool
) -> None:
    """Writes `coco` or `challenge`. They state no image sizes, so the boxes are for those in the label file."""
    is_coco = file_format == "coco"
    image_key, image_values = ("image_id", listing.image_ids) if is_coco else ("file_name", listing.names)
    category_ids = listing.category_ids()
    box_count = 0
    with replacing(path) as file:
        file.write(b"[" if is_coco else b'{"annotations": [')
        for image_value, sample, on_disk in zip(image_values, listing.dataset.samples, detections, strict=True):
            if not len(on_disk):
                continue
            as_labelled = on_disk.rescaled((sample.width, sample.height), sample.stated_size)
            image_json = msgspec.Raw(json.dumps(image_value))  # msgspec refuses a file name that is not valid Unicode
            entries = [{image_key: image_json, **entry} for entry in result_entries(as_labelled, category_ids)]
            if name_classes:
                for entry, category in zip(entries, as_labelled.classes, strict=True):
                    entry["category_name"] = listing.dataset.classes[category]
            if not is_coco:
                entries = [{"id": number, **entry} for number, entry in enumerate(entries, box_count)]
            separator = b",\n" if box_count else b""
            file.write(separator + msgspec.json.encode(entries)[1:-1])
            box_count += len(entries)
        file.write(b"]\n" if is_coco else b"]}\n")
