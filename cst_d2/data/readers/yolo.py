"""YOLO text files, described by a data.yaml or by a bare list of class names."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from cst_d2.data.readers.labels import Labels, Record, class_name, enclosing, parsing, read_lines
from cst_d2.data.readers.paths import IMAGE_SUFFIXES, Finder, absolute, descend, folded, parts, walk
from cst_d2.structures.dataset import Annotation
from cst_d2.structures.masks import Polygons
from cst_d2.utils.errors import UserError
from cst_d2.utils.input_limits import read_yaml_text

YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_Row = tuple[str, int, list[float]]  # its place, its class and the other numbers
_NOT_LABELS = {"classes", "readme", "license", *SPLIT_NAMES}
_NULL = ("", "~", "null", "Null", "NULL", "None")
_MOST_CLASSES = 100_000


def load_yaml(path: Path) -> dict[str, Any]:
    """Every value stays text, so that classes may be called no, null or 010."""
    with parsing(path):
        content = yaml.load(read_yaml_text(path), yaml.BaseLoader)
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def splits(path: Path) -> list[str]:
    """Those with files. Roboflow names a test split whether or not there is one."""
    content = load_yaml(path)
    with parsing(path):  # a path may be too long, or hold a letter that none can
        root = _root(path, content)
        return [
            split
            for split, entries in _entries(path, content).items()
            if any(_place(root, entry).exists() or _label_folder(_place(root, entry)).is_dir() for entry in entries)
        ]


def read(path: Path, split: str | None, images: Path | None) -> Labels:
    """From a data.yaml."""
    content, split = load_yaml(path), split or "train"
    labels, root = Labels(path), _root(path, content)
    positions = labels.declare(_names(path, content), path)
    if not (entries := _entries(path, content).get(split)):
        raise UserError(f"{path} has no {split} split. It has: {', '.join(splits(path)) or 'none'}.")
    for entry in entries:
        with parsing(path, split):
            listed = (place := _place(root, entry)).is_file()
        if listed:
            _add_listed(labels, place, root, images)
        else:
            _add_folder(labels, place, root, split, images)
    return _fill(labels, positions, keypoints="kpt_shape" in content)


def read_bare(root: Path, names: Path, images: Path | None) -> Labels:
    """From a folder with a list of class names, as Label Studio, LabelImg and CVAT's YOLO 1.1 write it."""
    labels = Labels(root)
    positions = labels.declare(_listed_names(names), names)
    apart = descend(root, "images").is_dir() or descend(root, "labels").is_dir()
    folder = descend(root, "images") if apart else root
    if root.name.lower() == "labels":
        folder = descend(root.parent, "images")
    _add_folder(labels, folder, folder.parent if folder != root else root, "train", images)
    return _fill(labels, positions, keypoints=False)


def _root(path: Path, content: dict[str, Any]) -> Path:
    """`path:` is often a folder on somebody else's machine; the data then lies beside the file."""
    stated = content.get("path")
    if isinstance(stated, str) and stated not in _NULL:
        root = absolute(path.parent / os.path.expanduser(stated.replace("\\", "/")))  # noqa: PTH111
        entries = [entry for entries in _entries(path, content).values() for entry in entries]
        if any(os.path.exists(descend(root, *parts(entry))) for entry in entries):  # noqa: PTH110
            return root
    return path.parent


def _entries(path: Path, content: dict[str, Any]) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for key, split in SPLIT_NAMES.items():
        values = value if isinstance(value := content.get(key, ""), list) else [value]
        if not all(isinstance(each, str) for each in values):
            raise UserError(f"{path} cannot be read: {key} is neither a path nor a list of paths.")
        if values := [each for each in values if each not in _NULL]:
            entries.setdefault(split, list(dict.fromkeys(values)))
    return entries


def _place(root: Path, entry: str) -> Path:
    steps = parts(entry)
    inside = [step for step in steps if step != ".."]  # Roboflow's ../train/images lies beside the data.yaml
    readings = [absolute(entry)] if entry.startswith(("/", "~/")) or Path(entry).is_absolute() else []
    readings += [descend(root, *inside)] if len(inside) > 1 and not readings else []
    readings.append(descend(root, *steps))
    # A path from another machine loses its start, but never the name of its split.
    last = len(inside) - (2 if inside and inside[-1].lower() == "images" and SPLIT_NAMES.keys() & inside[-2:] else 1)
    readings += [descend(root, *inside[start:]) for start in range(last + 1)]
    existing = (place for place in readings if os.path.exists(place))  # noqa: PTH110
    labelled = (place for place in readings if os.path.isdir(_label_folder(place)))  # noqa: PTH112
    return next(existing, None) or next(labelled, readings[0])


def _names(path: Path, content: dict[str, Any]) -> list[str]:
    names = content.get("names")
    with parsing(path, "names"):
        if isinstance(names, dict):
            numbered = {int(key): class_name(name) for key, name in names.items()}
            if numbered and not 0 <= min(numbered) <= max(numbered) < _MOST_CLASSES:
                raise ValueError(f"class numbers must lie between 0 and {_MOST_CLASSES:,}")
            return [numbered.get(number, f"class {number}") for number in range(max(numbered, default=-1) + 1)]
        if isinstance(names, list):
            return [class_name(name) for name in names]
    raise UserError(f"{path} is not a YOLO data file: it has no list or map of class names under `names`.")


def _listed_names(file: Path) -> list[str]:
    lines = read_lines(file)
    while lines and not lines[-1]:
        lines.pop()
    return [class_name(line or f"class {number}") for number, line in enumerate(lines)]


def _label_folder(folder: Path) -> Path:
    """YOLO's rule: the last `images` in the path becomes `labels`."""
    above = next((each for each in (folder, *folder.parents) if each.name.lower() == "images"), None)
    return descend(above.parent, "labels", *folder.relative_to(above).parts) if above else folder


def _label_files(folder: Path) -> dict[str, Path]:
    """By their path below `folder`, without the suffix."""
    files = sorted(walk(folder, {".txt"}), key=str)
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def _pair(files: list[Path], root: Path) -> dict[Path, Path | None]:
    """The label file of each image: by YOLO's rule, else under labels/ as the image is under `root`, else beside it."""
    own = descend(root, "labels")
    listings: dict[Path, dict[str, Path]] = {}
    for folder in {file.parent for file in files}:
        listing = listings[folder] = {}
        mirror = [descend(own, *folder.relative_to(root).parts)] if folder.is_relative_to(root) else []
        for place in (folder, *mirror, _label_folder(folder)):  # the later goes first
            texts = sorted(file for file in place.iterdir() if file.suffix.lower() == ".txt") if place.is_dir() else []
            # No stem has a slash, so the keys for another letter case cannot hide an exact one.
            listing |= {f"/{folded(file.stem)}": file for file in texts} | {file.stem: file for file in texts}
    return {
        file: listings[file.parent].get(file.stem) or listings[file.parent].get(f"/{folded(file.stem)}")
        for file in files
    }


def _add_images(labels: Labels, files: list[Path], root: Path) -> set[Path]:
    """Returns the label files that found their image."""
    pairs = _pair(files, root)
    uses = Counter(pairs.values())
    for file, source in pairs.items():
        if source and (beside := file.with_suffix(".txt")).is_file() and read_lines(beside) != read_lines(source):
            raise UserError(f"{file} has two label files that differ: {source} and {beside}. Delete one.")
        if source and uses[source] > 1:
            labels.note(file, f"{source.name} could belong to this image or to another of the same name; left out")
        else:
            labels.records.append(Record(source or file, str(file), file, relative=True))
    return {source for source in uses if source}


def _add_folder(labels: Labels, folder: Path, root: Path, split: str, images: Path | None) -> None:
    files = sorted(walk(folder, IMAGE_SUFFIXES), key=str)
    used = _add_images(labels, files, root)
    if not folder.exists() and not _label_folder(folder).exists():
        labels.note(labels.path, f"the folder {folder} does not exist")
    orphans = {
        stem: source
        for stem, source in _label_files(_label_folder(folder)).items()
        if source not in used and source.name.lower().partition(".")[0] not in _NOT_LABELS
    }
    found = Finder(any_suffix=True).locate([f"{split}/{stem}.jpg" for stem in orphans], [], None if files else images)
    for (stem, source), file in zip(orphans.items(), found, strict=True):
        labels.records.append(Record(source, stem, file, relative=True))


def _add_listed(labels: Labels, listing: Path, root: Path, images: Path | None) -> None:
    names = list(dict.fromkeys(line for line in read_lines(listing) if line))
    finder = Finder()
    files = finder.locate(names, [listing.parent, root], None)
    _add_images(labels, list(dict.fromkeys(filter(None, files))), root)
    lost = [name for name, file in zip(names, files, strict=True) if file is None]
    for name, file in zip(lost, finder.locate(lost, [], images), strict=True):
        *steps, base = parts(name) or [name]
        folders = (_label_folder(descend(root, *steps[start:])) for start in range(max(1, len(steps))))
        sources = (folder / f"{Path(base).stem}.txt" for folder in folders)
        source = next(filter(os.path.isfile, sources), file or listing)
        if source == listing:
            labels.note(listing, f"the image {name} was not found; left out")
        else:
            labels.records.append(Record(source, name, file, relative=True))


def _fill(labels: Labels, positions: list[int], *, keypoints: bool) -> Labels:
    """Reads the label files. An image that has none is its own `source`."""
    labels.records = list({(record.source, record.file): record for record in labels.records}.values())
    if bare := [record.source for record in labels.records if record.source == record.file]:
        labels.note(labels.path, f"images without a label file: {len(bare):,}, such as {bare[0]}")
    rows = [(record, _rows(record, labels, len(positions))) for record in labels.records]
    tracked = _tracked([own for _, own in rows])
    for number, (record, own) in enumerate(rows):
        for place, category, row in own:
            values, mask = row[:-2] if number in tracked else row, None
            if keypoints or len(values) < 6:
                x, y, width, height = values[:4]
                box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            else:
                box = enclosing(outline := values[: len(values) // 2 * 2])  # an odd last number is a score
                with suppress(ValueError):  # such a box is reported when it meets its image
                    mask = Polygons.of([outline])
            record.annotations.append((place, Annotation(box, positions[category], mask=mask)))
    return labels


def _rows(record: Record, labels: Labels, classes: int) -> list[_Row]:
    rows = []
    for number, line in enumerate(read_lines(record.source) if record.source != record.file else [], start=1):
        if not line or line.startswith("#"):
            continue
        place = f"line {number}"
        with parsing(record.source, place):
            category, *values = map(float, line.split())
            if len(values) < 4:
                raise ValueError("it is not a class number followed by a box or an outline")
        if category.is_integer() and 0 <= category < classes:
            rows.append((place, int(category), values))
        else:
            labels.note(record.source, f"{place} has the unknown class {category:g}; left out")
    return rows


def _tracked(files: list[list[_Row]]) -> set[int]:
    """The files whose rows end in a score and a tracker's id. A last 1 alone may be a point on the image's edge."""

    def has_id(row: list[float]) -> bool:
        return len(row) >= 6 and len(row) % 2 == 0 and row[-1].is_integer() and row[-1] >= 1

    fitting = {number for number, rows in enumerate(files) if all(has_id(row) for *_, row in rows)}
    ids = [row[-1] for number in fitting for *_, row in files[number]]
    return fitting if max(ids, default=1) > 1 or (len(fitting) == len(files) and len(ids) > 1) else set()
