"""Reads YOLO text files with a list of classes and no data.yaml, as darknet, LabelImg, CVAT and Label Studio write."""

from pathlib import Path

from cst_d2.datasets.formats import voc
from cst_d2.datasets.formats.finder import Finder
from cst_d2.datasets.formats.yolo_classes import LIST_SUFFIXES, class_lists, is_class_list
from cst_d2.datasets.formats.yolo_pairs import folder_records
from cst_d2.datasets.formats.yolo_rows import SIGN, read_rows
from cst_d2.datasets.labels import Files, Labels
from cst_d2.datasets.parsers import looks_like
from cst_d2.datasets.paths import descend, folded, walk
from cst_d2.media.images import IMAGE_SUFFIXES


def find(path: Path, files: Files) -> list[Path]:
    """Returns the folder if it has both a class list and label files. People keep such a list beside other formats."""
    has_class_list = any(is_class_list(file) for suffix in LIST_SUFFIXES for file in files[suffix])
    if not path.is_dir() or not has_class_list:
        return []
    image_stems = {folded(file.stem) for suffix in IMAGE_SUFFIXES for file in files[suffix]}
    has_label_files = any(folded(file.stem) in image_stems or looks_like(file, SIGN) for file in files[".txt"])
    return [path] if has_label_files and not voc.find(path, files) else []


def read(root: Path, finder: Finder) -> Labels:
    """Reads a folder with `images/` and `labels/`, such a `labels/` itself, or one with text files by its images."""
    if root.name.lower() == "labels":
        data_root, image_folder = root.parent, descend(root.parent, "images")
    elif descend(root, "images").is_dir():
        data_root, image_folder = root, descend(root, "images")
    else:
        data_root = image_folder = root
    labels = Labels(root)
    labels.records = folder_records(labels, image_folder, data_root, finder)

    all_lists = filter(is_class_list, walk(root, LIST_SUFFIXES))
    top_list = min(all_lists, key=lambda file: (len(file.parts), file))
    default_list = next(iter(class_lists(top_list.parent)), top_list)
    read_rows(labels, root, None, default_list)
    return labels
