"""Finds the images of Pascal VOC and LabelMe, which have one label file for each image."""

from collections import defaultdict
from pathlib import Path

from cst_d2.datasets.formats.finder import LABEL_FOLDERS, Finder
from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.paths import descend, suffix_of
from cst_d2.media.images import IMAGE_SUFFIXES


def attach_images(labels: Labels, finder: Finder) -> None:
    """Sets the `file` of each record whose image is found.

    People rename an image together with its label file, while the name inside that file stays. So the label file's
    own name counts first, and the name inside it only for an image that no other label file has taken.
    """
    by_folder: dict[Path, list[Record]] = defaultdict(list)
    for record in labels.records:
        by_folder[record.source.parent].append(record)
    nearby = Finder()

    for folder, records in by_folder.items():
        names = [_own_name(record) for record in records]
        below_root = folder.relative_to(labels.path)
        under_option = finder.locate([str(below_root / name) for name in names], [], any_suffix=True)
        beside = nearby.locate(names, _image_folders(folder), any_suffix=True)
        for record, first_choice, second_choice in zip(records, under_option, beside, strict=True):
            record.file = first_choice or second_choice

    taken = {record.file for record in labels.records}
    for folder, records in by_folder.items():
        homes = sorted({record.file.parent for record in records if record.file})  # of the neighbours' images
        is_under_option = finder.images and all(home.is_relative_to(finder.images) for home in homes)
        own_finder = finder if is_under_option else nearby
        places = homes or _image_folders(folder)
        for record in records:
            if record.file is None and record.name:
                (file,) = own_finder.locate([record.name], places, any_suffix=True)
                record.file = None if file in taken else file
            record.name = record.name or record.source.stem


def _own_name(record: Record) -> str:
    """Returns the label file's own name, with the suffix of the image that it states."""
    suffix = suffix_of(record.name)
    return record.source.stem + (record.name[-len(suffix) :] if suffix in IMAGE_SUFFIXES else ".jpg")


def _image_folders(folder: Path) -> list[Path]:
    """Returns where the images of a folder of label files may be: `JPEGImages/day1` for `Annotations/day1`."""
    places = [folder, descend(folder, "images")]
    label_root = next((above for above in (folder, *folder.parents) if above.name.lower() in LABEL_FOLDERS), None)
    if label_root:
        below = folder.relative_to(label_root).parts
        places += [descend(label_root.parent, name, *below) for name in ("JPEGImages", "images", "img")]
        places.append(descend(label_root.parent, *below))
    return places
