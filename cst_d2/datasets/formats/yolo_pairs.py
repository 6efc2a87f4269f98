"""Pairs images with their YOLO label files."""

import os
from collections import defaultdict
from functools import cache
from itertools import groupby
from pathlib import Path

from cst_d2.datasets.formats.finder import Finder, only_one
from cst_d2.datasets.formats.yolo_classes import is_class_list
from cst_d2.datasets.formats.yolo_rows import SIGN
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.parsers import looks_like, read_lines
from cst_d2.datasets.paths import IMAGE_LIKE, UNSUPPORTED, descend, folded, parts, suffix_of, walk
from cst_d2.media.images import IMAGE_SUFFIXES
from cst_d2.structures.dataset import Problem
from cst_d2.utils.errors import UserError


def label_folder(image_folder: Path) -> Path:
    """Applies YOLO's rule: the last `images` in the path becomes `labels`, or DOTA's `labelTxt` if only that exists."""
    images = next((above for above in (image_folder, *image_folder.parents) if above.name.lower() == "images"), None)
    if images is None:
        return image_folder
    below = image_folder.relative_to(images).parts
    usual = descend(images.parent, "labels", *below)
    dota = descend(images.parent, "labelTxt", *below)
    return dota if dota.is_dir() and not usual.is_dir() else usual


def folder_records(labels: Labels, folder: Path, root: Path, finder: Finder) -> list[Record]:
    """Returns a record without boxes for each image in a folder, and for each of its label files that has no image.

    Args:
        labels: The data set, which gets the problems.
        folder: The images, at any depth.
        root: The folder in which the data set's paths start.
        finder: Looks for the images elsewhere, if `folder` has none at all.
    """
    image_like = sorted(walk(folder, IMAGE_LIKE), key=str)
    images = [file for file in image_like if suffix_of(file.name) in IMAGE_SUFFIXES]
    labels.leave_out(set(image_like) - set(images), UNSUPPORTED)
    records = _paired(labels, images, root)

    text_folder = label_folder(folder)
    orphans = [
        file
        for file in sorted(walk(text_folder, {".txt"}), key=str)
        if file not in labels.used and _is_label_file(file, among_label_files=text_folder != folder)
    ]
    files: list[Path | None] = [None] * len(orphans)
    if not images:
        start = root if text_folder.is_relative_to(root) else text_folder
        files = finder.locate(
            [str(file.relative_to(start).with_suffix(".jpg")) for file in orphans], [], any_suffix=True
        )
    for orphan, file in zip(orphans, files, strict=True):
        name = orphan.relative_to(text_folder).with_suffix("").as_posix()
        records.append(Record(orphan, name, file, relative=True))
    return records


def listed_records(labels: Labels, names: list[str], list_file: Path, root: Path, finder: Finder) -> list[Record]:
    """Returns a record without boxes for each image that a list names.

    Args:
        labels: The data set, which gets the problems.
        names: The paths in the list.
        list_file: The list. Its paths start beside it or in `root`.
        root: The folder in which the data set's paths start.
        finder: Looks for the images that are in neither place.
    """
    names = list(dict.fromkeys(filter(None, names)))
    files = Finder().locate(names, [list_file.parent, root])
    records = _paired(labels, list(dict.fromkeys(filter(None, files))), root)
    lost_names = [name for name, file in zip(names, files, strict=True) if file is None]
    for name, file in zip(lost_names, finder.locate(lost_names, []), strict=True):
        source = _label_file_of_name(name, root) or file
        if source:
            records.append(Record(source, name, file, relative=True))
        else:
            labels.note(list_file, f"the image {name} was not found; left out")
    return records


def _label_file_of_name(name: str, root: Path) -> Path | None:
    """Returns the label file of an image that is not where its path says, trying ever less of the path's start."""
    *steps, file_name = parts(name) or [name]
    for start in range(max(1, len(steps))):
        candidate = label_folder(descend(root, *steps[start:])) / f"{Path(file_name).stem}.txt"
        if candidate.is_file():
            return candidate
    return None


def _is_label_file(file: Path, *, among_label_files: bool) -> bool:
    """Tests whether a text file holds rows of boxes. Among label files, an empty one counts too, as background."""
    if is_class_list(file):
        return False
    return looks_like(file, SIGN) or (among_label_files and not looks_like(file, rb"\S"))


def _paired(labels: Labels, images: list[Path], root: Path) -> list[Record]:
    """Returns a record for each image, less those that share a label file, as `a.jpg` and `a.png` do."""
    sources = _label_files(labels, images, root)
    claimants: dict[Path, list[Path]] = defaultdict(list)
    for image, source in sources.items():
        if source:
            claimants[source].append(image)
    labels.used.update(claimants)

    records = []
    for image, source in sources.items():
        if source and only_one(claimants[source]) != image:
            message = f"{source.name} could belong to this image or to another of the same name; left out"
            labels.problems.append(Problem(str(image), message, (str(image),)))
        else:
            records.append(Record(source or image, str(image), image, relative=True))
    return records


class _TextFiles:
    """The text files directly in a folder."""

    def __init__(self, folder: Path) -> None:
        names = sorted(os.listdir(folder)) if folder.is_dir() else []  # noqa: PTH208  (faster)
        self.by_stem = {name[:-4]: folder / name for name in names if suffix_of(name) == ".txt"}
        self.by_folded_stem = {folded(stem): file for stem, file in self.by_stem.items()}


def _label_files(labels: Labels, images: list[Path], root: Path) -> dict[Path, Path | None]:
    """Finds each image's label file: by YOLO's rule, else at the image's own path under `labels/`, else beside it."""
    text_files = cache(_TextFiles)
    sources = {}
    for folder, own_images in groupby(images, lambda image: image.parent):
        places = [label_folder(folder)]
        if folder.is_relative_to(root):
            places.append(descend(root, "labels", *folder.relative_to(root).parts))
        listings = [text_files(place) for place in (*places, folder)]

        for image in own_images:
            source = _first_with_stem(listings, image.stem)
            beside = text_files(folder).by_stem.get(image.stem)
            if source and beside and beside != source:
                if read_lines(beside) != read_lines(source):
                    raise UserError(f"{image} has two label files that differ: {source} and {beside}. Delete one.")
                labels.used.add(beside)
            sources[image] = source
    return sources


def _first_with_stem(listings: list[_TextFiles], stem: str) -> Path | None:
    """Returns the first text file with this stem, or else the first that has it in another letter case."""
    exact = (listing.by_stem.get(stem) for listing in listings)
    alike = (listing.by_folded_stem.get(folded(stem)) for listing in listings)
    return next(filter(None, exact), None) or next(filter(None, alike), None)
