"""Pairing images with their YOLO label files."""

import os
from collections import defaultdict
from functools import cache
from itertools import groupby
from pathlib import Path

from cst_d2.datasets.finder import Finder, only_one
from cst_d2.datasets.formats.yolo_classes import is_class_list
from cst_d2.datasets.formats.yolo_rows import SIGN
from cst_d2.datasets.labels import Labels, Record, looks_like, read_lines
from cst_d2.datasets.paths import IMAGE_LIKE, UNSUPPORTED, descend, folded, parts, suffix_of, walk
from cst_d2.media.images import IMAGE_SUFFIXES
from cst_d2.structures.dataset import Problem
from cst_d2.utils.errors import UserError


def label_folder(folder: Path) -> Path:
    """YOLO's rule: the last `images` in the path becomes `labels`, or DOTA's `labelTxt`."""
    if not (above := next((each for each in (folder, *folder.parents) if each.name.lower() == "images"), None)):
        return folder
    usual, dota = (descend(above.parent, name, *folder.relative_to(above).parts) for name in ("labels", "labelTxt"))
    return dota if os.path.isdir(dota) and not os.path.isdir(usual) else usual  # noqa: PTH112


def folder_records(labels: Labels, folder: Path, root: Path, images: Path | None) -> list[Record]:
    """Of the images in `folder`, and of the label files that belong to it but have no image there."""
    found = sorted(walk(folder, IMAGE_LIKE), key=str)
    files = [file for file in found if file.suffix.lower() in IMAGE_SUFFIXES]
    labels.leave_out({*found} - {*files}, UNSUPPORTED)
    records, texts = _paired(labels, files, root), label_folder(folder)
    orphans = [
        source
        for source in sorted(walk(texts, {".txt"}), key=str)
        if source not in labels.used and not is_class_list(source) and _has_rows(source, texts != folder)
    ]
    start = root if texts.is_relative_to(root) else texts
    names = [f"{source.relative_to(start).with_suffix('')}.jpg" for source in orphans]
    found_elsewhere = Finder(any_suffix=True).locate(names, [], None if files else images)
    for source, file in zip(orphans, found_elsewhere, strict=True):
        records.append(Record(source, source.relative_to(texts).with_suffix("").as_posix(), file, relative=True))
    return records


def listed_records(labels: Labels, names: list[str], listing: Path, root: Path, images: Path | None) -> list[Record]:
    """Of the images that the file `listing` names."""
    finder, names = Finder(), list(dict.fromkeys(filter(None, names)))
    files = finder.locate(names, [listing.parent, root], None)
    records = _paired(labels, list(dict.fromkeys(filter(None, files))), root)
    lost = [name for name, file in zip(names, files, strict=True) if file is None]
    for name, file in zip(lost, finder.locate(lost, [], images), strict=True):
        *steps, base = parts(name) or [name]
        folders = (label_folder(descend(root, *steps[start:])) for start in range(max(1, len(steps))))
        sources = (folder / f"{Path(base).stem}.txt" for folder in folders)
        source = next(filter(os.path.isfile, sources), file or listing)
        if source == listing:
            labels.note(listing, f"the image {name} was not found; left out")
        else:
            records.append(Record(source, name, file, relative=True))
    return records


def _has_rows(file: Path, among_labels: bool) -> bool:
    """Unlike notes and lists of images. In a folder of label files, an empty one stands for a background image."""
    return looks_like(file, SIGN) or (among_labels and not looks_like(file, rb"\S"))


def _label_files(labels: Labels, files: list[Path], root: Path) -> dict[Path, Path | None]:
    """The label file of each image: by YOLO's rule, else under labels/ as the image is under `root`, else beside it."""
    own, texts, pairs = descend(root, "labels"), cache(_texts), {}
    for folder, images in groupby(files, lambda file: file.parent):
        mirror = [descend(own, *folder.relative_to(root).parts)] if folder.is_relative_to(root) else []
        places = [texts(place) for place in dict.fromkeys((label_folder(folder), *mirror, folder))]
        for file in images:
            keys = file.stem, f"/{folded(file.stem)}"
            found = (place[key] for key in keys for place in places if key in place)
            pairs[file] = source = next(found, None)
            if source and (beside := texts(folder).get(keys[0], source)) != source:
                if read_lines(beside) != read_lines(source):
                    raise UserError(f"{file} has two label files that differ: {source} and {beside}. Delete one.")
                labels.used.add(beside)
    return pairs


def _texts(folder: Path) -> dict[str, Path]:
    """By their stem, and by a slash and their stem in any letter case. No stem has a slash, so none is hidden."""
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208
    files = {name[:-4]: folder / name for name in names if suffix_of(name) == ".txt"}
    return {f"/{folded(stem)}": file for stem, file in files.items()} | files


def _paired(labels: Labels, files: list[Path], root: Path) -> list[Record]:
    pairs, claims, records = _label_files(labels, files, root), defaultdict(list), []
    for file, source in pairs.items():
        claims[source].append(file)
    labels.used |= {source for source in claims if source}
    for file, source in pairs.items():
        if source and only_one(claims[source]) != file:
            message = f"{source.name} could belong to this image or to another of the same name; left out"
            labels.problems.append(Problem(str(file), message, (str(file),)))
        else:
            records.append(Record(source or file, str(file), file, relative=True))
    return records
