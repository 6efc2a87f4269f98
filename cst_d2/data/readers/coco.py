"""COCO JSON."""

import math
import re
from pathlib import Path
from typing import Any

from cst_d2.data.readers.labels import (
    Box,
    Labels,
    Record,
    class_name,
    enclosing,
    id_text,
    parsing,
    read_json,
    stated_size,
)
from cst_d2.data.readers.paths import Finder, absolute, descend
from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Runs, read_mask
from cst_d2.utils.errors import UserError

IMAGE_FOLDERS = "cst_d2_image_folders"


def read(path: Path, images: Path | None) -> Labels:
    return parse(path, read_json(path), images)


def parse(path: Path, content: Any, images: Path | None) -> Labels:
    if not isinstance(content, dict) or "images" not in content:
        hint = " For LabelMe, give the folder." if isinstance(content, dict) and "shapes" in content else ""
        raise UserError(f'{path} is not a COCO label file: it has no "images".{hint}')
    labels = Labels(path)
    entries = _section(path, content, "annotations")
    positions = _declare_classes(labels, _section(path, content, "categories"), entries)
    records = _records(path, _section(path, content, "images"))
    labels.records = list(records.values())
    places = _stated_places(path, content.get("info")) + _usual_places(path)
    files = Finder().locate([record.name for record in labels.records], places, images)
    for record, file in zip(labels.records, files, strict=True):
        record.file = file

    only_crowds = all(_flag(entry.get("iscrowd")) for entry in entries)
    single = 0
    for number, entry in enumerate(entries, start=1):
        place = f"annotation {entry['id']}" if "id" in entry else f"entry {number} of the annotations"
        with parsing(path, place):
            image, category = id_text(entry["image_id"]), id_text(entry["category_id"])
            if image not in records or category not in positions:
                unknown = f"image_id {image}" if image not in records else f"category_id {category}"
                labels.note(path, f"{place} has the unknown {unknown}; left out")
                continue
            crowd = _flag(entry.get("iscrowd"))
            # CVAT, known by its "attributes", uses the flag to say that a mask is run-length encoded.
            if crowd and isinstance(entry.get("segmentation"), dict) and (only_crowds or "attributes" in entry):
                crowd, single = False, single + 1
            area = float(entry.get("area") or 0)
            difficult = _flag(entry.get("difficult"))
            box, mask = _box(entry), None
            try:
                mask = read_mask(entry.get("segmentation"))
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                labels.note(path, f"{place} has a mask that cannot be read ({error}); its box is kept")
            known_area = area if 0 < area < math.inf else None
            label = Annotation(box, positions[category], crowd, difficult, known_area, mask, number - 1)
            records[image].annotations.append((place, label))
    if single:
        labels.note(path, f"{single:,} masks are marked iscrowd, as CVAT marks every mask; read as single objects")
    return labels


def _section(path: Path, content: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = content.get(key) or []
    if not isinstance(entries, list):
        raise UserError(f'{path} cannot be read: "{key}" is not a list.')
    for number, entry in enumerate(entries, start=1):
        if not isinstance(entry, dict):
            raise UserError(f"{path}, entry {number} of the {key}, cannot be read: it is not a JSON object.")
    return entries


def _flag(value: object) -> bool:
    return bool(value) and str(value).lower() not in ("0", "false")


def _declare_classes(labels: Labels, categories: list[dict[str, Any]], entries: list[dict[str, Any]]) -> dict[str, int]:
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


def _records(path: Path, images: list[dict[str, Any]]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for number, image in enumerate(images, start=1):
        with parsing(path, f"entry {number} of the images"):
            key, name = id_text(image["id"]), image["file_name"]
            if not isinstance(name, str):
                raise ValueError("file_name is not text")
            if key in records:
                raise ValueError(f"{records[key].name} and {name} both have the id {key}")
            records[key] = Record(path, name, size=stated_size(image.get("width"), image.get("height")), id=image["id"])
    return records


def _stated_places(path: Path, info: Any) -> list[Path]:
    """`cst-d2 masks` keeps the file names of its input, and says here where they lead."""
    with parsing(path, IMAGE_FOLDERS):
        folders = info.get(IMAGE_FOLDERS, []) if isinstance(info, dict) else []
        return [absolute(path.parent / folder) for folder in folders]


def _usual_places(path: Path) -> list[Path]:
    """A folder named after the file comes first: instances_val2017.json goes with val2017/."""
    roots = [path.parent]
    if path.parent.name.lower() in ("annotations", "annotation", "labels"):
        roots.append(path.parent.parent)
    names = dict.fromkeys([path.stem, re.sub(r"(?i)^(instances|image_info|annotations|labels)_", "", path.stem)])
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
    x, y, width, height = (math.nan if value is None else float(value) for value in bbox)
    if mask and not (width or height):
        return _mask_box(mask)
    attributes = entry.get("attributes")
    if not mask and isinstance(attributes, dict) and (degrees := attributes.get("rotation")):  # CVAT's turned boxes
        cos, sin = (abs(function(math.radians(float(degrees)))) for function in (math.cos, math.sin))
        wide, high = width * cos + height * sin, width * sin + height * cos
        x, y, width, height = x + (width - wide) / 2, y + (height - high) / 2, wide, high
    box = (x, y, round(x + width, 6), round(y + height, 6))
    if (corners := entry.get("corners")) and len(corners) == 4:  # a snapshot's, unless bbox was edited since
        exact = enclosing(corners)
        return exact if math.dist(exact, box) < 1e-5 else box
    return box


def _mask_box(mask: Any) -> Box:
    if not isinstance(mask, dict):
        return enclosing(value for part in mask for value in (part if isinstance(part, list) else [part]))
    runs = Runs.of(mask)
    return enclosing(runs.bounds(runs.height, runs.width))
