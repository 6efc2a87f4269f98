"""COCO JSON."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from cst_d2.datasets.finder import Finder
from cst_d2.datasets.labels import (
    Files,
    Labels,
    Record,
    class_name,
    each_object,
    flag,
    id_text,
    looks_like,
    parsing,
    read_lazily,
    stated_size,
)
from cst_d2.datasets.paths import absolute, descend
from cst_d2.datasets.shapes import Box, enclosing, rotated_box, stated_rotation
from cst_d2.datasets.split_names import mentioned_split, split_name
from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Runs, read_mask
from cst_d2.utils.errors import UserError

IMAGE_FOLDERS = "cst_d2_image_folders"
SIGN = rb'"(images|annotations|file_name|category_id)"\s*:'


def find(path: Path, files: Files) -> list[Path]:
    """Of COCO's own downloads, the instances and not the captions. A file that the user names is always tried."""
    if path.is_file():
        return files[".json"]
    found = [file for file in files[".json"] if looks_like(file, SIGN) and not looks_like(file, rb"\A\s*\[")]
    other_tasks = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
    return [file for file in found if not file.name.startswith(other_tasks)] or found


def read(path: Path, images: Path | None) -> Labels:
    return parse(path, read_lazily(path), images)


def parse(path: Path, content: Any, images: Path | None) -> Labels:
    if not isinstance(content, dict) or "images" not in content:
        hint = " For LabelMe, give the folder." if isinstance(content, dict) and "shapes" in content else ""
        raise UserError(f'{path} is not a COCO label file: it has no "images".{hint}')
    labels = Labels(path)
    if "segments_info" in next(_section(path, content, "annotations"), {}):
        _from_panoptic(labels, content)
    categories = list(_section(path, content, "categories"))
    positions = _declare_classes(labels, categories, _section(path, content, "annotations"))
    records = _records(labels, list(_section(path, content, "images")))
    labels.records = list(records.values())
    places = _stated_places(path, content.get("info")) + _usual_places(path, images)
    files = Finder().locate([record.name for record in labels.records], places, images)
    for record, file in zip(labels.records, files, strict=True):
        record.file = file

    only_crowds = all(flag(entry.get("iscrowd")) for entry in _section(path, content, "annotations"))
    single = 0
    for number, entry in enumerate(_section(path, content, "annotations"), start=1):
        place = f"annotation {entry['id']}" if "id" in entry else f"entry {number} of the annotations"
        with labels.skipping(path, place):
            image, category = id_text(entry["image_id"]), id_text(entry["category_id"])
            if image not in records or category not in positions:
                unknown = f"image_id {image}" if image not in records else f"category_id {category}"
                labels.note(path, f"{place} has the unknown {unknown}; left out")
                continue
            crowd = flag(entry.get("iscrowd"))
            # CVAT, known by its "attributes", uses the flag to say that a mask is run-length encoded.
            if crowd and isinstance(entry.get("segmentation"), dict) and (only_crowds or "attributes" in entry):
                crowd, single = False, single + 1
            crowd, difficult = crowd or flag(entry.get("ignore")), flag(entry.get("difficult"))
            area, box, mask = float(entry.get("area") or 0), _box(entry), None
            if box[2] < box[0] or box[3] < box[1]:
                box = enclosing(box)
                labels.note(path, f"{place} has a negative width or height; read as drawn from its far corner")
            try:
                mask = read_mask(entry["segmentation"]) if entry.get("segmentation") else None
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                labels.note(path, f"{place} has a mask that cannot be read ({error}); its box is kept")
            known_area = area if 0 < area < math.inf else None
            label = Annotation(box, positions[category], crowd, difficult, known_area, mask, number - 1)
            records[image].annotations.append((place, label))
    if single:
        labels.note(path, f"{single:,} masks are marked iscrowd, as CVAT marks every mask; read as single objects")
    _mark_fractions(labels)
    return labels


def _from_panoptic(labels: Labels, content: dict[str, Any]) -> None:
    """Turns `content` into a file of instances: the boxes of its things, without the stuff and the PNG masks."""
    with parsing(labels.path, "the panoptic segments"):
        stuff = {id_text(each["id"]) for each in content["categories"] if not flag(each.get("isthing", 1))}
        content["categories"] = [each for each in content["categories"] if id_text(each["id"]) not in stuff]
        entries = _section(labels.path, content, "annotations")
        segments = [s | {"image_id": each["image_id"]} for each in entries for s in each["segments_info"]]
        things = [segment for segment in segments if id_text(segment["category_id"]) not in stuff]
    content["annotations"] = [segment | {"id": number} for number, segment in enumerate(things, start=1)]
    if left := len(segments) - len(things):
        labels.note(labels.path, f"panoptic segments of stuff, such as sky or road, are left out: {left:,}")


def _mark_fractions(labels: Labels) -> None:
    """A file in which every box lies within the first pixel was normalised."""
    labeled = [record for record in labels.records if record.annotations]
    if labeled and all(max(label.box) <= 1.01 for record in labeled for _, label in record.annotations):
        labels.note(labels.path, "every box is under a pixel and looks normalised; read as fractions of the image")
        for record in labeled:
            record.relative = True
            record.annotations = [(place, replace(label, area=None)) for place, label in record.annotations]


def _section(path: Path, content: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
    entries = content.get(key) or []
    if not isinstance(entries, list):
        raise UserError(f'{path} cannot be read: "{key}" is not a list.')
    return each_object(path, entries)


def _declare_classes(
    labels: Labels, categories: list[dict[str, Any]], entries: Iterable[dict[str, Any]]
) -> dict[str, int]:
    """Classes go in the order of their ids, as in Detectron2. Returns the position of each id."""
    names: dict[str, str] = {}
    for number, category in enumerate(categories, start=1):
        with parsing(labels.path, f"entry {number} of the categories"):
            key, name = id_text(category["id"]), class_name(category["name"])
            if names.setdefault(key, name) != name:
                raise ValueError(f"{names[key]} and {name} both have the id {key}")
    # Roboflow lists the project itself as class 0, the parent of the real ones.
    has_parent = any(
        id_text(c["id"]) != "0" and str(c.get("supercategory")).strip() == names.get("0") for c in categories
    )
    is_root = any(id_text(c["id"]) == "0" and c.get("supercategory") == "none" for c in categories)
    if has_parent and is_root and not any(id_text(entry.get("category_id")) == "0" for entry in entries):
        del names["0"]
    keys = sorted(names, key=int) if all(re.fullmatch(r"-?\d{1,30}", key) for key in names) else list(names)
    return dict(zip(keys, labels.declare([names[key] for key in keys], labels.path, keys), strict=True))


def _records(labels: Labels, images: list[dict[str, Any]]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    stated = [split_name(str(image.get("split") or image.get("subset"))) for image in images]
    is_divided = len(set(stated)) > 1
    for number, (image, split) in enumerate(zip(images, stated, strict=True), start=1):
        with labels.skipping(labels.path, f"entry {number} of the images"):
            key, name = id_text(image["id"]), image["file_name"]
            if not isinstance(name, str):
                raise ValueError("file_name is not text")
            if key in records:
                raise UserError(f"{labels.path} cannot be read: {records[key].name} and {name} both have the id {key}.")
            size = stated_size(image.get("width"), image.get("height"))
            splits = (split,) if split and is_divided else ()
            records[key] = Record(labels.path, name, size=size, id=image["id"], splits=splits)
    return records


def _stated_places(path: Path, info: Any) -> list[Path]:
    """`cst-d2 masks` keeps the file names of its input, and says here where they lead."""
    with parsing(path, IMAGE_FOLDERS):
        folders = info.get(IMAGE_FOLDERS, []) if isinstance(info, dict) else []
        return [absolute(path.parent / folder) for folder in folders]


def _usual_places(path: Path, images: Path | None) -> list[Path]:
    """A folder named after the file comes first: instances_val2017.json goes with val2017/."""
    roots = [path.parent]
    if path.parent.name.lower() in ("annotations", "annotation", "labels"):
        roots.append(path.parent.parent)
    roots += [images] if images else []
    names = [path.stem, re.sub(r"(?i)^(instances|image_info|annotations|labels|panoptic)_", "", path.stem)]
    if split := mentioned_split(path.stem):  # valid.json goes with Val/
        folders = (each for root in roots for above in (root, descend(root, "images")) for each in above.glob("*/"))
        names += sorted(folder.name for folder in folders if split_name(folder.name, plain=True) == split)
    names = list(dict.fromkeys(names))
    steps: list[tuple[str, ...]] = [(*above, name) for name in names for above in ((), ("images",))]
    steps += [(name, "images") for name in names]
    steps += [(), ("images",), ("data",), ("JPEGImages",)]
    return [place for step in steps for root in roots if (place := descend(root, *step)).is_dir()]


def _box(entry: dict[str, Any]) -> Box:
    bbox, mask = entry.get("bbox"), entry.get("segmentation")
    if not bbox:
        return _mask_box(mask or [])
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError("bbox is not the four numbers x, y, width, height")
    x, y, width, height = [math.nan if value is None else float(value) for value in bbox]
    mode = id_text(entry["bbox_mode"]).rpartition(".")[2] if "bbox_mode" in entry else "1"  # Detectron2's
    if mode in ("0", "XYXY_ABS"):
        width, height = width - x, height - y
    elif mode not in ("1", "XYWH_ABS", "None"):
        raise ValueError(f"its bbox_mode is {mode}, and only 0 and 1 are read")
    if mask and not (width or height):
        return _mask_box(mask)
    box = (x, y, round(x + width, 6), round(y + height, 6))
    if not mask and "attributes" in entry:
        box = rotated_box(box, stated_rotation(entry["attributes"]))
    if (corners := entry.get("corners")) and len(corners) == 4:  # a snapshot's, unless bbox was edited since
        exact = enclosing(corners)
        return exact if math.dist(exact, box) < 1e-5 else box
    return box


def _mask_box(mask: Any) -> Box:
    if not isinstance(mask, dict):
        return enclosing(value for part in mask for value in (part if isinstance(part, list) else [part]))
    runs = Runs.of(mask)
    return enclosing(runs.bounds(runs.height, runs.width))
