"""Reads YOLO text files that a data.yaml describes."""

import os
from pathlib import Path
from typing import Any

import yaml

from cst_d2.datasets.formats.finder import Finder
from cst_d2.datasets.formats.yolo_classes import class_lists
from cst_d2.datasets.formats.yolo_pairs import folder_records, label_folder, listed_records
from cst_d2.datasets.formats.yolo_rows import read_rows
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import class_name, looks_like, parsing, read_lines
from cst_d2.datasets.paths import absolute, descend, parts, suffix_of
from cst_d2.datasets.split_names import mentioned_split, split_name
from cst_d2.media.images import IMAGE_SUFFIXES
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import read_yaml_text

_SIGN = rb"(?m)^[^\w#]*(names|nc)\W*:"
_NULL = ("", "~", "null", "Null", "NULL", "None")
_MOST_CLASSES = 100_000


def find(path: Path, files: Files) -> list[Path]:
    """Returns the named YAML file, or else those directly in the folder that describe a data set."""
    yaml_files = files[".yaml"] + files[".yml"]
    if path.is_file():
        return yaml_files
    in_folder = [file for file in yaml_files if file.parent == path]
    with_usual_name = [file for file in in_folder if file.stem.lower() == "data"]
    return with_usual_name or [file for file in in_folder if looks_like(file, _SIGN)]


def read(path: Path, finder: Finder) -> Labels:
    """Reads a data.yaml, and the label files of all its splits."""
    settings = _read_settings(path)
    labels = Labels(path)
    entries = _split_entries(path, settings)
    class_list = next(iter(class_lists(path.parent)), None)
    names = _class_names(labels, settings, has_class_list=class_list is not None)
    if not entries:
        raise UserError(f"{path} names no images: it has no train, val or test entry.")
    for key, value in settings.items():
        if mentioned_split(key) and not split_name(key, plain=True) and "/" in str(value):
            labels.note(path, f"{key} is not read; the splits are called train, val and test")

    records: dict[tuple[Path, Path | None], Record] = {}  # an image may be in several splits
    with parsing(path):  # a path may be too long, or hold a letter that no path can
        root = _data_root(path, settings, entries)
        places = _places(root, entries)
        for split, own_entries in entries.items():
            image_names = [entry for entry in own_entries if _is_image(entry)]
            for record in _read_split(labels, split, image_names, places[split], root, finder):
                records.setdefault((record.source, record.file), record).add_split(split)
    labels.records = list(records.values())
    read_rows(labels, root, names, class_list, keypoints="kpt_shape" in settings)
    return labels


def _read_settings(path: Path) -> dict[str, Any]:
    """Returns the YAML with its keys in lower case. Values stay text, so that a class may be called no, null or 010."""
    with parsing(path):
        content = yaml.load(read_yaml_text(path), yaml.BaseLoader)
        return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _split_entries(path: Path, settings: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the paths that each split states. Each is a folder, a list of images or an image."""
    entries: dict[str, list[str]] = {}
    for key, value in settings.items():
        split = split_name(key, plain=True)
        if not split:
            continue
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(entry, str) for entry in values):
            raise UserError(f"{path} cannot be read: {key} is neither a path nor a list of paths.")
        paths = [entry.strip() for entry in values if entry.strip() not in _NULL]
        if paths:
            entries[split] = list(dict.fromkeys(entries.get(split, []) + paths))
    return entries


def _is_image(entry: str) -> bool:
    return suffix_of(entry) in IMAGE_SUFFIXES


def _read_split(
    labels: Labels, split: str, image_names: list[str], places: list[Path], root: Path, finder: Finder
) -> list[Record]:
    """Returns the records of one split, and note in `labels` what it lacks."""
    records = listed_records(labels, image_names, labels.path, root, finder)
    gaps = []
    for place in places:
        if place.is_file():
            labels.used.add(place)
            own_records = listed_records(labels, read_lines(place), place, root, finder)
        else:
            own_records = folder_records(labels, place, root, finder)
        if not own_records:
            gaps.append(f"{place} {'has no images' if place.exists() else 'does not exist'}")
        records += own_records
    if not records:
        labels.missing[split] = "; ".join(gaps) or "none of its images was found"
    elif gaps:
        labels.note(labels.path, f"a part of the {split} split is missing: {'; '.join(gaps)}")
    return records


def _data_root(path: Path, settings: dict[str, Any], entries: dict[str, list[str]]) -> Path:
    """Returns the folder that `path:` states. If that is on somebody else's machine, the file's own counts."""
    stated = settings.get("path")
    if not isinstance(stated, str) or stated in _NULL:
        return path.parent
    root = absolute(path.parent / os.path.expanduser(stated.strip().replace("\\", "/")))  # noqa: PTH111
    has_data = any(descend(root, *parts(entry)).exists() for own_entries in entries.values() for entry in own_entries)
    return root if has_data else path.parent


def _places(root: Path, entries: dict[str, list[str]]) -> dict[str, list[Path]]:
    """Returns the folders and lists of each split, as they are on this machine.

    If `day2/images` is gone, `images/` does not stand in for it while that holds another split.
    """
    guesses = {
        entry: _guess_place(root, entry)
        for own_entries in entries.values()
        for entry in own_entries
        if not _is_image(entry)
    }

    def place_of(entry: str, own_entries: list[str]) -> Path:
        guess = guesses[entry]
        as_written = descend(root, *_steps_down(entry))
        is_shortened = guess.is_relative_to(root) and len(guess.parts) < len(as_written.parts)
        is_shared = any(place.is_relative_to(guess) for other, place in guesses.items() if other not in own_entries)
        return as_written if is_shortened and is_shared and guess != absolute(entry) else guess

    return {
        split: [place_of(entry, own_entries) for entry in own_entries if entry in guesses]
        for split, own_entries in entries.items()
    }


def _steps_down(entry: str) -> list[str]:
    return [step for step in parts(entry) if step != ".."]


def _guess_place(root: Path, entry: str) -> Path:
    """Returns the first reading of an entry that exists, or else the first whose folder of labels does."""
    steps = _steps_down(entry)
    readings = []
    if entry.startswith(("/", "~/")) or Path(entry).is_absolute():
        readings.append(absolute(entry))
    elif len(steps) > 1:  # Roboflow's ../train/images lies beside the data.yaml
        readings.append(descend(root, *steps))
    readings.append(descend(root, *parts(entry)))

    # A path from another machine loses its start, but never the name of its split.
    last_two = range(max(0, len(steps) - 2), len(steps))
    split_step = max((index for index in last_two if split_name(steps[index])), default=None)
    starts = range(len(steps) if split_step is None else split_step + 1)
    readings += [descend(root, *steps[start:]) for start in starts]

    split = None if split_step is None else split_name(steps[split_step], plain=True)
    if split and split_step is not None:  # valid/ may be spelt val/ on the disk
        siblings = (folder for start in starts for folder in descend(root, *steps[start:split_step]).glob("*/"))
        respelt = sorted(folder for folder in siblings if split_name(folder.name, plain=True) == split)
        readings += [descend(folder, *steps[split_step + 1 :]) for folder in respelt]

    existing = (place for place in readings if place.exists())
    labeled = (place for place in readings if label_folder(place).is_dir())
    return next(existing, None) or next(labeled, readings[0])


def _class_names(labels: Labels, settings: dict[str, Any], *, has_class_list: bool) -> list[str] | None:
    """Returns the classes that the data.yaml states, or None if it leaves them to a list beside it."""
    stated = settings.get("names")
    count = str(settings.get("nc", ""))
    with parsing(labels.path, "names"):
        if isinstance(stated, list):
            by_number = dict(enumerate(map(class_name, stated)))
        elif isinstance(stated, dict):
            by_number = {int(key): class_name(name) for key, name in stated.items()}
        elif has_class_list:
            return None
        elif count.isdecimal() and not stated:
            last = int(count) - 1
            by_number = {last: f"class {last}"}
        else:
            raise UserError(f"{labels.path} is not a YOLO data file: it has no list or map of classes under `names`.")
        if not all(0 <= number < _MOST_CLASSES for number in by_number):
            raise ValueError(f"class numbers must lie between 0 and {_MOST_CLASSES:,}")
        names = [by_number.get(number, f"class {number}") for number in range(max(by_number, default=-1) + 1)]
        if count.isdecimal() and int(count) != len(names):
            labels.note(labels.path, f"nc is {count}, but there are {len(names)} names; the names count")
    return names
