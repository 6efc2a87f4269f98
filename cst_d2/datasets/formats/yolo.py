"""YOLO text files, described by a data.yaml."""

import os
from itertools import filterfalse
from pathlib import Path
from typing import Any

import yaml

from cst_d2.datasets.formats.yolo_classes import class_lists
from cst_d2.datasets.formats.yolo_pairs import folder_records, label_folder, listed_records
from cst_d2.datasets.formats.yolo_rows import read_rows
from cst_d2.datasets.labels import Files, Labels, Record, class_name, looks_like, parsing, read_lines
from cst_d2.datasets.paths import absolute, descend, parts
from cst_d2.datasets.split_names import mentioned_split, split_name
from cst_d2.media.images import IMAGE_SUFFIXES
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import read_yaml_text

_NULL = ("", "~", "null", "Null", "NULL", "None")
_MOST_CLASSES = 100_000


def find(path: Path, files: Files) -> list[Path]:
    """The YAML file that is named, or else those directly in the folder that describe a data set."""
    yamls = files[".yaml"] + files[".yml"]
    if path.is_file():
        return yamls
    beside = [file for file in yamls if file.parent == path]
    usual = [file for file in beside if file.stem.lower() == "data"]
    return usual or [file for file in beside if looks_like(file, rb"(?m)^[^\w#]*(names|nc)\W*:")]


def read(path: Path, images: Path | None) -> Labels:
    with parsing(path):  # every value stays text, so that classes may be called no, null or 010
        content = yaml.load(read_yaml_text(path), yaml.BaseLoader)
        content = {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    labels, entries = Labels(path), _entries(path, content)
    class_list = next(iter(class_lists(path.parent)), None)
    names = _names(labels, content, has_list=bool(class_list))
    if not entries:
        raise UserError(f"{path} names no images: it has no train, val or test entry.")
    for key, value in content.items():
        if mentioned_split(key) and not split_name(key, plain=True) and "/" in str(value):
            labels.note(path, f"{key} is not read; the splits are called train, val and test")
    records: dict[tuple[Path, Path | None], Record] = {}
    with parsing(path):  # a path may be too long, or hold a letter that none can
        root = _root(path, content, entries)
        places = {entry: _place(root, entry) for own in entries.values() for entry in own if not _is_image(entry)}
        for split, own in entries.items():
            found = listed_records(labels, list(filter(_is_image, own)), path, root, images)
            lacks = []
            for entry in filterfalse(_is_image, own):
                place = _unless_shared(root, entry, places[entry], [places[e] for e in places if e not in own])
                found += (more := _records(labels, place, root, images))
                lacks += [f"{place} {'has no images' if place.exists() else 'does not exist'}"] * (not more)
            if not found:
                labels.missing[split] = "; ".join(lacks) or "none of its images was found"
            elif lacks:
                labels.note(path, f"a part of the {split} split is missing: {'; '.join(lacks)}")
            for record in found:
                record = records.setdefault((record.source, record.file), record)
                record.splits = tuple(dict.fromkeys((*record.splits, split)))
    labels.records = list(records.values())
    return read_rows(labels, root, names, class_list, keypoints="kpt_shape" in content)


def _is_image(entry: str) -> bool:
    return Path(entry).suffix.lower() in IMAGE_SUFFIXES


def _records(labels: Labels, place: Path, root: Path, images: Path | None) -> list[Record]:
    if not place.is_file():
        return folder_records(labels, place, root, images)
    labels.used.add(place)
    return listed_records(labels, read_lines(place), place, root, images)


def _unless_shared(root: Path, entry: str, place: Path, others: list[Path]) -> Path:
    """If day2/images is gone, images/ does not stand in for it while that holds another split."""
    steps = [step for step in parts(entry) if step != ".."]
    shortened = root in (place, *place.parents) and len(place.parts) < len(root.parts) + len(steps)
    if shortened and place != absolute(entry) and any(other.is_relative_to(place) for other in others):
        return descend(root, *steps)
    return place


def _entries(path: Path, content: dict[str, Any]) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for key, value in content.items():
        if split := split_name(key, plain=True):
            values = value if isinstance(value, list) else [value]
            if not all(isinstance(each, str) for each in values):
                raise UserError(f"{path} cannot be read: {key} is neither a path nor a list of paths.")
            if values := [each.strip() for each in values if each.strip() not in _NULL]:
                entries[split] = list(dict.fromkeys(entries.get(split, []) + values))
    return entries


def _root(path: Path, content: dict[str, Any], entries: dict[str, list[str]]) -> Path:
    """`path:` is often a folder on somebody else's machine; the data then lies beside the file."""
    stated = content.get("path")
    if isinstance(stated, str) and stated not in _NULL:
        root = absolute(path.parent / os.path.expanduser(stated.strip().replace("\\", "/")))  # noqa: PTH111
        if any(os.path.exists(descend(root, *parts(entry))) for own in entries.values() for entry in own):  # noqa: PTH110
            return root
    return path.parent


def _place(root: Path, entry: str) -> Path:
    steps = parts(entry)
    inside = [step for step in steps if step != ".."]  # Roboflow's ../train/images lies beside the data.yaml
    readings = [absolute(entry)] if entry.startswith(("/", "~/")) or Path(entry).is_absolute() else []
    readings += [descend(root, *inside)] if len(inside) > 1 and not readings else []
    readings.append(descend(root, *steps))
    # A path from another machine loses its start, but never the name of its split.
    last = max((at for at, step in enumerate(inside) if split_name(step) and at >= len(inside) - 2), default=None)
    readings += [descend(root, *inside[start:]) for start in range(len(inside) if last is None else last + 1)]
    if last is not None and (split := split_name(inside[last], plain=True)):  # valid/ may be spelt val/ on the disk
        folders = (each for start in range(last + 1) for each in descend(root, *inside[start:last]).glob("*/"))
        same = sorted(folder for folder in folders if split_name(folder.name, plain=True) == split)
        readings += [descend(folder, *inside[last + 1 :]) for folder in same]
    existing = (place for place in readings if os.path.exists(place))  # noqa: PTH110
    labelled = (place for place in readings if os.path.isdir(label_folder(place)))  # noqa: PTH112
    return next(existing, None) or next(labelled, readings[0])


def _names(labels: Labels, content: dict[str, Any], *, has_list: bool) -> list[str] | None:
    """None if a list beside the file gives them."""
    names, count = content.get("names"), str(content.get("nc", ""))
    with parsing(labels.path, "names"):
        if isinstance(names, list):
            numbered = dict(enumerate(map(class_name, names)))
        elif isinstance(names, dict):
            numbered = {int(key): class_name(name) for key, name in names.items()}
        elif has_list:
            return None
        elif count.isdecimal() and not names:
            numbered = {int(count) - 1: f"class {int(count) - 1}"}
        else:
            raise UserError(f"{labels.path} is not a YOLO data file: it has no list or map of classes under `names`.")
        if numbered and not 0 <= min(numbered) <= max(numbered) < _MOST_CLASSES:
            raise ValueError(f"class numbers must lie between 0 and {_MOST_CLASSES:,}")
        names = [numbered.get(number, f"class {number}") for number in range(max(numbered, default=-1) + 1)]
        if count.isdecimal() and int(count) != len(names):
            labels.note(labels.path, f"nc is {count}, but there are {len(names)} names; the names count")
    return names
