"""YOLO text files with a list of class names and no data.yaml, as darknet, LabelImg, CVAT and Label Studio have it."""

from pathlib import Path

from cst_d2.datasets.formats import voc
from cst_d2.datasets.formats.yolo_classes import LIST_SUFFIXES, class_lists, is_class_list
from cst_d2.datasets.formats.yolo_pairs import folder_records
from cst_d2.datasets.formats.yolo_rows import SIGN, read_rows
from cst_d2.datasets.labels import Files, Labels, looks_like
from cst_d2.datasets.paths import descend, folded, walk
from cst_d2.media.images import IMAGE_SUFFIXES


def find(path: Path, files: Files) -> list[Path]:
    """Users keep a classes.txt and notes beside the files of other formats too."""
    if not path.is_dir() or not any(is_class_list(file) for suffix in LIST_SUFFIXES for file in files[suffix]):
        return []
    stems = {folded(file.stem) for suffix in IMAGE_SUFFIXES for file in files[suffix]}
    has_rows = any(folded(file.stem) in stems or looks_like(file, SIGN) for file in files[".txt"])
    return [path] if has_rows and not voc.find(path, files) else []


def read(root: Path, images: Path | None) -> Labels:
    labels = Labels(root)
    folder = apart if (apart := descend(root, "images")).is_dir() else root
    if root.name.lower() == "labels":
        folder = descend(root.parent, "images")
    labels.records = folder_records(labels, folder, root if folder == root else folder.parent, images)
    lists = sorted(filter(is_class_list, walk(root, LIST_SUFFIXES)), key=lambda file: (len(file.parts), file))
    return read_rows(labels, root, None, (class_lists(lists[0].parent) or lists)[0])
