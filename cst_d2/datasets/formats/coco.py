"""Reads COCO JSON, as the data set has it and as labelling tools and scripts write it.

`ignore` counts as `iscrowd`. Run-length masks that CVAT marks as crowds, or that are all that a file has, are single
objects. Boxes with negative sides, and boxes that are all fractions, are read as such and reported.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cst_d2.datasets.formats.finder import Finder, usual_places
from cst_d2.datasets.formats.foreign import foreign_format, refusal
from cst_d2.datasets.formats.shared_rules import are_fractions, leave_out_unboxed, means_nothing
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import (
    class_name,
    each_object,
    flag,
    id_text,
    looks_like,
    parsing,
    read_lazily,
    stated_size,
)
from cst_d2.datasets.paths import absolute
from cst_d2.datasets.shapes import Box, enclosing, rotated_box, stated_rotation
from cst_d2.datasets.split_names import split_name
from cst_d2.media.images import UnreadableImage, read_header
from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Mask, Runs, read_mask
from cst_d2.utils.errors import UserError

IMAGE_FOLDERS = "cst_d2_image_folders"  # in "info": the folders from which the file names start

_SIGN = rb'"(images|annotations|file_name|category_id)"\s*:'
_OWN_KEYS = rb'"(file_name|category_id)"\s*:'  # other formats have "images" or "annotations" too
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_NAME_KEYS = ("file_name", "filename", "fileName", "file_path", "file", "path", "coco_url", "name")

type _Entry = dict[str, Any]


def find(path: Path, files: Files) -> list[Path]:
    """Returns the named JSON file, or a folder's COCO files. Of COCO's own downloads, those are the instances."""
    if path.is_file():
        return files[".json"]
    coco_files = [file for file in files[".json"] if _is_coco(file)]
    return [file for file in coco_files if not file.name.startswith(_OTHER_TASKS)] or coco_files


def _is_coco(file: Path) -> bool:
    return looks_like(file, _SIGN) and not looks_like(file, rb"\A\s*\[") and not _foreign_format(file)


def _foreign_format(file: Path) -> str | None:
    return None if looks_like(file, _OWN_KEYS) else foreign_format(file)


def read(path: Path, finder: Finder) -> Labels:
    """Reads a COCO file, and finds its images."""
    foreign = _foreign_format(path)
    if foreign:
        raise UserError(refusal(path, foreign))
    return _labels(path, read_lazily(path), finder)


def parse(path: Path, content: Any, images: Path | None) -> Labels:
    """Reads COCO labels that are parsed already.

    Args:
        path: The file that they came from, beside which the images are looked for.
        content: Its JSON. Annotations that are panoptic, or under another key, are put into the usual form in place.
        images: A folder that is searched for the images first.

    Returns:
        The labels. The `entry` of each annotation is its position in `content["annotations"]`.
    """
    return _labels(path, content, Finder(images))


def _labels(path: Path, content: Any, finder: Finder) -> Labels:
    if not isinstance(content, dict) or "images" not in content:
        hint = " For LabelMe, give the folder." if isinstance(content, dict) and "shapes" in content else ""
        raise UserError(f'{path} is not a COCO label file: it has no "images".{hint}')
    labels = Labels(path)
    _rename_annotations(content)
    if "segments_info" in next(_section(path, content, "annotations"), {}):
        _convert_panoptic(labels, content)
    info = content["info"] if isinstance(content.get("info"), dict) else {}

    positions = _declare_classes(labels, content)
    records = _read_images(labels, list(_section(path, content, "images")))
    labels.records = list(records.values())
    places = _stated_places(path, info) + usual_places(path, finder.images)
    files = finder.locate([record.name for record in labels.records], places)
    for record, file in zip(labels.records, files, strict=True):
        record.file = file

    unboxed = _read_annotations(labels, content, records, positions)
    if info.get("contributor") == "Label Studio":
        _keep_latest_labelling(labels)
        _state_upright_sizes(labels)
    leave_out_unboxed(labels, unboxed)
    _mark_fractions(labels)
    return labels


def _section(path: Path, content: _Entry, key: str) -> Iterator[_Entry]:
    entries = content.get(key) or []
    if not isinstance(entries, list):
        raise UserError(f'{path} cannot be read: "{key}" is not a list.')
    return each_object(path, entries)


def _rename_annotations(content: _Entry) -> None:
    """Gives a file that lacks "annotations" that key, for the list whose entries name an image and a category."""
    for key, section in list(content.items()):
        first = section[0] if isinstance(section, list) and section else None
        if "annotations" not in content and isinstance(first, dict) and first.keys() >= {"image_id", "category_id"}:
            content["annotations"] = content.pop(key)


def _convert_panoptic(labels: Labels, content: _Entry) -> None:
    """Turns `content` into a file of instances: the boxes of its things, without the stuff and the PNG masks."""
    with parsing(labels.path, "the panoptic segments"):
        categories = content["categories"]
        stuff_ids = {id_text(category["id"]) for category in categories if not flag(category.get("isthing", 1))}
        content["categories"] = [category for category in categories if id_text(category["id"]) not in stuff_ids]
        segments = [
            segment | {"image_id": entry["image_id"]}
            for entry in _section(labels.path, content, "annotations")
            for segment in entry["segments_info"]
        ]
        things = [segment for segment in segments if id_text(segment["category_id"]) not in stuff_ids]
    content["annotations"] = [segment | {"id": number} for number, segment in enumerate(things, start=1)]
    stuff_count = len(segments) - len(things)
    if stuff_count:
        labels.note(labels.path, f"panoptic segments of stuff, such as sky or road, are left out: {stuff_count:,}")


def _declare_classes(labels: Labels, content: _Entry) -> dict[str, int]:
    """Sets the classes in the order of their ids, as Detectron2 does, and returns the position of each id."""
    categories = list(_section(labels.path, content, "categories"))
    names: dict[str, str] = {}
    for number, category in enumerate(categories, start=1):
        with parsing(labels.path, f"entry {number} of the categories"):
            key, name = id_text(category["id"]), class_name(category["name"])
            if names.setdefault(key, name) != name:
                raise ValueError(f"{names[key]} and {name} both have the id {key}")

    if _has_roboflow_parent(categories, names.get("0")):
        entries = _section(labels.path, content, "annotations")
        if not any(id_text(entry.get("category_id")) == "0" for entry in entries):
            del names["0"]

    are_numbers = all(re.fullmatch(r"-?\d{1,30}", key) for key in names)
    keys = sorted(names, key=int) if are_numbers else list(names)
    positions = labels.declare([names[key] for key in keys], labels.path, keys)
    return dict(zip(keys, positions, strict=True))


def _has_roboflow_parent(categories: list[_Entry], first_name: str | None) -> bool:
    """Tests whether class 0 is Roboflow's project, which it lists as the supercategory of the real classes."""
    parents = {id_text(category["id"]): str(category.get("supercategory")).strip() for category in categories}
    return parents.pop("0", None) == "none" and first_name in parents.values()


def _read_images(labels: Labels, images: list[_Entry]) -> dict[str, Record]:
    """Returns a record without annotations for each image id."""
    splits = [split_name(str(image.get("split") or image.get("subset"))) for image in images]
    is_divided = len(set(splits)) > 1
    records: dict[str, Record] = {}
    for number, (image, split) in enumerate(zip(images, splits, strict=True), start=1):
        with labels.skipping(labels.path, f"entry {number} of the images"):
            key = id_text(image["id"])
            name_key = next((name_key for name_key in _NAME_KEYS if name_key in image), "file_name")
            name = image[name_key]
            if not isinstance(name, str):
                raise ValueError(f"{name_key} is not text")
            if key in records:
                raise UserError(f"{labels.path} cannot be read: {records[key].name} and {name} both have the id {key}.")
            size = stated_size(image.get("width"), image.get("height"))
            records[key] = Record(labels.path, name, size=size, id=image["id"])
            if split and is_divided:
                records[key].add_split(split)
    return records


def _stated_places(path: Path, info: _Entry) -> list[Path]:
    """Returns the folders of images that `cst-d2 masks` has noted in "info", as it keeps its input's file names."""
    with parsing(path, IMAGE_FOLDERS):
        return [absolute(path.parent / folder) for folder in info.get(IMAGE_FOLDERS, [])]


def _read_annotations(
    labels: Labels, content: _Entry, records: dict[str, Record], positions: dict[str, int]
) -> list[Record]:
    """Adds each annotation to the record of its image, and returns the records that had one without a usable box."""
    path = labels.path
    only_crowds = all(flag(entry.get("iscrowd")) for entry in _section(path, content, "annotations"))
    false_crowds = 0
    unboxed = []
    for index, entry in enumerate(_section(path, content, "annotations")):
        place = f"annotation {entry['id']}" if "id" in entry else f"entry {index + 1} of the annotations"
        record, is_settled = None, False
        with labels.skipping(path, place):
            image_id = id_text(entry["image_id"])
            record = records.get(image_id)
            category_id = id_text(entry["category_id"])
            category = positions.get(category_id)
            if record is None:
                labels.note(path, f"{place} has the unknown image_id {image_id}; left out")
            elif category is None:
                labels.note(path, f"{place} has the unknown category_id {category_id}; left out")
            elif entry.get("bbox") or entry.get("segmentation"):
                crowd = flag(entry.get("iscrowd"))
                # CVAT, known by its "attributes", uses the flag to say that a mask is run-length encoded.
                if crowd and isinstance(entry.get("segmentation"), dict) and (only_crowds or "attributes" in entry):
                    crowd = False
                    false_crowds += 1
                record.annotations.append((place, _annotation(labels, place, entry, index, category, crowd)))
                is_settled = True
            elif means_nothing(labels.classes[category]):
                is_settled = True
            else:  # COCO Camera Traps may give just the species
                labels.note(path, f"{place} of {record.name} has no box, only the class {labels.classes[category]}")
        if record and not is_settled:
            unboxed.append(record)
    if false_crowds:
        message = f"{false_crowds:,} masks are marked iscrowd, as CVAT marks every mask; read as single objects"
        labels.note(path, message)
    return unboxed


def _annotation(labels: Labels, place: str, entry: _Entry, index: int, category: int, crowd: bool) -> Annotation:
    area = float(entry.get("area") or 0)
    box = _box(entry)
    x1, y1, x2, y2 = box
    if x2 < x1 or y2 < y1:
        box = enclosing(box)
        labels.note(labels.path, f"{place} has a negative width or height; read as drawn from its far corner")
    mask: Mask | None = None
    try:
        if entry.get("segmentation"):
            mask = read_mask(entry["segmentation"])
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        labels.note(labels.path, f"{place} has a mask that cannot be read ({error}); its box is kept")
    return Annotation(
        box,
        category,
        crowd=crowd or flag(entry.get("ignore")),
        difficult=flag(entry.get("difficult")),
        area=area if 0 < area < math.inf else None,
        mask=mask,
        entry=index,
    )


def _box(entry: _Entry) -> Box:
    """Returns an annotation's corners, from its mask if it has no `bbox` or an empty one."""
    bbox, mask = entry.get("bbox"), entry.get("segmentation")
    is_rotated = isinstance(bbox, list) and len(bbox) == 5
    if not bbox or (is_rotated and mask):
        return _mask_box(mask)
    if is_rotated:  # whose angle may be in degrees or radians, and whose x and y may be a corner or the centre
        raise ValueError("bbox has five numbers, as rotated boxes do. Give upright boxes, or outlines as segmentation")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError("bbox is not the four numbers x, y, width, height")

    x, y, width, height = [math.nan if value is None else float(value) for value in bbox]
    if "bbox_mode" in entry and _has_corners(entry["bbox_mode"]):
        width, height = width - x, height - y
    if mask and not (width or height):
        return _mask_box(mask)
    box = x, y, round(x + width, 6), round(y + height, 6)
    if not mask and "attributes" in entry:
        box = rotated_box(box, stated_rotation(entry["attributes"]))

    corners = entry.get("corners")  # a run's own lists keep the exact numbers here
    if corners and len(corners) == 4:
        exact = enclosing(corners)
        if math.dist(exact, box) < 1e-5:  # or else bbox was edited since
            return exact
    return box


def _has_corners(bbox_mode: object) -> bool:
    """Tests whether Detectron2's `BoxMode`, as a number or by name, means two corners, and not a corner and a size."""
    mode = id_text(bbox_mode).rpartition(".")[2]
    if mode not in ("0", "XYXY_ABS", "1", "XYWH_ABS", "None"):
        raise ValueError(f"its bbox_mode is {mode}, and only 0 and 1 are read")
    return mode in ("0", "XYXY_ABS")


def _mask_box(mask: Any) -> Box:
    if isinstance(mask, dict):
        runs = Runs.of(mask)
        return enclosing(runs.bounds(runs.height, runs.width))
    outlines = (part if isinstance(part, list) else [part] for part in mask)  # a lone outline may lack its brackets
    return enclosing(value for outline in outlines for value in outline)


def _keep_latest_labelling(labels: Labels) -> None:
    """Keeps the first record of each image. Label Studio lists one for each labelling, the latest first."""
    latest: dict[str, Record] = {}
    for record in labels.records:
        latest.setdefault(record.name, record)
    repeats = [record for record in labels.records if latest[record.name] is not record]
    if repeats:
        message = f"labellings of images that have a later one are left out: {len(repeats):,}, such as of"
        labels.note(labels.path, f"{message} {repeats[0].name}")
    labels.records = list(latest.values())


def _state_upright_sizes(labels: Labels) -> None:
    """Swaps the sizes that Label Studio states before EXIF rotation, since its boxes are on the upright image."""
    for record in labels.records:
        try:
            header = read_header(record.file) if record.file else None
        except UnreadableImage:  # which is reported when the images are checked
            continue
        if header and header.orientation != 1 and record.size == (header.height, header.width):
            record.size = header.width, header.height


def _mark_fractions(labels: Labels) -> None:
    labeled = [record for record in labels.records if record.annotations]
    if labeled and are_fractions(annotation.box for record in labeled for _, annotation in record.annotations):
        labels.note(labels.path, "every box is under a pixel and looks normalised; read as fractions of the image")
        for record in labeled:
            record.relative = True
            record.annotations = [(place, replace(annotation, area=None)) for place, annotation in record.annotations]
